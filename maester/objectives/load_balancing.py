"""Keeping the experts' load even, by counts over the whole global batch.

Those are only known once a step is over, so they steer the next one. The auxiliary loss is then a
plain sum over tokens, and neither the layout nor accumulation can change it.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from maester.distributed.collectives import reduce_over_world
from maester.hardware.abilities import abilities_of
from maester.models.decoder import Decoder
from maester.models.layers.base import modules_of
from maester.models.layers.moe import Router, Routing
from maester.objectives.base import Objective
from maester.parallel.model import Microbatch, ParallelModel
from maester.torch_compat import foreach_add_


class LoadBalancing(Objective):
    def __init__(self, model: Decoder, device: torch.device, pipeline_ranks: int = 1):
        self._sizes, self._pipeline_ranks = (sizes := model.architecture), pipeline_ranks
        by_block = [modules_of(block, Router) for block in model.all_blocks]
        self._routers, self._held = [x for y in by_block for x in y], {*model.modules()}
        self._first_rows = [0, *accumulate(map(len, by_block))]
        """Of each block, in the tables of all routers."""
        self._load = torch.ones(len(self._routers), sizes.n_experts, device=device)
        """Each expert's tokens in the last step, as a multiple of its fair share."""
        self._counts = torch.zeros_like(self._load, dtype=torch.int64)
        self._loss = self._tokens = self._load.new_zeros(())

    @staticmethod
    def applies_to(model: Decoder) -> bool:
        return any(modules_of(block, Router) for block in model.all_blocks)

    def begin_step(self, batch: Mapping[str, Tensor]) -> None:
        self._tokens = (batch["document_ids"] >= 0).sum()
        reduce_over_world(self._tokens)  # Tensor ranks count theirs again, as they do in the loss.
        self._tokens //= self._pipeline_ranks
        self._counts.zero_()
        self._loss = torch.zeros_like(self._loss)

    def loss(self, model: ParallelModel, microbatch: Microbatch) -> Tensor:
        """Count a microbatch, and return its share of the auxiliary loss.

        That is transformers' for each layer on its own, averaged over the layers.
        """
        routings = [each for each in microbatch.side_outputs if isinstance(each, Routing)]
        if not routings:
            return self._load.new_zeros(())
        segment = model.segment_of(microbatch)
        first = self._first_rows[segment.start if segment else 0]
        rows, is_real = slice(first, first + len(routings)), microbatch["document_ids"] >= 0
        chosen = torch.stack([each.chosen for each in routings])
        ones = is_real[..., None].long().expand_as(chosen)
        self._counts[rows].scatter_add_(1, chosen.flatten(1), ones.flatten(1))
        pairs = zip(routings, self._load[rows], strict=True)
        crowding = torch.stack([each.probabilities @ load for each, load in pairs]).mean(0)
        weight = self._sizes.n_active_experts * len(routings) / len(self._routers)
        share = (crowding * is_real).sum() * weight / self._tokens
        self._loss = self._loss + share.detach()
        return share * self._sizes.router_aux_loss_coef * microbatch.loss_scale

    def end_step(self, skip: Tensor) -> None:
        reduce_over_world(self._counts)
        reduce_over_world(self._loss)
        totals, keeps = self._counts.sum(1, keepdim=True), skip.to(self._load.device).bool()
        wide = torch.float64 if abilities_of(self._load.device).float64 else torch.float32
        scaled = self._counts * self._sizes.n_experts
        self._load = torch.where(keeps, self._load, (scaled / totals.to(wide)).float())
        if (rate := self._sizes.router_bias_rate) and (biases := self._biases()):
            changes = (totals - scaled).sign() * rate * ~keeps
            foreach_add_([*biases.values()], [changes[row] for row in biases])

    def metrics(self) -> dict[str, Any]:
        return {
            "router_aux_loss": self._loss.item(),
            "max_expert_load": self._load.max().item(),
            "min_expert_load": self._load.min().item(),
            "expert_load": self._load.cpu().double().round(decimals=3).tolist(),
        }

    def state(self) -> dict[str, Any]:
        return {"load": self._load.tolist()}

    def load_state(self, state: dict[str, Any], weights_only: bool) -> None:
        # Format version 1 has the biases here, and not among the tensors.
        for row, bias in self._biases().items() if state.get("bias") else []:
            bias.copy_(torch.tensor(state["bias"][row]))
        if not weights_only:
            self._load = self._load.new_tensor(state["load"])

    def _biases(self) -> dict[int, Tensor]:
        """The rank's own, by their rows."""
        return {n: x.bias for n, x in enumerate(self._routers) if x.has_bias and x in self._held}
