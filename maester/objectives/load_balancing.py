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
    """Adds the routers' auxiliary loss, and adjusts their biases after each step."""

    def __init__(self, model: Decoder, device: torch.device, pipeline_ranks: int = 1):
        self._sizes = model.architecture
        self._pipeline_ranks = pipeline_ranks
        by_block = [modules_of(block, Router) for block in model.all_blocks]
        self._routers = [router for routers in by_block for router in routers]
        """These are the whole model's. Each has a row in the (routers, experts) tables below."""
        self._own_modules = set(model.modules())
        self._first_rows = [0, *accumulate(map(len, by_block))]
        """This gives the row of each block's first router."""
        self._load = torch.ones(len(self._routers), self._sizes.n_experts, device=device)
        """This gives each expert's tokens in the last step, as a multiple of its fair share."""
        self._counts = torch.zeros_like(self._load, dtype=torch.int64)
        """This counts each expert's tokens in the present step."""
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
        """Counts the microbatch's tokens for each expert, and returns its share of the auxiliary
        loss.

        That is transformers' loss for each layer on its own, averaged over the layers.
        """
        routings = [each for each in microbatch.side_outputs if isinstance(each, Routing)]
        if not routings:
            return self._load.new_zeros(())
        segment = model.segment_of(microbatch)
        first = self._first_rows[segment.start if segment else 0]
        rows = slice(first, first + len(routings))
        is_real = microbatch["document_ids"] >= 0  # Padding does not count.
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
        """Updates the load, and moves each router's bias towards its underused experts."""
        reduce_over_world(self._counts)
        reduce_over_world(self._loss)
        totals = self._counts.sum(1, keepdim=True)
        is_skipped = skip.to(self._load.device).bool()
        wide = torch.float64 if abilities_of(self._load.device).float64 else torch.float32
        scaled = self._counts * self._sizes.n_experts  # An even load makes this equal `totals`.
        self._load = torch.where(is_skipped, self._load, (scaled / totals.to(wide)).float())
        rate = self._sizes.router_bias_rate
        if rate and (biases := self._biases()):
            changes = (totals - scaled).sign() * rate * ~is_skipped
            foreach_add_(list(biases.values()), [changes[row] for row in biases])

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
        if state.get("bias"):
            for row, bias in self._biases().items():
                bias.copy_(torch.tensor(state["bias"][row]))
        if not weights_only:
            self._load = self._load.new_tensor(state["load"])

    def _biases(self) -> dict[int, Tensor]:
        """Returns the biases of this rank's routers, by their rows."""
        return {
            row: router.bias
            for row, router in enumerate(self._routers)
            if router.has_bias and router in self._own_modules
        }
