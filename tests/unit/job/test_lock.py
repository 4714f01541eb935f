"""The job folder's lock, as other processes see it."""

import errno
import fcntl
import subprocess
import sys
from contextlib import closing, contextmanager
from unittest import mock

import pytest

from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.job.lock import JobLock, is_locked

HOLD = """
import fcntl, sys
file = open(sys.argv[1], "a")
try:
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    sys.exit()
print("held", flush=True)
input()
"""


@pytest.fixture
def job(tiny):
    (folder := JobFolder.of(tiny())).root.mkdir(parents=True)
    return folder


@contextmanager
def other_process(job):
    """Yields whether another process has got the lock, and kills that process in the end."""
    command = [sys.executable, "-S", "-c", HOLD, job.root / ".lock-posix"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield bool(process.stdout.readline())
        finally:
            process.kill()


def is_free(job):
    with other_process(job) as has_it:
        return has_it


@pytest.mark.parametrize("take", [JobLock.take, JobLock.take_if_started])
def test_the_lock_keeps_a_job_out_until_its_holder_dies(job, take):
    with closing(JobLock(job)) as lock:
        with other_process(job):
            assert is_locked(job)
            with pytest.raises(UserError, match="running already"):
                take(lock)
        assert not is_locked(job)
        take(lock)
        assert not is_free(job)


def test_looking_at_a_new_job_creates_nothing(job):
    JobLock(job).take_if_started()
    assert not is_locked(job) and not list(job.root.iterdir())


def test_the_lock_outlasts_what_its_own_process_does(job):
    with closing(JobLock(job)) as lock:
        lock.take()
        lock.take()
        assert is_locked(job)
        with pytest.raises(UserError, match="running already"):
            JobLock(job).take()
        assert not is_free(job)
    assert is_free(job)


def test_a_file_system_without_locks_gives_a_warning(job, monkeypatch):
    monkeypatch.setattr(fcntl, "lockf", mock.Mock(side_effect=OSError(errno.ENOSYS, "No")))
    warnings = []
    with closing(JobLock(job)) as lock:
        lock.take()
        lock.warn_if_unsupported(warnings.append)
        assert len(warnings) == 1 and not is_locked(job)
