"""Attention by its definition, in float32: what the fast kernels are held to, and replaced by.

It takes a tile of queries at a time and repeats that in backward, so its memory does not grow with
the square of the length. Its shapes are static and it writes into no view, so it runs anywhere.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from maester.hardware.abilities import abilities_of

TILE_SCORES = 2**25


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor, scale: float
) -> Tensor:
    """Query i sees keys `first[:, i]` to `last[:, i]`. The shapes are those of `attention`.

    As a custom operator it stays clear of Inductor. But on XLA such operators give wrong results.
    """
    function = _operator if abilities_of(q.device).tuned_kernels else _Traced.apply
    return function(q, k, v, first, last, scale)


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor, scale: float) -> Tensor:
    tiles, values = _tiles(q, k.float(), first, last, scale), v.float()
    results = [torch.einsum("bhgqk,bkhd->bqhgd", x, values).to(q.dtype) for *_, x in tiles]
    return torch.cat(results, 1).flatten(2, 3).contiguous()


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    k, v, grad = k.float(), v.float(), grad.unflatten(2, (k.size(2), -1))
    of_q, of_k, of_v = [], k.new_zeros(k.shape), v.new_zeros(v.shape)
    for tile, queries, weights in _tiles(q, k, first, last, scale):
        own = grad[:, tile].float()
        of_weights = torch.einsum("bqhgd,bkhd->bhgqk", own, v)
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_q.append((torch.einsum("bhgqk,bkhd->bqhgd", of_scores, k) * scale).to(q.dtype))
        of_k += torch.einsum("bhgqk,bqhgd->bkhd", of_scores, queries)
        of_v += torch.einsum("bhgqk,bqhgd->bkhd", weights, own)
    return torch.cat(of_q, 1).flatten(2, 3).contiguous(), of_k.to(q.dtype), of_v.to(q.dtype)


def _tiles(
    q: Tensor, k: Tensor, first: Tensor, last: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's place, scaled queries, and weights of (batch, kv_heads, group, tile, keys)."""
    (batch, length, heads, _), keys = q.shape, torch.arange(k.size(1), device=k.device)
    size = max(1, TILE_SCORES // (batch * heads * len(keys)))
    for tile in (slice(start, start + size) for start in range(0, length, size)):
        hidden = (keys < first[:, tile, None]) | (keys > last[:, tile, None])
        queries = q[:, tile].float().unflatten(2, (k.size(2), -1)) * scale
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, k)
        yield tile, queries, scores.masked_fill(hidden[:, None, None], -math.inf).softmax(-1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


class _Traced(torch.autograd.Function):
    forward, setup_context = staticmethod(_forward), staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, last = ctx.saved_tensors
        return *_backward(grad, q, k, v, first, last, ctx.scale), None, None, None


def register_attention(forward: Any, backward: Any) -> None:
    """Join two operators that have the arguments of `_forward` and `_backward`."""

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None

    forward.register_fake(lambda q, *_: q.new_empty(q.shape))
    backward.register_fake(lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)))
    forward.register_autograd(differentiate, setup_context=_save)


_operator = torch.library.custom_op("maester::plain_attention", _forward, mutates_args=())
register_attention(
    _operator,
    torch.library.custom_op("maester::plain_attention_backward", _backward, mutates_args=()),
)
