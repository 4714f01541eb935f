"""The lock that keeps a second job out of a job's folder.

The kernel holds it, so a killed job leaves none behind. It is a POSIX lock, because that holds
across the nodes of GPFS, where a `flock` holds only within one node.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

from maester.errors import UserError
from maester.files import writing
from maester.job.folder import JobFolder

_LOCK_FILE = ".lock-posix"
_PATIENCE_SECONDS = 0.2
"""A job waits this long for the lock, because `is_locked` holds it for a moment."""

_holders: dict[Path, int] = {}
"""Maps each lock file that this process holds to its process id.

A process loses a POSIX lock when it closes any descriptor of the file, so it must not open these
files again. The id tells a forked child, which inherits this table, that it lacks the locks.
"""


class JobLock:
    def __init__(self, job: JobFolder):
        self._job = job
        self._path = job.root / _LOCK_FILE
        self._descriptor: int | None = None
        self.is_supported = True
        """This turns false if `take` finds that the file system has no locks."""

    def take_if_started(self) -> None:
        """Takes the lock if a job has used the folder, and creates nothing for a new job."""
        if self._path.exists():
            self.take()

    def take(self) -> None:
        """Creates the folder and locks it. Raises a `UserError` if another job has the lock."""
        if self._descriptor is not None:
            return
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with writing(self._job.root):
            self._job.root.mkdir(parents=True, exist_ok=True)
            try:
                while (descriptor := _open_locked(self._path, is_exclusive=True)) is None:
                    if time.monotonic() > deadline:
                        raise self._running_already()
                    time.sleep(0.02)
            except _NoLocks:
                self.is_supported = False
                return
        self._descriptor = descriptor
        _holders[self._path] = os.getpid()

    def warn_if_unsupported(self, warn: Callable[[str], None]) -> None:
        if not self.is_supported:
            warn("This file system has no locks, so nothing keeps a second job out of the folder.")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            del _holders[self._path]

    def _running_already(self) -> UserError:
        status = self._job.read_status()
        where = f" (process {status['pid']} on {status['host']})" if status else ""
        return UserError(
            f"The job {self._job.root} is running already{where}. To stop it, create the file "
            f"{self._job.stop_file}. To run another, set job_name."
        )


def is_locked(job: JobFolder) -> bool:
    """Returns whether a job is running in the folder, which this user need only be able to read."""
    try:
        descriptor = _open_locked(job.root / _LOCK_FILE, is_exclusive=False)
    except (OSError, _NoLocks):
        return False
    if descriptor is None:
        return True
    os.close(descriptor)
    return False


class _NoLocks(Exception):
    """The file system does not support POSIX locks."""


def _open_locked(path: Path, is_exclusive: bool) -> int | None:
    """Returns a descriptor that holds the file's lock, or None if the lock is taken."""
    if _holders.get(path) == os.getpid():
        return None
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if is_exclusive else os.O_RDONLY, 0o666)
    try:
        fcntl.lockf(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return None
        raise _NoLocks from error
    return descriptor
