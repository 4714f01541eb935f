"""Describes a run with nothing left to decide."""

from collections.abc import Sequence
from dataclasses import dataclass

from maester.config import Config
from maester.config.settings import (
    CheckpointSettings,
    GuardSettings,
    MemorySettings,
    MonitorSettings,
    OptimizerSettings,
    StepSettings,
)
from maester.config.stages import Span
from maester.data.dataset import Dataset, HeldOut, Position
from maester.distributed.dims import ParallelDims
from maester.evaluation.spec import EvaluationSpec
from maester.job.folder import JobFolder
from maester.models.spec import ModelSpec
from maester.optimizers.schedules import Rewarm
from maester.planning.estimate import Estimate, Machine
from maester.resolve.frozen_model import FrozenModelSpec
from maester.resolve.start import Start

HOW_TO_EXTEND = "To train it further, raise train_num_steps, train_num_tokens or num_epochs."


@dataclass(frozen=True)
class RunSpec:
    """Describes one stage of a job. `resolve/run.py` makes it, and it never changes afterwards."""

    job: JobFolder
    config: Config
    """These are the stage's settings with all values decided, so that they give the same run
    again."""
    span: Span
    """These are the steps that the stage has left."""
    last_step: int
    """This is the last step of the whole job."""
    start: Start
    model: ModelSpec
    frozen: FrozenModelSpec | None
    """The objective may need a frozen model, such as a teacher."""
    dims: ParallelDims
    step: StepSettings
    """These settings have the batch's sizes decided, and speed features that cannot apply are
    off."""
    rewarm: Rewarm | None
    data: Dataset
    position: Position
    """This is where the data goes on. A rank's spec has only that rank's share of it."""
    skips: dict[int, int]
    """This maps a step to the number of tokens that a rollback leaves out of the data before it."""
    held_out: Sequence[HeldOut]
    evaluation: EvaluationSpec | None
    warnings: list[str]

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def optimizers(self) -> OptimizerSettings:
        return self.config.part(OptimizerSettings)

    @property
    def checkpoints(self) -> CheckpointSettings:
        return self.config.part(CheckpointSettings)

    @property
    def guards(self) -> GuardSettings:
        return self.config.part(GuardSettings)

    @property
    def limits(self) -> MemorySettings:
        return self.config.part(MemorySettings)

    @property
    def monitor(self) -> MonitorSettings:
        return self.config.part(MonitorSettings)

    @property
    def is_done(self) -> bool:
        """Says whether no step of any stage is left."""
        return self.span.first > self.last_step

    def estimate_on(self, machine: Machine) -> Estimate:
        """Returns what the planner needs to estimate this stage's memory and speed on a machine."""
        frozen = self.frozen.model if self.frozen else None
        return Estimate.of(
            self.config,
            self.step,
            self.model.build(),
            self.dims,
            machine,
            self.span.earlier,
            frozen,
        )


@dataclass(frozen=True)
class JobSpec:
    """Describes what is left of a job, and what its folder is to store."""

    stages: list[RunSpec]
    """These are the stages that are left, beginning with the one that the job is in."""
    given: Config
    """This is what the user wrote."""
    stored: Config
    """This is the whole job's config with all decided, for `config.json`."""
    kept: list[str]
    """The config leaves these settings unset, and the job keeps them from its last start."""
    warnings: list[str]
    """These include the warnings of all stages."""

    @property
    def current(self) -> RunSpec:
        return self.stages[0]
