"""All-to-alls that run beside compute, in an order that the compiler cannot change.

One operator starts an exchange and then finishes the one before it. What is computed between two
calls so overlaps an exchange. The operator is its own backward, so backward overlaps alike.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maester.distributed.activity import waiting
from maester.kernels.rows import copy_to_rows, sum_of_rows
from maester.torch_compat import group_named


class Route(NamedTuple):
    """Says how tokens are dispatched to other ranks' experts, and how the results are combined.

    A token is copied twice: to a slot for each rank that it goes to, and there to a row for each
    of its experts. `kernels/rows.py` describes the form of `slots` and `rows`.
    """

    split_sizes: Tensor
    """Counts the tokens that leave for each rank and arrive from each: (2, ranks), on the host."""
    slots: Tensor
    """Gives each token's places among those that leave: (tokens, ranks)."""
    rows: Tensor
    """Gives the rows of each token that arrives: (arriving tokens, active experts)."""
    choices: Tensor
    """Gives each row's place in the flattened `rows`: (rows,)."""


class TokenExchange:
    """Runs a layer's all-to-alls one after the other. Starting one finishes the one before it."""

    def __init__(self, like: Tensor, group: str, plain: bool):
        self._group = group
        self._is_plain = plain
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
        new_route = list(route or ())
        self._dependency, *finished = _start_and_finish(
            inputs,
            new_route,
            self._route,
            is_dispatch,
            self._is_dispatch,
            *self._width_and_dtype,
            self._group,
            self._is_plain,
        )
        self._results += finished
        self._route = new_route
        self._is_dispatch = is_dispatch
        if x is not None:
            self._width_and_dtype = x.size(1), x.dtype


class _Transfer(NamedTuple):
    """Keeps an all-to-all's buffers alive. The compiler never sees them, and cannot reuse them."""

    work: Any
    sent: Tensor
    received: Tensor


_under_way: dict[str, _Transfer] = {}
"""This holds the one unfinished all-to-all of each process group."""


@torch.library.custom_op("maester::all_to_all_rows", mutates_args=())
def _start_and_finish(
    inputs: list[Tensor],
    route: list[Tensor],
    earlier_route: list[Tensor],
    is_dispatch: bool,
    was_dispatch: bool,
    width: int,
    dtype: torch.dtype,
    group: str,
    plain: bool,
) -> list[Tensor]:
    """Starts an all-to-all along `route`, and then finishes the one along `earlier_route`.

    Each route is a `Route` as a list, or is empty if there is nothing to start or to finish.
    `inputs` are a dependency, which only orders the calls, and the tensor to send, if any. Returns
    a new dependency and the finished result, if any, which has that `width` and `dtype`.
    """
    earlier = _under_way.pop(group, None)
    results = [torch.empty_like(inputs[0])]
    if route:
        _under_way[group] = _start(inputs[1], Route(*route), is_dispatch, group, plain)
    if earlier:  # Without an `earlier_route`, it is left from a pass that was cut short.
        with waiting():
            earlier.work.wait()
    if earlier_route:
        assert earlier
        finished = Route(*earlier_route)
        if was_dispatch:
            count = len(finished.choices)
            results.append(copy_to_rows(earlier.received, finished.rows, count, plain))
        else:
            results.append(sum_of_rows(earlier.received, finished.slots, plain))
    return results


def _start(x: Tensor, route: Route, is_dispatch: bool, group: str, plain: bool) -> _Transfer:
    if is_dispatch:
        leaving, arriving = route.split_sizes.tolist()
        sent = copy_to_rows(x, route.slots, sum(leaving), plain)
    else:
        arriving, leaving = route.split_sizes.tolist()
        sent = sum_of_rows(x, route.rows, plain)
    received = x.new_empty(sum(arriving), x.size(1))
    work = dist.all_to_all_single(
        received, sent, arriving, leaving, group=group_named(group), async_op=True
    )
    return _Transfer(work, sent, received)


@_start_and_finish.register_fake
def _(
    inputs: list[Tensor], route: list[Tensor], earlier_route: list[Tensor], *rest: Any
) -> list[Tensor]:
    _, was_dispatch, width, dtype, *_ = rest
    results = [torch.empty_like(inputs[0])]
    if earlier_route:
        finished = Route(*earlier_route)
        count = (finished.choices if was_dispatch else finished.slots).size(0)
        results.append(inputs[0].new_empty(count, width, dtype=dtype))
    return results


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    sent, route, earlier_route, ctx.is_dispatch, ctx.was_dispatch, *_, ctx.group, ctx.plain = inputs
    ctx.width, ctx.dtype = sent[-1].size(-1), sent[-1].dtype
    ctx.route_length = len(route)
    ctx.save_for_backward(*route, *earlier_route)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """Starts sending back the gradient of what arrived, and receives that of what was sent.

    The gradient of a dispatch is a combine, and that of a combine is a dispatch.
    """
    saved = list(ctx.saved_tensors)
    route, earlier_route = saved[: ctx.route_length], saved[ctx.route_length :]
    results = _start_and_finish(
        grads,
        route=earlier_route,
        earlier_route=route,
        is_dispatch=not ctx.was_dispatch,
        was_dispatch=not ctx.is_dispatch,
        width=ctx.width,
        dtype=ctx.dtype,
        group=ctx.group,
        plain=ctx.plain,
    )
    return results, [None] * len(route), [None] * len(earlier_route), *[None] * 6


_start_and_finish.register_autograd(_backward, setup_context=_setup_context)
