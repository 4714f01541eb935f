"""What a job's checkpoints take of the disk, and how much work lies between two of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from maester.config.settings import CheckpointSettings
from maester.planning.estimate import GIB, Estimate


class Saves(NamedTuple):
    """Describes the checkpoints of a stage, which has the steps from `first` to `last`."""

    settings: CheckpointSettings
    estimate: Estimate
    first: int
    last: int

    @property
    def steps(self) -> int:
        return max(0, self.last - self.first + 1)

    @property
    def checkpoint_gib(self) -> float:
        if not self.settings.enable_checkpoint:
            return 0.0
        trained = sum(each.stored + each.optimizer for each in self.estimate.weights.values())
        return (trained + self.estimate.saved_reference_bytes) / GIB

    @property
    def export_gib(self) -> float:
        if not self.settings.model_weights_only:
            return 0.0
        return self.estimate.parameters * getattr(torch, self.settings.export_dtype).itemsize / GIB

    def lasting(self, is_last_stage: bool) -> int:
        """Counts the stage's checkpoints that are still there at the end of the job."""
        interval, keep_last = self.settings.checkpoint_interval, self.settings.checkpoint_keep_last
        periodic = range(math.ceil(self.first / interval) * interval, self.last, interval)
        count = len(periodic) + 1  # The stage's last step is saved and kept in any case.
        if keep_last is None:
            return count
        recent = keep_last - 1 if is_last_stage else 0
        older = periodic[: max(0, len(periodic) - recent)]
        count -= len(older)
        if older and (keep_every := self.settings.checkpoint_keep_every):
            period = math.lcm(interval, keep_every)
            count += older[-1] // period - (older[0] - 1) // period
        return count


def disk_gib(stages: Sequence[Saves], saved: Sequence[int] = ()) -> float:
    """Returns the most that the run adds to a job that has the checkpoints of the `saved` steps."""
    last, settings = stages[-1], stages[-1].settings
    lasting_gib = sum(stage.lasting(stage is last) * stage.checkpoint_gib for stage in stages)
    freed_gib = 0.0
    if settings.checkpoint_keep_last is not None:
        keep_every = settings.checkpoint_keep_every
        removed = [step for step in saved if not keep_every or step % keep_every]
        freed_gib = len(removed) * last.checkpoint_gib
    # A checkpoint goes only once the next one is whole, and the export is written after that.
    is_any_removed = settings.checkpoint_keep_last or settings.checkpoint_interval_seconds
    extra_gib = max(last.checkpoint_gib if is_any_removed else 0.0, last.export_gib)
    return max(0, lasting_gib - freed_gib) + extra_gib


def crash_seconds(saves: Saves, step_seconds: float | None) -> float | None:
    """Returns the most work that a crash can cost, or None if nothing bounds it in time."""
    settings = saves.settings
    interval_seconds = settings.checkpoint_interval_seconds if settings.enable_checkpoint else None
    if step_seconds is None:
        return interval_seconds
    lost_steps = saves.steps
    if settings.enable_checkpoint:
        lost_steps = min(lost_steps, settings.checkpoint_interval)
    if interval_seconds:
        lost_steps = min(lost_steps, math.ceil(interval_seconds / step_seconds))
    return lost_steps * step_seconds
