"""Attention by its definition, in float32: what the fast kernels are held to, and replaced by.

It takes a tile of queries at a time and repeats that in backward, so its memory does not grow with
the square of the length. Its shapes are static and it writes into no view, so it runs anywhere.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.kernels.sinks import softmax_with_sinks

TILE_SCORES = 2**25


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    last: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Query i sees keys `first[:, i]` to `last[:, i]`. The shapes are those of `attention`.

    As a custom operator it stays clear of Inductor. But on XLA such operators give wrong results.
    """
    function = _operator if abilities_of(q.device).tuned_kernels else _Traced.apply
    return function(q, k, v, first, last, scale, sinks)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    values = v.float()
    results = [
        torch.einsum("bhgqk,bkhd->bqhgd", weights, values).to(q.dtype)
        for _, _, weights, _ in _tiles(q, k.float(), first, last, scale, sinks)
    ]
    return torch.cat(results, 1).flatten(2, 3).contiguous()


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    last: Tensor,
    sinks: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, and in float32 that of any sinks."""
    k, v = k.float(), v.float()
    grad = grad.unflatten(2, (k.size(2), -1))
    grad_q = []
    grad_k, grad_v, grad_sinks = k.new_zeros(k.shape), v.new_zeros(v.shape), k.new_zeros(q.size(2))
    for tile, queries, weights, of_sinks in _tiles(q, k, first, last, scale, sinks):
        grad_tile = grad[:, tile].float()
        grad_weights = torch.einsum("bqhgd,bkhd->bhgqk", grad_tile, v)
        mean = (weights * grad_weights).sum(-1, keepdim=True)
        grad_scores = weights * (grad_weights - mean)
        grad_q.append((torch.einsum("bhgqk,bkhd->bqhgd", grad_scores, k) * scale).to(q.dtype))
        grad_k += torch.einsum("bhgqk,bqhgd->bkhd", grad_scores, queries)
        grad_v += torch.einsum("bhgqk,bqhgd->bkhd", weights, grad_tile)
        if of_sinks is not None:
            grad_sinks -= (of_sinks * mean).sum((0, 3, 4)).flatten()
    all_q = torch.cat(grad_q, 1).flatten(2, 3).contiguous()
    return all_q, grad_k.to(q.dtype), grad_v.to(q.dtype), grad_sinks


def _tiles(
    q: Tensor, k: Tensor, first: Tensor, last: Tensor, scale: float, sinks: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """Yields each tile's slice of the queries, its scaled queries, and its attention weights.

    The keys' weights are (batch, kv_heads, group, tile, keys), and those of any sinks follow.
    """
    batch, length, heads, _ = q.shape
    keys = torch.arange(k.size(1), device=k.device)
    size = max(1, TILE_SCORES // (batch * heads * len(keys)))
    by_head = None if sinks is None else sinks.view(k.size(2), -1, 1, 1)
    for start in range(0, length, size):
        tile = slice(start, start + size)
        is_masked = (keys < first[:, tile, None]) | (keys > last[:, tile, None])
        queries = q[:, tile].float().unflatten(2, (k.size(2), -1)) * scale
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, k)
        scores = scores.masked_fill(is_masked[:, None, None], -math.inf)
        yield tile, queries, *softmax_with_sinks(scores, by_head)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, sinks = inputs
    ctx.save_for_backward(*tensors, sinks)


def _differentiate(backward: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *_, sinks = saved = ctx.saved_tensors
    *of_qkv, of_sinks = backward(grad, *saved, ctx.scale)
    return *of_qkv, None, None, None, None if sinks is None else of_sinks.to(sinks.dtype)


class _Traced(torch.autograd.Function):
    """Computes the same as the custom operator, for devices on which those go wrong."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(_backward, ctx, grad)


def register_attention(forward: Any, backward: Any) -> None:
    """Registers one custom operator as the backward pass of another.

    They take the arguments of `_forward` and `_backward`.
    """

    def fake_gradients(_: Tensor, q: Tensor, k: Tensor, v: Tensor, *__: Any) -> tuple[Tensor, ...]:
        of_sinks = q.new_empty(q.size(2), dtype=torch.float32)
        return *(x.new_empty(x.shape) for x in (q, k, v)), of_sinks

    forward.register_fake(lambda q, *_: q.new_empty(q.shape))
    backward.register_fake(fake_gradients)
    forward.register_autograd(partial(_differentiate, backward), setup_context=_save)


_operator = torch.library.custom_op("maester::plain_attention", _forward, mutates_args=())
register_attention(
    _operator,
    torch.library.custom_op("maester::plain_attention_backward", _backward, mutates_args=()),
)
