"""Requests to stop: signals, the stop file, a dead launcher, a moved folder and a slow node."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from maester.job.folder import JobFolder
from maester.job.identity import has_moved
from maester.launcher import launcher_pid, stop_signals

_SLOW_NODE, _ORPHANED, _STOP_FILE, FOLDER_MOVED = range(1000, 1004)  # Above every signal's number.
_NAMES = {
    _SLOW_NODE: "a slow node",
    _ORPHANED: "the end of its launcher",
    _STOP_FILE: "the stop file",
    FOLDER_MOVED: "the move of its folder",
}


class StopRequests:
    """Collects this rank's reasons to stop. Each is a number, and the ranks agree on the
    highest."""

    def __init__(self, job: JobFolder | None = None):
        """Only one rank is given the `job`, and watches its folder for all."""
        self._job = job
        self._signal = 0
        self._has_a_slow_node = False
        self._launcher = launcher_pid()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turns stop signals into requests. Schedulers often send one twice, which does no harm."""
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
        if self._signal:
            return self._signal
        is_orphaned = self._launcher is not None and self._launcher != os.getppid()
        if is_orphaned:
            return _ORPHANED
        return _SLOW_NODE if self._has_a_slow_node else 0

    def note_a_slow_node(self) -> None:
        self._has_a_slow_node = True

    def fulfil(self) -> None:
        """Removes the stop file, so that the job can be started again."""
        if self._job:
            self._job.stop_file.unlink(missing_ok=True)

    def _note(self, number: int, _: object) -> None:
        self._signal = number


def describe_request(request: int) -> str:
    return _NAMES.get(request) or signal.Signals(request).name
