"""Profiler traces and memory snapshots."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from maester.config.settings import MonitorSettings
from maester.distributed.world import World
from maester.errors import Warn, first_line
from maester.files import tail
from maester.hardware.device import dump_allocations, record_allocations
from maester.job.folder import JobFolder
from maester.monitor.appending import Gaps


class Profiler:
    """Traces every `profile_freq`-th step, and writes memory snapshots if they are enabled.

    The files are written inside `slow()`, which extends the watchdog's timeout.
    """

    def __init__(
        self,
        settings: MonitorSettings,
        job: JobFolder,
        world: World,
        slow: Callable[[], AbstractContextManager[None]],
        warn: Warn,
    ):
        self._settings = settings
        self._job = job
        self._rank = world.rank
        self._slow = slow
        self._snapshots = settings.enable_memory_snapshot and record_allocations(world.device)
        self._trace_gaps = Gaps(job.traces, warn)
        self._snapshot_gaps = Gaps(job.snapshots, warn)

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Profiles the enclosed step if it is due. Running out of memory also gives a snapshot."""
        due = step % self._settings.profile_freq == 0
        tracing = due and self._settings.enable_profiling
        trace = torch.profiler.profile(record_shapes=True) if tracing else None
        if trace:
            trace.start()
        try:
            yield
        except torch.OutOfMemoryError:
            self._snapshot(step)
            raise
        if due and (trace or self._snapshots):
            with self._slow():
                if trace:
                    trace.stop()
                    with self._trace_gaps.tolerated():
                        _write_whole(self._job.trace(step, self._rank), partial(_export, trace))
                self._snapshot(step)

    def _snapshot(self, step: int) -> None:
        if self._snapshots:
            with self._snapshot_gaps.tolerated():
                _write_whole(self._job.snapshot(step, self._rank), dump_allocations)


def _export(trace: torch.profiler.profile, path: Path) -> None:
    """Writes the trace, and raises an `OSError` if it is not whole.

    If Kineto cannot write, it raises a `RuntimeError` in torch 2.16, and no error before that.
    """
    path.unlink(missing_ok=True)  # An earlier attempt's trace would pass for this one.
    try:
        trace.export_chrome_trace(str(path))
    except RuntimeError as error:
        raise OSError(first_line(error)) from error
    if not tail(path).rstrip().endswith("}"):
        raise OSError("the disk did not take a whole trace")


def _write_whole(path: Path, write: Callable[[Path], None]) -> None:
    """Writes a file, or removes what a failure has left: a checkpoint may need the room."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    except OSError:
        with suppress(OSError):
            for each in path.parent.glob(f"{path.name}*"):
                each.unlink()
        raise
