"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from maester.hardware.device import to_device
from maester.models.decoder import Decoder
from maester.models.moe import Mixture
from maester.parallel.mesh import Mesh
from maester.parallel.tensor import distribute

_FEATURES = {"gate_proj": 1, "up_proj": 1, "down_proj": 2}
"""The dimension of each stack that tensor parallelism splits."""


def split_experts(model: Decoder, mesh: Mesh) -> None:
    """Over the expert ranks by expert, and over the tensor ranks as a feed-forward layer is."""
    by_expert, by_feature = mesh.degrees.expert > 1, mesh.degrees.tensor > 1
    for mixture in (each for each in model.modules() if isinstance(each, Mixture)):
        for name, dim in _FEATURES.items():
            if dims := [0] * by_expert + [dim] * by_feature:
                distribute(getattr(mixture.experts, name), mesh.experts, *dims)
        if by_expert:
            mixture.around = partial(_visit, group=mesh.experts.get_group("expert").group_name)


def _visit(compute: Callable[..., Tensor], x: Tensor, counts: Tensor, group: str) -> Tensor:
    """Every rank takes part in each exchange, also one that sends or gets no row."""
    arriving = _swap_counts(counts, group)
    plan = torch.stack([counts.view_as(arriving), arriving]).cpu()  # The one wait for the device.
    rows = plan[1].sum().item()
    torch._check(rows >= 0)
    results = compute(_exchange(x, plan, rows, True, group), arriving.sum(0))
    return _exchange(results, plan, x.size(0), False, group)


@torch.library.custom_op("maester::all_to_all_counts", mutates_args=())
def _swap_counts(counts: Tensor, group: str) -> Tensor:
    """(ranks, own experts): how many rows each rank has for each of this one's experts."""
    ranks, arriving = _group(group), torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts.contiguous(), group=ranks)
    return arriving.view(ranks.size(), -1)


@torch.library.custom_op("maester::all_to_all_rows", mutates_args=())
def _exchange(x: Tensor, plan: Tensor, rows: int, outward: bool, group: str) -> Tensor:
    """Rows to their experts' ranks, where they are sorted by expert, or the same way back.

    plan: the counts that leave and that arrive on the way out. `rows` is the result's length.
    """
    leaving, arriving = plan.sum(2).tolist()
    experts = torch.arange(plan.size(2)).repeat(plan.size(1)).repeat_interleave(plan[1].flatten())
    order = to_device(experts.argsort(stable=True), x.device)
    result = x.new_empty(rows, x.size(1))
    if outward:
        dist.all_to_all_single(result, x.contiguous(), arriving, leaving, group=_group(group))
        return result.index_select(0, order)
    by_rank = x.new_empty(x.shape).index_copy_(0, order, x)
    dist.all_to_all_single(result, by_rank, leaving, arriving, group=_group(group))
    return result


def _group(name: Any) -> dist.ProcessGroup:
    return _resolve_process_group(name)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, plan, _, ctx.outward, ctx.group = inputs
    ctx.rows = x.size(0)
    ctx.save_for_backward(plan)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _exchange(grad, *ctx.saved_tensors, ctx.rows, not ctx.outward, ctx.group), *[None] * 4


_swap_counts.register_fake(lambda x, group: torch.empty_like(x).view(_group(group).size(), -1))
_exchange.register_fake(lambda x, plan, rows, *_: x.new_empty(rows, x.size(1)))
_exchange.register_autograd(_differentiate, setup_context=_save)
