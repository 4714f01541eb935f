"""The Objective seam: from a microbatch and the model to a summed loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from maester.parallel.model import Microbatch, ParallelModel


class Objective:
    """Says what a job minimizes.

    All ranks call each method together, but for `loss`: in a pipeline only the ranks of the last
    stage call that. So the first of those ranks gives the metrics and the state.
    """

    frozen_weights: str | None = None
    """Names a model as `forced_load_path` does, if the objective needs a frozen one. It is sharded
    like the trained model, and `ParallelModel` hands its results to the objective."""
    frozen_setting = "the objective's frozen_weights"
    """Errors about that model begin with this name."""

    def begin_step(self, batch: Mapping[str, Tensor]) -> None:
        """Runs before a step's microbatches. `batch` has this rank's arrays of them all."""

    def loss(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        """Returns this rank's share of the step's loss, times the loss scale.

        It must be a sum over tokens, so that neither the layout nor accumulation can change it.
        """
        raise NotImplementedError

    def end_step(self, skip: Tensor) -> None:
        """Runs after the update. If `skip` is 1.0, the step has changed no weight."""

    def metrics(self) -> dict[str, Any]:
        """Returns what to log at a logged step."""
        return {}

    def state(self) -> Any:
        """Returns what a checkpoint keeps, as JSON."""

    def load_state(self, state: Any, weights_only: bool) -> None:
        """Takes back what `state` has returned.

        With `weights_only`, the job takes a checkpoint's weights but does not go on from it.
        """


class NextToken(Objective):
    """Minimizes the cross-entropy of each label."""

    def loss(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        return model.cross_entropy(microbatch)
