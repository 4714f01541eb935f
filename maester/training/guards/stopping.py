"""Requests to stop: signals, the stop file, a dead launcher and a moved folder."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from maester.job.folder import JobFolder
from maester.job.identity import has_moved
from maester.launcher import launcher_pid, stop_signals

_ORPHANED, _STOP_FILE, FOLDER_MOVED = 1000, 1001, 1002  # Above every signal's number.
_NAMES = {
    _ORPHANED: "the end of its launcher",
    _STOP_FILE: "the stop file",
    FOLDER_MOVED: "the move of its folder",
}


class StopRequests:
    """A request is a number, so that the ranks can agree on one by taking the highest."""

    def __init__(self, job: JobFolder | None = None):
        """One rank gets the `job`, and looks at its folder for all."""
        self._job, self._signal, self._launcher = job, 0, launcher_pid()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A second signal changes nothing: schedulers and launchers often send one twice."""
        before = {number: signal.signal(number, self._note) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                # One more may be on its way, and must not spoil the exit.
                signal.signal(number, signal.SIG_IGN if self._signal else handler)

    def pending(self) -> int:
        """Returns this rank's request, or 0."""
        if self._job and has_moved(self._job):
            return FOLDER_MOVED
        if self._job and self._job.stop_file.exists():
            return _STOP_FILE
        return self._signal or (0 if self._launcher in (None, os.getppid()) else _ORPHANED)

    def fulfil(self) -> None:
        """Remove the stop file, so that the job can be started again."""
        if self._job:
            self._job.stop_file.unlink(missing_ok=True)

    def _note(self, number: int, _: object) -> None:
        self._signal = number


def describe_request(request: int) -> str:
    return _NAMES.get(request) or signal.Signals(request).name
