"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from maester.models.decoder import Decoder
from maester.models.layers.base import declared, modules_of
from maester.models.layers.moe import Experts, MoE, sorted_by_expert
from maester.parallel.fsdp import InnerUnit
from maester.distributed.mesh import Mesh
from maester.parallel.token_exchange import Relay, Route
from maester.parallel.tensor import distribute
from maester.torch_compat import assume_not_negative, group_named


def apply_expert_parallel(model: Decoder, mesh: Mesh, chunks: int) -> None:
    """Stacks are split over the expert ranks by matrix, and over the tensor ranks as declared."""
    by_expert, by_feature = mesh.dims.expert > 1, mesh.dims.tensor > 1
    dealt = {x for experts in modules_of(model, Experts) for x in experts.modules() if by_expert}
    for stack in (each for each in declared(model).values() if each.spec.role == "stack"):
        if stack.layer in dealt:
            distribute(stack, mesh.experts, 0, *[stack.spec.split_dim] * by_feature)
        elif by_feature:
            distribute(stack, mesh.tensor, stack.spec.split_dim)
    for moe in modules_of(model, MoE) if by_expert else []:
        group = mesh.experts.get_group("expert").group_name
        moe.visit = partial(_visit, group=group, chunks=chunks)


def expert_units(model: Decoder, mesh: Mesh) -> list[InnerUnit]:
    """Split experts are sharded over fewer ranks than the rest of their block."""
    blocks = model.blocks if mesh.dims.expert > 1 else []
    return [
        InnerUnit(block, experts, mesh.expert_weights)
        for block in blocks
        for experts in modules_of(block, Experts)
    ]


def _visit(moe: MoE, x: Tensor, weights: Tensor, chosen: Tensor, group: str, chunks: int) -> Tensor:
    """Every rank takes part in each exchange, also one that sends or gets no row. With two chunks
    of tokens, one travels while the experts work on the other."""
    xs, all_weights, choices = (each.chunk(chunks) for each in (x, weights, chosen))
    sortings = [sorted_by_expert(each, moe.n_experts) for each in choices]
    arriving, plans, totals = _swap_counts(torch.stack([each[2] for each in sortings]), group)
    of_rows, of_weights, active = [], [], chosen.size(1)
    for number, (order, inverse, _) in enumerate(sortings):
        assume_not_negative(rows := totals[number].item())
        plan, by_expert = plans[number], _by_expert(arriving[number], rows)
        of_rows.append(Route(plan, order // active, inverse.view(-1, active), by_expert))
        of_weights.append(Route(plan, order, inverse[:, None], by_expert))

    relay, count = Relay(x, group), len(xs)
    for each, route in zip(all_weights, of_weights, strict=True):
        relay.send(each.reshape(-1, 1), route, outward=True)
    for each, route in zip(xs, of_rows, strict=True):
        relay.send(each, route, outward=True)
    for number, route in enumerate(of_rows):
        inputs = relay.arrival(count + number), relay.arrival(number), arriving[number].sum(0)
        relay.send(moe.experts.compute(*inputs), route, outward=False)
    return torch.cat([relay.arrival(2 * count + number) for number in range(count)])


@torch.library.custom_op("maester::all_to_all_counts", mutates_args=())
def _swap_counts(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """For each chunk, how many rows each rank has for each of this one's experts: (chunks, ranks,
    own experts). And on the host, which waits for that: each chunk's plan, and its rows in all."""
    ranks = group_named(group)
    leaving = counts.view(len(counts), ranks.size(), -1).transpose(0, 1).contiguous()
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=ranks)
    plans = torch.stack([leaving, arriving]).sum(3).cpu().movedim(2, 0).contiguous()
    return arriving.transpose(0, 1).contiguous(), plans, plans[:, 1].sum(1)


def _by_expert(arriving: Tensor, rows: int) -> Tensor:
    """The order that sorts rows by expert, which have arrived rank by rank. Each rank's rows for
    an expert stay together, and only move by as much as their run's end does."""
    ends_before = arriving.flatten().cumsum(0).view(arriving.shape).T.flatten()
    ends = arriving.T.flatten().cumsum(0)
    return _shifted_runs(ends, ends_before - ends, rows)


@torch.library.custom_op("maester::sorting_order", mutates_args=())
def _shifted_runs(ends: Tensor, shifts: Tensor, rows: int) -> Tensor:
    places = torch.arange(rows, device=ends.device)
    return places.add_(shifts.take(torch.searchsorted(ends, places, right=True)))


@_swap_counts.register_fake
def _(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    on_host, chunks = partial(counts.new_empty, device="cpu"), len(counts)
    ranks = group_named(group).size()
    return (
        torch.empty_like(counts).view(chunks, ranks, -1),
        on_host(chunks, 2, ranks),
        on_host(chunks),
    )


_shifted_runs.register_fake(lambda ends, shifts, rows: ends.new_empty(rows))
