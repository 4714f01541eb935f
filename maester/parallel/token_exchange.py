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
    """Says how tokens are dispatched as rows to other ranks, and how the results are combined."""

    split_sizes: Tensor
    """On the host, (2, ranks): how many rows leave for each rank, and arrive from each."""
    tokens: Tensor
    """The token of each row that leaves."""
    rows: Tensor
    """(tokens, rows of each): the reverse."""
    order: Tensor
    """Sorts the rows that arrive into their groups."""


class TokenExchange:
    """Runs a layer's all-to-alls one after the other. Starting one finishes the one before it."""

    def __init__(self, like: Tensor, group: str):
        self._group = group
        self._dependency = like.new_empty(1)
        """Each call takes the last one's, which keeps the compiler from reordering them."""
        self._route: list[Tensor] = []
        self._is_dispatch = False
        self._width_and_dtype = (0, like.dtype)
        self._results: list[Tensor] = []

    def dispatch(self, tokens: Tensor, route: Route) -> int:
        """Starts sending (tokens, features) to their experts' ranks, and returns a handle."""
        self._advance(tokens, route, is_dispatch=True)
        return len(self._results)

    def combine(self, rows: Tensor, route: Route) -> int:
        """Starts sending the experts' (rows, features) back, to be summed for each token."""
        self._advance(rows, route, is_dispatch=False)
        return len(self._results)

    def wait(self, handle: int) -> Tensor:
        """Returns the result of that exchange. Dispatched rows are sorted by their experts."""
        if handle == len(self._results):
            self._advance(None, None, is_dispatch=False)
        return self._results[handle]

    def _advance(self, x: Tensor | None, route: Route | None, is_dispatch: bool) -> None:
        inputs = [self._dependency] if x is None else [self._dependency, x]
        now = list(route or ())
        self._dependency, *finished = _swap(
            inputs,
            now,
            self._route,
            is_dispatch,
            self._is_dispatch,
            *self._width_and_dtype,
            self._group,
        )
        self._results += finished
        self._route, self._is_dispatch = now, is_dispatch
        if x is not None:
            self._width_and_dtype = x.size(1), x.dtype


_under_way: dict[str, tuple[Any, Tensor, Tensor]] = {}
"""A group's work and its two buffers. The compiler never sees those, and so cannot reuse them."""


@torch.library.custom_op("maester::all_to_all_rows", mutates_args=())
def _swap(
    inputs: list[Tensor],
    route: list[Tensor],
    earlier: list[Tensor],
    is_dispatch: bool,
    was_dispatch: bool,
    width: int,
    dtype: torch.dtype,
    group: str,
) -> list[Tensor]:
    """`inputs` are a dependency, which only orders the calls, and what is to go by `route`, if any.
    Returns a new one, and what went by the `earlier` route, with that `width` and `dtype`."""
    last, results = _under_way.pop(group, None), [torch.empty_like(inputs[0])]
    if route:
        _under_way[group] = _start(inputs[1], Route(*route), is_dispatch, group)
    if last:  # Without an `earlier` route, it is left from a pass that was cut short.
        last[0].wait()
    if earlier:
        assert last
        way, rows = Route(*earlier), last[2]
        if was_dispatch:
            results.append(rows.index_select(0, way.order))
        else:
            results.append(F.embedding_bag(way.rows, rows, mode="sum"))
    return results


def _start(x: Tensor, route: Route, is_dispatch: bool, group: str) -> tuple[Any, Tensor, Tensor]:
    leaving, arriving = route.split_sizes.tolist()[:: 1 if is_dispatch else -1]
    if is_dispatch:
        sent = x.index_select(0, route.tokens)
    else:
        sent = x.new_empty(x.shape).index_copy_(0, route.order, x)
    received, ranks = x.new_empty(sum(arriving), x.size(1)), group_named(group)
    work = dist.all_to_all_single(received, sent, arriving, leaving, group=ranks, async_op=True)
    return work, sent, received


@_swap.register_fake
def _(inputs: list[Tensor], route: list[Tensor], earlier: list[Tensor], *rest: Any) -> list[Tensor]:
    _, was_dispatch, width, dtype, _ = rest
    results = [torch.empty_like(inputs[0])]
    if earlier:
        count = (Route(*earlier).order if was_dispatch else Route(*earlier).rows).size(0)
        results.append(inputs[0].new_empty(count, width, dtype=dtype))
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    sent, route, earlier, ctx.is_dispatch, ctx.was_dispatch, _, _, ctx.group = inputs
    ctx.like, ctx.count = (sent[-1].size(-1), sent[-1].dtype), len(route)
    ctx.save_for_backward(*route, *earlier)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """The gradient of what arrived goes back, and that of what was sent arrives."""
    saved = list(ctx.saved_tensors)
    route, earlier = saved[: ctx.count], saved[ctx.count :]
    back = not ctx.was_dispatch, not ctx.is_dispatch
    results = _swap(grads, earlier, route, *back, *ctx.like, ctx.group)
    return results, [None] * len(route), [None] * len(earlier), *[None] * 5


_swap.register_autograd(_differentiate, setup_context=_save)
