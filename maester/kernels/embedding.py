"""Looking up rows of a table, with a backward pass that touches only those rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def look_up(ids: Tensor, table: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the ids' rows in that precision, and the table again.

    If a tied lm_head uses the returned table, the rows' gradient is added into the lm_head's, and
    needs no table of its own.
    """
    return _LookUp.apply(ids, table, precision)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, table: Tensor, precision: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids.flatten())
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dtype = table.shape, table.dtype
        return F.embedding(ids, table).to(precision), table.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_table: Tensor | None) -> tuple[None, Tensor, None]:
        (ids,) = ctx.saved_tensors
        # The gradients of a token meet at one of its places, in float32: in bfloat16 a common
        # token loses 7%. Its other places then add zeros, so the order of adding cannot matter.
        places = torch.arange(len(ids), device=ids.device)
        last_places = ids.new_zeros(ctx.shape[0]).scatter_reduce(0, ids, places, "amax").take(ids)
        sums = torch.ops.aten.embedding_dense_backward(
            grad.flatten(0, -2).float(), last_places, len(ids), -1, False
        )
        if grad_table is None:
            grad_table = grad.new_zeros(ctx.shape, dtype=ctx.dtype)
        return None, grad_table.index_add_(0, ids, sums.to(ctx.dtype)), None
