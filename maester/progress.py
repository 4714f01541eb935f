"""Long work, as on the data, says that it gets on, so that a watchdog can tell it from a hang."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.5

_listeners: list[Callable[[], None]] = []
_told_at = 0.0


@contextmanager
def listening(listener: Callable[[], None]) -> Iterator[None]:
    """Calls the listener when any thread of this process reports progress."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report() -> None:
    """Tells the listeners that work goes on, unless they have just been told."""
    global _told_at
    if (now := time.monotonic()) - _told_at > _PAUSE_SECONDS:
        _told_at = now
        for listener in list(_listeners):
            listener()
