"""Expert parallelism: a rank has some of each layer's experts, and tokens travel to them.

Of E experts, expert rank r holds E / ep consecutive ones, starting at r * E / ep. A token takes
this way through an MoE layer, whose steps 2 to 6 are `_dispatch_over_ranks`:

1. On the token's own rank, the router (`models/layers/moe.py`) chooses its experts and their
   routing weights. The token becomes one row for each choice.
2. The rank sorts its rows by expert, and so by the rank that they go to. In a small all-to-all the
   ranks exchange their counts of rows. The host waits for those, as it needs them as sizes.
3. Dispatch: one all-to-all sends the rows' routing weights, and another the rows.
4. The rows arrive ordered by sender, and are sorted by the receiver's experts.
5. The experts run as grouped matmuls, and scale each row by its routing weight.
6. Combine: that sorting is undone, an all-to-all returns the rows to the ranks that they came from,
   and each token's rows are summed.

No token is dropped or padded. The backward pass takes the same way in reverse, so an expert's
gradient has the tokens of all expert ranks without any further sum over those. This file works out
the orders and sizes as a `Route`. `token_exchange.py` follows that: it copies, reorders and sums
the rows, and runs the all-to-alls beside compute. Without expert parallelism the layer sorts its
rows and runs all experts itself.
"""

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
    """Splits the experts' stacked weights, and makes each MoE layer send its tokens to them.

    The expert ranks split a stack between its experts, and the tensor ranks split each expert's
    matrix as its layer declares. A microbatch's tokens travel in that many `chunks`.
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
        for moe in modules_of(model, MoE):
            moe.use_dispatcher(partial(_dispatch_over_ranks, group=group, chunks=chunks))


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
    moe: MoE, x: Tensor, weights: Tensor, chosen: Tensor, group: str, chunks: int
) -> Tensor:
    """Sends each token to the ranks of its experts, runs those, and sums what comes back.

    `x` and the result are (tokens, dim), and `weights` and `chosen` are (tokens, active experts).
    Every rank takes part in each all-to-all, also one that sends or gets no row. With two chunks of
    tokens, one travels while the experts work on the other.
    """
    token_chunks, weight_chunks, choices = (each.chunk(chunks) for each in (x, weights, chosen))
    active = chosen.size(1)

    # The ranks first tell each other how many rows they have for each expert.
    sortings = [sorted_by_expert(each, moe.n_experts) for each in choices]
    counts = torch.stack([counts for _, _, counts in sortings])
    arriving, split_sizes, totals = _exchange_counts(counts, group)
    token_routes, weight_routes = [], []
    for number, (order, inverse, _) in enumerate(sortings):
        rows = totals[number].item()
        assume_not_negative(rows)
        sizes = split_sizes[number]
        by_expert = _order_by_expert(arriving[number], rows)
        token_routes.append(
            Route(sizes, tokens=order // active, rows=inverse.view(-1, active), order=by_expert)
        )
        # A routing weight belongs to one row, and so travels like a token with one choice.
        weight_routes.append(Route(sizes, tokens=order, rows=inverse[:, None], order=by_expert))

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
        own_rows = exchange.wait(sent_tokens[number])
        own_weights = exchange.wait(sent_weights[number])
        results = moe.experts.compute(own_rows, own_weights, arriving[number].sum(0))
        combined.append(exchange.combine(results, route))
    return torch.cat([exchange.wait(each) for each in combined])


@torch.library.custom_op("maester::all_to_all_counts", mutates_args=())
def _exchange_counts(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """Tells each rank how many rows this one has for its experts. `counts` is (chunks, experts).

    Returns the counts that arrive, (chunks, ranks, own experts). The other two results are on the
    host, which waits for them: each chunk's `Route.split_sizes`, and its total of arriving rows.
    """
    ranks = group_named(group)
    leaving = counts.view(len(counts), ranks.size(), -1).transpose(0, 1).contiguous()
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=ranks)
    # This is (chunks, leaving or arriving, ranks).
    split_sizes = torch.stack([leaving, arriving]).sum(3).cpu().movedim(2, 0).contiguous()
    return arriving.transpose(0, 1).contiguous(), split_sizes, split_sizes[:, 1].sum(1)


def _order_by_expert(arriving: Tensor, rows: int) -> Tensor:
    """Returns the order that sorts by expert the rows that have arrived sorted by sender.

    `arriving` counts them, (ranks, own experts). One sender's rows for one expert stay together as
    a run, so no sort is needed: each row moves by as much as the end of its run does.
    """
    unsorted_ends = arriving.flatten().cumsum(0).view(arriving.shape).T.flatten()
    sorted_ends = arriving.T.flatten().cumsum(0)
    return _shifted_runs(sorted_ends, unsorted_ends - sorted_ends, rows)


@torch.library.custom_op("maester::sorting_order", mutates_args=())
def _shifted_runs(ends: Tensor, shifts: Tensor, rows: int) -> Tensor:
    """Returns the numbers up to `rows`, each plus the shift of the run that it lies in."""
    places = torch.arange(rows, device=ends.device)
    return places.add_(shifts.take(torch.searchsorted(ends, places, right=True)))


@_exchange_counts.register_fake
def _(counts: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    on_host = partial(counts.new_empty, device="cpu")
    chunks = len(counts)
    ranks = group_named(group).size()
    return (
        torch.empty_like(counts).view(chunks, ranks, -1),
        on_host(chunks, 2, ranks),
        on_host(chunks),
    )


_shifted_runs.register_fake(lambda ends, shifts, rows: ends.new_empty(rows))
