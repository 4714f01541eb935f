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
file = open(sys.argv[2], "a")
try:
    getattr(fcntl, sys.argv[1])(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    sys.exit()
print("held", flush=True)
input()
"""
FILES = {"flock": ".lock", "lockf": ".lock-posix"}


@pytest.fixture
def job(tiny):
    (folder := JobFolder.of(tiny())).root.mkdir(parents=True)
    return folder


@contextmanager
def other_process(job, call):
    """Tries for one lock, and is killed in the end. With `lockf` it is a job as another node of
    GPFS sees it, and with `flock` a job of the first release."""
    command = [sys.executable, "-S", "-c", HOLD, call, job.root / FILES[call]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield bool(process.stdout.readline())
        finally:
            process.kill()


def is_free(job, call):
    with other_process(job, call) as has_it:
        return has_it


@pytest.mark.parametrize("call", FILES)
def test_either_lock_keeps_a_job_out_until_its_holder_dies(job, call):
    with closing(JobLock(job)) as lock:
        with other_process(job, call):
            assert is_locked(job)
            with pytest.raises(UserError, match="running already"):
                lock.take()
        assert not is_locked(job)
        lock.take()


def test_the_locks_outlast_what_their_own_process_does(job):
    with closing(JobLock(job)) as lock:
        lock.take()
        lock.take()
        assert is_locked(job)
        with mock.patch("fcntl.flock"), pytest.raises(UserError, match="running already"):
            JobLock(job).take()
        assert not any(is_free(job, call) for call in FILES)
    assert all(is_free(job, call) for call in FILES)


@pytest.mark.parametrize("lacking", [["flock"], ["lockf"], ["flock", "lockf"]])
def test_one_kind_of_lock_is_enough(job, monkeypatch, lacking):
    for call in lacking:
        monkeypatch.setattr(fcntl, call, mock.Mock(side_effect=OSError(errno.ENOSYS, "No")))
    warnings = []
    with closing(JobLock(job)) as lock:
        lock.take()
        lock.warn_if_unsupported(warnings.append)
        assert [call for call in FILES if is_free(job, call)] == lacking
    assert bool(warnings) == (len(lacking) == 2)
