"""Requests to stop: signals and the stop file. Each only takes effect between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maester.launcher import STOP_SIGNALS

_STOP_FILE = 1000  # Above every signal's number.


class StopRequests:
    """A request is a number, so that the ranks can agree on one by taking the highest."""

    def __init__(self, stop_file: Path | None):
        self._stop_file, self._signal = stop_file, 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A second signal changes nothing: schedulers and launchers often send one twice."""
        before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                # One more may be on its way, and must not spoil the exit.
                signal.signal(number, signal.SIG_IGN if self._signal else handler)

    def pending(self) -> int:
        """This rank's request, or 0."""
        return _STOP_FILE if self._stop_file and self._stop_file.exists() else self._signal

    def fulfil(self) -> None:
        """Remove the stop file, so that the job can be started again."""
        if self._stop_file:
            self._stop_file.unlink(missing_ok=True)

    def _note(self, number: int, _: object) -> None:
        self._signal = number


def describe_request(request: int) -> str:
    return "the stop file" if request == _STOP_FILE else signal.Signals(request).name
