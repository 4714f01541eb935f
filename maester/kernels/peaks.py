"""Each head's largest attention logit, which no fused kernel reports.

It is computed in the backward pass, as the gradient of a tensor that is there for nothing else.
So it leaves a compiled, checkpointed block as any gradient does, and costs validation nothing.
"""

from typing import Any

import torch
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.kernels.matmul import upcast
from maester.kernels.plain_attention import TILE_SCORES


def report_max_logits(
    q: Tensor, k: Tensor, peaks: Tensor | None, first: Tensor, last: Tensor, scale: float
) -> Tensor:
    """Returns `q`, and makes each head's largest logit the gradient of `peaks`, (heads,).

    The other arguments are those of `plain_attention`.
    """
    return _Report.apply(q, k, peaks, first, last, scale)


class _Report(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, peaks: Tensor, first: Tensor, last: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(q, k, first, last)
        ctx.scale = scale
        return q.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        find = _operator if abilities_of(grad.device).tuned_kernels else largest_products
        return grad, None, find(*ctx.saved_tensors) * ctx.scale, None, None, None


def largest_products(q: Tensor, k: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Returns each head's largest product of a query and a key that it sees, (heads,)."""
    batch, queries, heads, _ = q.shape
    keys = torch.arange(k.size(1), device=k.device)
    q, k = upcast(q).unflatten(2, (k.size(2), -1)), upcast(k)
    size = max(1, 4 * TILE_SCORES // (batch * heads * len(keys)))
    maxima = []
    for start in range(0, queries, size):
        tile = slice(start, start + size)
        seen = slice(tile.stop if queries == len(keys) else None)
        is_masked = (keys[seen] < first[:, tile, None]) | (keys[seen] > last[:, tile, None])
        scores = torch.einsum("bqhgd,bkhd->bhgqk", q[:, tile], k[:, seen])
        maxima.append(scores.masked_fill_(is_masked[:, None, None], -torch.inf).amax((0, 3, 4)))
    return torch.stack(maxima).amax(0).flatten().float()


_operator = torch.library.custom_op("maester::largest_products", largest_products, mutates_args=())
_operator.register_fake(lambda q, *_: q.new_empty(q.size(2), dtype=torch.float32))
