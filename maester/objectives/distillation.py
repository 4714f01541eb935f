"""Learning a frozen teacher's distribution over the next token."""

from torch import Tensor

from maester.config.tuning import DistillationSettings
from maester.kernels.loss import Teacher
from maester.objectives.base import Objective
from maester.parallel.model import Microbatch, ParallelModel


class Distillation(Objective):
    """Mixes the labels' cross-entropy with the divergence from the teacher's distribution."""

    frozen_setting = "distillation.teacher"

    def __init__(self, settings: DistillationSettings):
        self.frozen_weights = settings.teacher
        self._settings = settings

    def loss(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        head = model.frozen_head(microbatch)
        teacher = Teacher(*head, self._settings.weight, self._settings.temperature)
        return model.cross_entropy(microbatch, teacher=teacher)
