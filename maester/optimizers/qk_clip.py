"""QK-clip: after each update, scaling down the heads whose attention logits are too large."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester.distributed.collectives import reduce_over_world
from maester.distributed.mesh import Mesh
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import chunk, modules_of
from maester.parallel.shards import local, own_part


def check_qk_clip(model: Decoder) -> None:
    """Refuses a model whose attention logits cannot be lowered by scaling trained weights."""
    for layer in (block.attention for block in model.blocks if modules_of(block, DotProduct)):
        powers = layer.logit_powers()
        if not powers:
            raise UserError(
                f"qk_clip_threshold does not apply to {model.architecture.model_name}, whose "
                "queries and keys are normalized or have no rule for it. Remove it."
            )
        weights = [each for name in powers for each in getattr(layer, name).parameters()]
        if not all(each.requires_grad for each in weights):
            raise UserError("qk_clip_threshold would change frozen queries and keys. Remove it.")


class QkClip:
    """Watches each head's largest logit over the global batch, and acts after the optimizers."""

    def __init__(self, model: Decoder, mesh: Mesh, threshold: float):
        blocks = [each for each in model.all_blocks if modules_of(each, DotProduct)]
        self._layers = {
            row: block.attention for row, block in enumerate(blocks) if block in model.blocks
        }
        """These are this rank's attention layers, by their rows in `_peaks`."""
        self._threshold = threshold
        heads = model.architecture.n_heads
        self._peaks = torch.zeros(len(blocks), heads, device=mesh.device)
        """This has the largest logit of each block and head so far in the step."""
        own = chunk(heads, mesh.dims.tp, mesh.tensor.get_local_rank())
        for row, layer in self._layers.items():
            # A layer reports its peaks as this tensor's gradient, which also works when compiled.
            peaks = torch.zeros_like(self._peaks[row, own], requires_grad=True)
            peaks.register_post_accumulate_grad_hook(partial(_keep_largest, self._peaks[row, own]))
            modules_of(layer, DotProduct)[0].use_max_logits(peaks)

    def begin_step(self) -> None:
        self._peaks.zero_()

    @torch.no_grad()
    def after_update(self, skip: Tensor) -> None:
        """Scales each head's query and key weights, so that its peak would be the threshold at
        most."""
        reduce_over_world(self._peaks, dist.ReduceOp.MAX)
        is_clipped = (self._peaks > self._threshold) & (skip.to(self._peaks.device) == 0)
        factors = torch.where(is_clipped, self._threshold / self._peaks, 1)
        for row, layer in self._layers.items():
            for name, powers in layer.logit_powers().items():
                by_power = {each: factors[row] ** each for each in {*powers}}
                rows = torch.stack([by_power[each] for each in powers], 1).flatten()
                for weight in getattr(layer, name).parameters():
                    part = rows[own_part(weight)[0]].to(local(weight).device)
                    local(weight).mul_(part.view(-1, *[1] * (weight.ndim - 1)))

    def metrics(self) -> dict[str, Any]:
        return {
            "max_attention_logit": self._peaks.max().item(),
            "clipped_heads": (self._peaks > self._threshold).sum().item(),
        }


def _keep_largest(largest: Tensor, peaks: Tensor) -> None:
    assert peaks.grad is not None
    torch.maximum(largest, peaks.grad, out=largest)
    peaks.grad = None
