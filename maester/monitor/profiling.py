"""Profiler traces and memory snapshots."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from maester.config.settings import MonitorSettings
from maester.hardware.device import dump_allocations, record_allocations
from maester.job import JobFolder
from maester.parallel.world import World


class Profiler:
    def __init__(self, settings: MonitorSettings, job: JobFolder, world: World):
        self._settings, self._job, self._rank = settings, job, world.rank
        self._snapshots = settings.enable_memory_snapshot and record_allocations(world.device)

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        due = step % self._settings.profile_freq == 0
        tracing = due and self._settings.enable_profiling
        try:
            with torch.profiler.profile(record_shapes=True) if tracing else nullcontext() as trace:
                yield
        except torch.OutOfMemoryError:
            self._snapshot(step)
            raise
        if trace:
            trace.export_chrome_trace(str(_with_folder(self._job.trace(step, self._rank))))
        if due:
            self._snapshot(step)

    def _snapshot(self, step: int) -> None:
        if self._snapshots:
            dump_allocations(_with_folder(self._job.snapshot(step, self._rank)))


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
