"""Direct preference optimization, on pairs of a chosen and a rejected answer.

An answer's reward is beta times the log of how much likelier the model finds it than the reference
does. A pair's loss is -log sigmoid(the chosen answer's reward - the rejected one's).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maester.config.settings import IGNORED, SIDE_IDS
from maester.distributed.collectives import reduce_over_world
from maester.objectives.base import Needs, Objective
from maester.parallel.model import Microbatch, ParallelModel

_BETA = 0.1
_NORMALIZED_BETA = 5.0
"""A mean over an answer's tokens is far smaller than their sum, and so needs a larger beta."""


class _Terms(NamedTuple):
    """Holds what the loss and the metrics are sums of, by token or already summed.

    By token, a pair's values stand at its first token.
    """

    chosen_nats: Any
    chosen_labels: Any
    pairs: Any
    preference_loss: Any
    reward_chosen: Any
    reward_rejected: Any
    ranked_right: Any


class Dpo(Objective):
    """Minimizes the mean loss of the global batch's pairs.

    `length_normalized` divides each reward by its answer's number of labels. `sft_weight` adds that
    many times the mean cross-entropy of the chosen answers' labels.
    """

    needs = Needs(pairs=True, reference=True, lr_factor=1 / 20)

    def __init__(
        self, beta: float | None = None, length_normalized: bool = False, sft_weight: float = 0.0
    ):
        if not isinstance(length_normalized, bool):
            raise ValueError(
                f"length_normalized should be true or false, not {length_normalized!r}"
            )
        if beta is None:
            beta = _NORMALIZED_BETA if length_normalized else _BETA
        if not (_is_number(beta) and beta > 0):
            raise ValueError(f"beta should be a number above 0, not {beta!r}")
        if not (_is_number(sft_weight) and sft_weight >= 0):
            raise ValueError(f"sft_weight should be a number of 0 or more, not {sft_weight!r}")
        self._beta = beta
        self._is_normalized = length_normalized
        self._sft_weight = sft_weight
        # A pipeline rehearses with these, before the first step begins.
        self._chosen_labels: Tensor | float = 1.0
        self._sums: list[Tensor] = []
        """These are the rank's shares of the step's `_Terms`, a vector for each microbatch."""

    def counted(self, batch: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
        return _begins_pair(torch.from_numpy(batch[SIDE_IDS])).numpy()

    def begin_step(self, batch: Mapping[str, Tensor]) -> None:
        self._sums = [torch.zeros(len(_Terms._fields), device=batch["labels"].device)]
        if self._sft_weight:
            self._chosen_labels = _is_chosen_label(batch).sum()
            reduce_over_world(self._chosen_labels)

    def loss(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        def losses(log_probs: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
            terms = self._terms(log_probs, arrays)
            self._sums.append(_own_share(terms, model))
            if not self._sft_weight:
                return terms.preference_loss
            # All losses will be divided by the number of pairs, and this one is a mean over labels.
            pairs = microbatch.loss_scale / microbatch.factor
            dims = model.mesh.dims
            labels = self._chosen_labels / (dims.tp * dims.pp)  # Those ranks count the same.
            return terms.preference_loss + terms.chosen_nats * (self._sft_weight * pairs / labels)

        return model.sequence_loss(microbatch, losses)

    def metrics(self) -> dict[str, Any]:
        sums = torch.stack(self._sums).sum(0)
        reduce_over_world(sums)
        total = _Terms(*sums.tolist())
        return _means(total) | {"pairs": round(total.pairs)}

    def validation_sums(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        sums = microbatch.factor.new_zeros(len(_Terms._fields))

        def add(log_probs: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
            terms = self._terms(log_probs, arrays)
            sums.add_(_own_share(terms, model))
            return terms.preference_loss

        model.sequence_loss(microbatch, add)
        return sums

    def validation_metrics(self, sums: list[float]) -> dict[str, float]:
        total = _Terms(*sums)
        means = _means(total)
        preference_loss = total.preference_loss / max(1, total.pairs)
        return means | {"loss": preference_loss + self._sft_weight * means["chosen_loss"]}

    def _terms(self, log_probs: Tensor, arrays: Mapping[str, Tensor]) -> _Terms:
        """Returns the terms by token, each (sequences, seq_len) as `log_probs` is."""
        side_ids = arrays[SIDE_IDS].clamp(min=0)  # Padding has no labels, and so adds nothing.

        def sum_by_side(x: Tensor) -> Tensor:
            return torch.zeros_like(log_probs).scatter_add(1, side_ids, x)

        # The difference comes first, as the sum of a long answer's log-probabilities is coarse.
        rewards = self._beta * sum_by_side(log_probs - arrays["frozen_log_probs"])
        if self._is_normalized:
            rewards = rewards / sum_by_side((arrays["labels"] != IGNORED).float()).clamp(min=1)
        begins_pair = _begins_pair(arrays[SIDE_IDS])
        # A pair begins on its chosen side, and its rejected one has the next id.
        chosen, rejected = (
            torch.where(begins_pair, rewards.gather(1, side_ids + n), 0) for n in (0, 1)
        )
        is_chosen_label = _is_chosen_label(arrays)
        return _Terms(
            chosen_nats=torch.where(is_chosen_label, -log_probs, 0),
            chosen_labels=is_chosen_label,
            pairs=begins_pair,
            preference_loss=torch.where(begins_pair, F.softplus(rejected - chosen), 0),
            reward_chosen=chosen,
            reward_rejected=rejected,
            ranked_right=chosen > rejected,
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _begins_pair(side_ids: Tensor) -> Tensor:
    """Marks the first token of each pair in whole sequences."""
    return (side_ids % 2 == 0) & (side_ids != F.pad(side_ids[:, :-1], (1, 0), value=-1))


def _is_chosen_label(arrays: Mapping[str, Tensor]) -> Tensor:
    return (arrays[SIDE_IDS] % 2 == 0) & (arrays["labels"] != IGNORED)


@torch.no_grad()
def _own_share(terms: _Terms, model: ParallelModel) -> Tensor:
    """Sums each term over the tokens, into a vector that adds up over the ranks."""
    return torch.stack([each.float() for each in terms]).sum((1, 2)) / model.ranks_per_sequence


def _means(total: _Terms) -> dict[str, float]:
    pairs = max(1, total.pairs)
    return {
        "reward_chosen": total.reward_chosen / pairs,
        "reward_rejected": total.reward_rejected / pairs,
        "reward_margin": (total.reward_chosen - total.reward_rejected) / pairs,
        "reward_accuracy": total.ranked_right / pairs,
        "chosen_loss": total.chosen_nats / max(1, total.chosen_labels),
    }
