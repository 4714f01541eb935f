"""What this rank is doing, and for how long: its own work, or waiting for other ranks.

Collectives make all ranks take equally long over a step, so only the time outside them can tell a
slow rank from those that it holds up. Each place where a step may wait is therefore inside
`waiting()`. Some of those are deep in custom operators and in torch, so the state is the module's.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any, Literal

from maester.hardware.clocks import Clock

Activity = Literal["passes", "update", "data", "waiting", "other"]
"""`passes` are the forward and backward passes, and `update` is the rest of the step."""

_activity: Activity = "other"
_stopwatch: "Stopwatch | None" = None


def current_activity() -> Activity:
    """Says what the rank's host is doing. Any thread may ask."""
    return _activity


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    before = _activity
    _switch_to(activity)
    try:
        yield
    finally:
        _switch_to(before)


def waiting() -> AbstractContextManager[None]:
    """Marks a block in which the host, or the stream that computes, may wait for other ranks."""
    return doing("waiting")


def count_expert_rows(count: int) -> None:
    """Notes that this rank's experts have been sent that many rows, which explains their time."""
    if _stopwatch:
        _stopwatch.expert_rows += count


def _switch_to(activity: Activity) -> None:
    global _activity
    if _stopwatch and activity != _activity:
        _stopwatch.mark(activity)
    _activity = activity


class Stopwatch:
    """Adds up the device's time in each activity. Only `read` needs the device to have caught up.

    A GPU's time counts as the rank's own also while it stands idle for a slow host.
    """

    def __init__(self, clock: Clock):
        self.expert_rows = 0
        self._clock = clock
        self._marks: list[tuple[Any, Activity]] = []
        """Each has the activity that begins at it."""
        self._seconds: dict[Activity, float] = defaultdict(float)

    @contextmanager
    def running(self) -> Iterator[None]:
        global _stopwatch
        _stopwatch = self
        try:
            yield
        finally:
            _stopwatch = None
        if self._clock.is_free:  # Such marks can be read at once, and so need not pile up.
            self.read()

    def mark(self, activity: Activity) -> None:
        self._marks.append((self._clock.mark(), activity))

    def read(self) -> dict[Activity, float]:
        """Returns the seconds of each activity but "other" so far."""
        for (earlier, activity), (later, _) in pairwise(self._marks):
            if activity != "other":
                self._seconds[activity] += self._clock.seconds_between(earlier, later)
        self._marks.clear()
        return self._seconds
