"""Profiler traces and memory snapshots."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from maester.config.settings import MonitorSettings
from maester.hardware.device import dump_allocations, record_allocations
from maester.job import JobFolder
from maester.parallel.world import World


class Profiler:
    def __init__(
        self,
        settings: MonitorSettings,
        job: JobFolder,
        world: World,
        slow: Callable[[], AbstractContextManager[None]],
    ):
        """All ranks write their files inside `slow()`."""
        self._settings, self._job, self._rank, self._slow = settings, job, world.rank, slow
        self._snapshots = settings.enable_memory_snapshot and record_allocations(world.device)

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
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
                    trace.export_chrome_trace(str(_with_folder(self._job.trace(step, self._rank))))
                self._snapshot(step)

    def _snapshot(self, step: int) -> None:
        if self._snapshots:
            dump_allocations(_with_folder(self._job.snapshot(step, self._rank)))


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
