"""The Objective seam: from a microbatch and the model to a summed loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.config.settings import IGNORED, SIDE_IDS
from maester.parallel.model import Microbatch, ParallelModel


@dataclass(frozen=True)
class Needs:
    """Says what an objective needs of its job."""

    pairs: bool = False
    """The records of `[sft]` are pairs of a chosen and a rejected answer, and the batches have
    `SIDE_IDS`."""
    reference: bool = False
    """The frozen model is the job's starting weights, of which its checkpoints keep a copy."""
    lr_factor: float = 1.0
    """The default learning rate for trained weights is multiplied by this."""


class Objective:
    """Says what a job minimizes.

    All ranks call each method together, but for `loss`: in a pipeline only the ranks of the last
    stage call that. So the first of those ranks gives the metrics and the state.
    """

    needs = Needs()
    """This is read from the class, before there is an objective."""
    frozen_weights: str | None = None
    """Names a model as `forced_load_path` does, if the objective needs a frozen one. It is sharded
    like the trained model, and `ParallelModel` hands its results to the objective."""
    frozen_setting = "the objective's frozen_weights"
    """Errors about that model begin with this name."""

    def counted(self, batch: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
        """Marks one token for each term of the mean that the loss is, by default each label.

        `batch` has whole sequences, on the host. The losses of `ParallelModel` are divided by the
        number of marks in the global batch.
        """
        return batch["labels"] != IGNORED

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

    def validation_sums(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        """Returns this rank's share of some sums over held-out sequences, as a vector.

        The first is the labels' cross-entropy, and of pairs that of the chosen side.
        """
        if not self.needs.pairs:
            return model.cross_entropy(microbatch)[None]
        chosen = torch.where(microbatch[SIDE_IDS] % 2 == 0, microbatch["labels"], IGNORED)
        return model.cross_entropy(microbatch, chosen)[None]

    def validation_metrics(self, sums: list[float]) -> dict[str, float]:
        """Returns further metrics of a validation source, given its `validation_sums` in all.

        A `loss` among them replaces the cross-entropy.
        """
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
