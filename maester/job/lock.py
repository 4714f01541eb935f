"""One live job for each folder. The kernel holds the locks, so a killed job leaves none behind.

There are two. A POSIX lock holds across the nodes of GPFS, where a `flock` holds only within one.
The `flock` is all that a job knows whose code is an older copy. Each has its own file, because NFS
and Lustre would let the two block each other.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from maester.errors import UserError
from maester.files import writing
from maester.job.folder import JobFolder

_PATIENCE_SECONDS = 0.2
"""Outlasts a look by `is_locked`."""
_BUSY = (errno.EAGAIN, errno.EACCES)


class _PosixLock:
    """It belongs to the process, which loses it on closing any descriptor of the file. So the file
    is opened only here, and never a second time."""

    _holders: ClassVar[dict[Path, int]] = {}
    """With the process id, as a forked child has this table but not the locks."""

    def __init__(self, job: JobFolder):
        self.path = job.lock.with_name(f"{job.lock.name}-posix")
        self._descriptor: int | None = None

    def acquire(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._descriptor is None:
            self._descriptor = self._try(os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)
            if self._descriptor is None:
                if time.monotonic() > deadline:
                    raise Timeout(str(self.path))
                time.sleep(0.02)
        self._holders[self.path] = os.getpid()

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            del self._holders[self.path]

    def is_taken(self) -> bool:
        try:
            descriptor = self._try(os.O_RDONLY, fcntl.LOCK_SH)
        except OSError:
            return False
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    def _try(self, flags: int, kind: int) -> int | None:
        """A descriptor with the lock, or None if it is taken."""
        if self._holders.get(self.path) == os.getpid():
            return None
        descriptor = os.open(self.path, flags, 0o666)
        try:
            fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in _BUSY:
                return None
            raise
        return descriptor


class JobLock:
    def __init__(self, job: JobFolder):
        self._job, self._posix = job, _PosixLock(job)
        # A soft lock would outlive a killed job.
        self._flock = FileLock(
            job.lock, timeout=_PATIENCE_SECONDS, fallback_to_soft=False, preserve_lock_file=True
        )
        self.is_supported = True
        """Until taking it has shown otherwise."""

    def take_if_started(self) -> None:
        """Before anything is read from the folder. A new job has none to lock yet."""
        if self._job.lock.exists():
            self.take()

    def take(self) -> None:
        with writing(self._job.root):
            self._job.root.mkdir(parents=True, exist_ok=True)
            self._job.lock.open("a").close()
        has_flock, has_posix = self._acquire(self._flock), self._acquire(self._posix)
        self.is_supported = has_flock or has_posix

    def _acquire(self, lock: FileLock | _PosixLock) -> bool:
        """Whether the file system has such locks."""
        try:
            lock.acquire()
        except Timeout:
            self.close()
            status = self._job.read_status()
            where = f" (process {status['pid']} on {status['host']})" if status else ""
            raise UserError(
                f"The job {self._job.root} is running already{where}. To stop it, create the file "
                f"{self._job.stop_file}. To run another, set job_name."
            ) from None
        except OSError:
            return False
        return True

    def warn_if_unsupported(self, warn: Callable[[str], None]) -> None:
        if not self.is_supported:
            warn("This file system has no locks, so nothing keeps a second job out of the folder.")

    def close(self) -> None:
        self._posix.release()
        self._flock.release(force=True)


def is_locked(job: JobFolder) -> bool:
    """Not with filelock, which could not look at a folder that this user may only read."""
    if _PosixLock(job).is_taken():
        return True
    try:
        with job.lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
