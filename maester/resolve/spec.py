"""What a run is, with nothing left to decide."""

from collections.abc import Sequence
from dataclasses import dataclass

from maester.resolve.start import Start
from maester.resolve.teacher import TeacherSpec
from maester.config import Config
from maester.config.settings import (
    CheckpointSettings,
    GuardSettings,
    MemorySettings,
    MonitorSettings,
    ObjectiveSettings,
    OptimizerSettings,
    StepSettings,
)
from maester.config.stages import Span
from maester.data.dataset import Dataset, HeldOut, Position
from maester.evaluation.spec import EvaluationSpec
from maester.job.folder import JobFolder
from maester.models.spec import ModelSpec
from maester.optimizers.schedules import Rewarm
from maester.parallel.layouts import ParallelDims
from maester.planning.estimate import Estimate, Machine

HOW_TO_EXTEND = "To train it further, raise train_num_steps or num_epochs."


@dataclass(frozen=True)
class RunSpec:
    """Rank 0 makes it with `resolve`, and sends it to the others. A component takes its part."""

    job: JobFolder
    seed: int
    model: ModelSpec
    start: Start
    dims: ParallelDims
    step: StepSettings
    """Has the batch's sizes and the last step, and lacks the features that cannot apply here."""
    objective: ObjectiveSettings
    teacher: TeacherSpec | None
    optimizers: OptimizerSettings
    data: Dataset
    position: Position
    held_out: Sequence[HeldOut]
    eval_interval: int | None
    evaluation: EvaluationSpec | None
    checkpoints: CheckpointSettings
    guards: GuardSettings
    limits: MemorySettings
    monitor: MonitorSettings
    span: Span
    """A spec is of one stage."""
    last_step: int
    """Of all stages."""
    skips: dict[int, int]
    """The tokens that rollbacks leave out of the data, by the step that comes after them."""
    config: Config
    """The stage's settings, which give the same run again, also on other hardware."""
    stored: Config
    """The same of the whole job, for `config.json`."""
    warnings: list[str]
    rewarm: Rewarm | None = None
    kept: Sequence[str] = ()
    """The settings that the config leaves unset, and that the job keeps from its last start."""

    @property
    def is_done(self) -> bool:
        """Whether no step of any stage is left."""
        return self.span.first > self.last_step

    def estimate_on(self, machine: Machine) -> Estimate:
        model, earlier = self.model.build(), self.span.earlier
        return Estimate.of(self.config, self.step, model, self.dims, machine, earlier)
