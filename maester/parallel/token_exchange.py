"""All-to-alls that run beside compute, in an order that the compiler cannot change.

One operator starts an exchange and then finishes the one before it. What is computed between two
calls so overlaps an exchange. The operator is its own backward, so backward overlaps alike.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maester.torch_compat import group_named


class Route(NamedTuple):
    """How tokens go outward as rows to other ranks, and how their sums come home."""

    plan: Tensor
    """On the host, (2, ranks): how many rows leave for each rank, and arrive from each."""
    tokens: Tensor
    """The token of each row that leaves."""
    rows: Tensor
    """(tokens, rows of each): the reverse."""
    order: Tensor
    """Sorts the rows that arrive into their groups."""


class Relay:
    def __init__(self, like: Tensor, group: str):
        self._group, self._ticket = group, like.new_empty(1)
        self._route: list[Tensor] = []
        self._is_outward, self._like = False, (0, like.dtype)
        self._arrived: list[Tensor] = []

    def send(self, x: Tensor | None, route: Route | None, outward: bool) -> None:
        """x: (tokens or rows, features). What was sent before it has arrived afterwards."""
        inputs, now = [self._ticket] if x is None else [self._ticket, x], list(route or ())
        self._ticket, *arrived = _swap(
            inputs, now, self._route, outward, self._is_outward, *self._like, self._group
        )
        self._arrived += arrived
        self._route, self._is_outward = now, outward
        self._like = self._like if x is None else (x.size(1), x.dtype)

    def arrival(self, number: int) -> Tensor:
        """What was sent with that number, from 0."""
        if number == len(self._arrived):
            self.send(None, None, False)
        return self._arrived[number]


_under_way: dict[str, tuple[Any, Tensor, Tensor]] = {}
"""A group's work and its two buffers. The compiler never sees those, and so cannot reuse them."""


@torch.library.custom_op("maester::all_to_all_rows", mutates_args=())
def _swap(
    inputs: list[Tensor],
    route: list[Tensor],
    earlier: list[Tensor],
    outward: bool,
    was_outward: bool,
    width: int,
    dtype: torch.dtype,
    group: str,
) -> list[Tensor]:
    """`inputs` are a ticket, which only orders the calls, and what is to go by `route`, if any.
    Returns a new ticket, and what went by the `earlier` route, with that `width` and `dtype`."""
    last, results = _under_way.pop(group, None), [torch.empty_like(inputs[0])]
    if route:
        _under_way[group] = _start(inputs[1], Route(*route), outward, group)
    if last:  # Without an `earlier` route, it is left from a pass that was cut short.
        last[0].wait()
    if earlier:
        assert last
        way, rows = Route(*earlier), last[2]
        if was_outward:
            results.append(rows.index_select(0, way.order))
        else:
            results.append(F.embedding_bag(way.rows, rows, mode="sum"))
    return results


def _start(x: Tensor, route: Route, outward: bool, group: str) -> tuple[Any, Tensor, Tensor]:
    leaving, arriving = route.plan.tolist()[:: 1 if outward else -1]
    if outward:
        sent = x.index_select(0, route.tokens)
    else:
        sent = x.new_empty(x.shape).index_copy_(0, route.order, x)
    received, ranks = x.new_empty(sum(arriving), x.size(1)), group_named(group)
    work = dist.all_to_all_single(received, sent, arriving, leaving, group=ranks, async_op=True)
    return work, sent, received


@_swap.register_fake
def _(inputs: list[Tensor], route: list[Tensor], earlier: list[Tensor], *rest: Any) -> list[Tensor]:
    _, was_outward, width, dtype, _ = rest
    results = [torch.empty_like(inputs[0])]
    if earlier:
        count = (Route(*earlier).order if was_outward else Route(*earlier).rows).size(0)
        results.append(inputs[0].new_empty(count, width, dtype=dtype))
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    sent, route, earlier, ctx.outward, ctx.was_outward, _, _, ctx.group = inputs
    ctx.like, ctx.count = (sent[-1].size(-1), sent[-1].dtype), len(route)
    ctx.save_for_backward(*route, *earlier)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """The gradient of what arrived goes back, and that of what was sent arrives."""
    saved = list(ctx.saved_tensors)
    route, earlier = saved[: ctx.count], saved[ctx.count :]
    back = not ctx.was_outward, not ctx.outward
    results = _swap(grads, earlier, route, *back, *ctx.like, ctx.group)
    return results, [None] * len(route), [None] * len(earlier), *[None] * 5


_swap.register_autograd(_differentiate, setup_context=_save)
