"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from maester.distributed.mesh import Mesh
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, modules_of
from maester.models.layers.moe import Experts, MoE, sorted_by_expert
from maester.parallel.fsdp import InnerUnit
from maester.parallel.tensor import distribute
from maester.parallel.token_exchange import Route, TokenExchange
from maester.torch_compat import assume_not_negative, group_named


def apply_expert_parallel(model: Decoder, mesh: Mesh, chunks: int) -> None:
    """Stacks are split over the expert ranks by matrix, and over the tensor ranks as declared."""
    by_expert, by_feature = mesh.dims.ep > 1, mesh.dims.tp > 1
    dealt = {x for experts in modules_of(model, Experts) for x in experts.modules() if by_expert}
    for stack in (each for each in declared(model).values() if each.spec.role == "stack"):
        if stack.layer in dealt:
            distribute(stack, mesh.experts, 0, *[stack.spec.split_dim] * by_feature)
        elif by_feature:
            distribute(stack, mesh.tensor, stack.spec.split_dim)
    for moe in modules_of(model, MoE) if by_expert else []:
        group = mesh.experts.get_group("expert").group_name
        moe.use_dispatcher(partial(_dispatch_over_ranks, group=group, chunks=chunks))


def expert_units(model: Decoder, mesh: Mesh) -> list[InnerUnit]:
    """Split experts are sharded over fewer ranks than the rest of their block."""
    blocks = model.blocks if mesh.dims.ep > 1 else []
    return [
        InnerUnit(block, experts, mesh.expert_weights)
        for block in blocks
        for experts in modules_of(block, Experts)
    ]


def _dispatch_over_ranks(
    moe: MoE, x: Tensor, weights: Tensor, chosen: Tensor, group: str, chunks: int
) -> Tensor:
    """Sends each token to the ranks of its experts, runs those, and sums what comes back.

    A token travels as one row for each expert that it has chosen. Every rank takes part in each
    all-to-all, also one that sends or gets no row. With two chunks of tokens, one travels while the
    experts work on the other.
    """
    token_chunks, weight_chunks, choices = (each.chunk(chunks) for each in (x, weights, chosen))
    active = chosen.size(1)

    # The ranks first tell each other how many rows they have for each expert.
    sortings = [sorted_by_expert(each, moe.n_experts) for each in choices]
    counts = torch.stack([counts for _, _, counts in sortings])
    arriving, split_sizes, totals = _swap_counts(counts, group)
    token_routes, weight_routes = [], []
    for number, (order, inverse, _) in enumerate(sortings):
        assume_not_negative(rows := totals[number].item())
        sizes, by_expert = split_sizes[number], _by_expert(arriving[number], rows)
        token_routes.append(Route(sizes, order // active, inverse.view(-1, active), by_expert))
        weight_routes.append(Route(sizes, order, inverse[:, None], by_expert))

    exchange = TokenExchange(x, group)
    sent_weights = [
        exchange.dispatch(each.reshape(-1, 1), route)
        for each, route in zip(weight_chunks, weight_routes, strict=True)
    ]
    sent_tokens = [
        exchange.dispatch(each, route)
        for each, route in zip(token_chunks, token_routes, strict=True)
    ]
    combined = []
    for number, route in enumerate(token_routes):
        own_rows, own_weights = (
            exchange.wait(sent_tokens[number]),
            exchange.wait(sent_weights[number]),
        )
        results = moe.experts.compute(own_rows, own_weights, arriving[number].sum(0))
        combined.append(exchange.combine(results, route))
    return torch.cat([exchange.wait(each) for each in combined])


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
