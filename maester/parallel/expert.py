"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them.

Of E experts, expert rank r holds E / ep consecutive ones, starting at r * E / ep. A token takes
this way through an MoE layer, whose steps 2 to 6 are `_dispatch_over_ranks`:

1. On the token's own rank, the router (`models/layers/moe.py`) chooses its experts and their
   routing weights. The token gets one slot for each rank that holds any of those experts.
2. In a small all-to-all the ranks tell each other how many tokens and choices will arrive. The host
   waits for those counts, as it needs them as sizes.
3. Another small all-to-all sends each token's choices and routing weights. The receiver makes a row
   for each choice of one of its own experts, and sorts the rows by expert.
4. Dispatch: an all-to-all sends each token once to each of those ranks, which copy it to its rows.
5. The experts run as grouped matmuls, and scale each row by its routing weight.
6. Combine: each rank sums its rows of a token, an all-to-all returns those sums to the token's own
   rank, and that adds them up.

No token is dropped or padded. The backward pass takes the same way in reverse, so an expert's
gradient has the tokens of all expert ranks without any further sum over those. This file works out
the places and sizes as a `Route`. `token_exchange.py` follows that: it copies and sums the tokens,
and runs the all-to-alls beside compute. Without expert parallelism the layer sorts its rows and
runs all experts itself.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester.distributed.activity import count_expert_rows, waiting
from maester.distributed.mesh import Mesh
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, modules_of
from maester.models.layers.moe import Experts, MoE
from maester.parallel.fsdp import InnerUnit
from maester.parallel.tensor import distribute
from maester.parallel.token_exchange import Route, TokenExchange
from maester.torch_compat import assume_not_negative, group_named


def apply_expert_parallel(model: Decoder, mesh: Mesh, chunks: int, plain: bool) -> None:
    """Splits the experts' stacked weights, and makes each MoE layer send its tokens to them.

    The expert ranks split a stack between its experts, and the tensor ranks split each expert's
    matrix as its layer declares. A microbatch's tokens travel in that many `chunks`. If `plain`,
    they are copied and summed by torch's own kernels.
    """
    has_ep, has_tp = mesh.dims.ep > 1, mesh.dims.tp > 1
    expert_layers = {layer for experts in modules_of(model, Experts) for layer in experts.modules()}
    for stack in declared(model).values():
        if stack.spec.role != "stack":
            continue
        if has_ep and stack.layer in expert_layers:
            dims = (0, stack.spec.split_dim) if has_tp else (0,)
            distribute(stack, mesh.experts, *dims)
        elif has_tp:
            distribute(stack, mesh.tensor, stack.spec.split_dim)
    if has_ep:
        group = mesh.experts.get_group("expert").group_name
        dispatcher = partial(
            _dispatch_over_ranks, group=group, ranks=mesh.dims.ep, chunks=chunks, plain=plain
        )
        for moe in modules_of(model, MoE):
            moe.use_dispatcher(dispatcher)


def expert_units(model: Decoder, mesh: Mesh) -> list[InnerUnit]:
    """Lists the experts as FSDP2 units of their own, if there is expert parallelism.

    They are then sharded over fewer ranks than the rest of their block.
    """
    if mesh.dims.ep == 1:
        return []
    return [
        InnerUnit(block, experts, mesh.expert_weights)
        for block in model.blocks
        for experts in modules_of(block, Experts)
    ]


def _dispatch_over_ranks(
    moe: MoE,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    group: str,
    ranks: int,
    chunks: int,
    plain: bool,
) -> Tensor:
    """Sends each token to the ranks of its experts, runs those, and sums what comes back.

    `x` and the result are (tokens, dim), and `weights` and `chosen` are (tokens, active experts).
    Every rank takes part in each all-to-all, also one that sends or gets no token. With two chunks
    of tokens, one travels while the experts work on the other.
    """
    experts_of_a_rank, active = moe.n_experts // ranks, chosen.size(1)
    slots, counts = zip(
        *(_slots(each // experts_of_a_rank, ranks) for each in chosen.chunk(chunks)), strict=True
    )
    split_sizes, totals = _exchange_counts(torch.stack(counts), group)

    # The choices travel as floating-point numbers beside their weights, which holds them exactly.
    exchange = TokenExchange(x, group, plain)
    sent_routings = []
    for number, routing in enumerate(torch.cat([weights, chosen.float()], 1).chunk(chunks)):
        arriving = torch.arange(_size(totals[number, 0]), device=x.device)
        as_they_arrive = Route(split_sizes[number], slots[number], arriving[:, None], arriving)
        sent_routings.append(exchange.dispatch(routing, as_they_arrive))

    routes, row_weights, row_counts = [], [], []
    for number, handle in enumerate(sent_routings):
        routing = exchange.wait(handle)
        rows, choices, rows_of_experts = _rows_by_expert(
            routing.detach()[:, active:], _size(totals[number, 1]), experts_of_a_rank, group
        )
        routes.append(Route(split_sizes[number], slots[number], rows, choices))
        row_weights.append(routing[choices // active, choices % active][:, None])
        row_counts.append(rows_of_experts)

    sent = [exchange.dispatch(*each) for each in zip(x.chunk(chunks), routes, strict=True)]
    combined = []
    for number, route in enumerate(routes):
        own_rows = exchange.wait(sent[number])
        results = moe.experts.compute(own_rows, row_weights[number], row_counts[number])
        combined.append(exchange.combine(results, route))
    return torch.cat([exchange.wait(each) for each in combined])


def _slots(chosen_ranks: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Takes the rank of each token's choices, (tokens, active experts), and returns `Route.slots`.

    The second result counts the tokens and the choices that go to each rank, (ranks, 2).
    """
    all_ranks = torch.arange(ranks, device=chosen_ranks.device)
    choices = (chosen_ranks == all_ranks[:, None, None]).sum(2)
    goes = choices > 0
    slots = torch.where(goes, goes.flatten().cumsum(0).view(goes.shape) - 1, -1)
    return slots.T.contiguous(), torch.stack([goes.sum(1), choices.sum(1)], 1)


def _size(on_host: Tensor) -> Any:
    size = on_host.item()
    assume_not_negative(size)
    return size


@torch.library.custom_op("maester::all_to_all_counts", mutates_args=())
def _exchange_counts(counts: Tensor, group: str) -> tuple[Tensor, Tensor]:
    """Tells each rank how many tokens and choices this one has for it, (chunks, ranks, 2).

    The results are on the host, which waits for them: each chunk's `Route.split_sizes`, and its
    totals of arriving tokens and choices, (chunks, 2).
    """
    both = counts.transpose(0, 1).repeat(2, 1, 1, 1)
    with waiting():
        dist.all_to_all_single(both[1], both[0], group=group_named(group))
    # This is (chunks, leaving or arriving, ranks, tokens or choices).
    on_host = both.cpu().movedim(2, 0)
    return on_host[..., 0].contiguous(), on_host[:, 1].sum(1)


@torch.library.custom_op("maester::sort_by_expert", mutates_args=())
def _rows_by_expert(
    chosen: Tensor, count: int, experts: int, group: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives a row to each of the `count` choices of this rank's `experts`, in their order.

    `chosen` has all choices of the tokens that have arrived, (tokens, active experts). Returns
    `Route.rows`, `Route.choices`, and each expert's number of rows.
    """
    count_expert_rows(count)
    first = group_named(group).rank() * experts
    # The keys are made short, as a GPU's radix sort launches a kernel for each of their bytes.
    keys = chosen.short().flatten()
    # Other ranks' experts go last.
    keys, order = keys.masked_fill_(keys < first, first + experts).sort(stable=True)
    choices = order[:count]
    rows = torch.full_like(order, -1).scatter_(0, choices, torch.arange(count, device=order.device))
    firsts = torch.arange(first, first + experts + 1, dtype=keys.dtype, device=keys.device)
    return rows.view(chosen.shape), choices.clone(), torch.searchsorted(keys, firsts).diff()


@_exchange_counts.register_fake
def _(counts: Tensor, group: str) -> tuple[Tensor, Tensor]:
    chunks, ranks, _ = counts.shape
    return counts.new_empty(chunks, 2, ranks, device="cpu"), counts.new_empty(
        chunks, 2, device="cpu"
    )


@_rows_by_expert.register_fake
def _(chosen: Tensor, count: int, experts: int, group: str) -> tuple[Tensor, Tensor, Tensor]:
    empty = partial(chosen.new_empty, dtype=torch.int64)
    return empty(chosen.shape), empty(count), empty(experts)
