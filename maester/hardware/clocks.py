"""Reading when a device gets to a point in its work, without making the host wait for it."""

import time
from typing import Any, Protocol

import torch

from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_host_memory_only


class Clock(Protocol):
    is_free: bool
    """A mark can be read at once, and costs so little that every step can be timed."""

    def mark(self) -> Any:
        """Stands for the moment when the device has done all that it has been given so far."""

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Measures the time between two marks, both of which the device must have passed."""


class _HostClock:
    is_free = True

    def mark(self) -> float:
        return time.perf_counter()

    def seconds_between(self, earlier: float, later: float) -> float:
        return later - earlier


class _StreamClock:
    """Marks are events on the stream that computes, whichever stream or thread is current."""

    is_free = False

    def __init__(self, device: torch.device):
        self._module = torch.get_device_module(device)
        self._stream = self._module.current_stream(device)

    def mark(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return earlier.elapsed_time(later) / 1000


def clock_of(device: torch.device) -> Clock | None:
    """Returns None for a device that runs ahead of its host and has no events."""
    if has_host_memory_only(device):
        return _HostClock()
    return _StreamClock(device) if abilities_of(device).timed_events else None


def has_queued_work(device: torch.device) -> bool:
    """Says whether the stream that computes has not finished. A broken device raises or hangs."""
    if not abilities_of(device).timed_events:
        return False
    return not torch.get_device_module(device).current_stream(device).query()
