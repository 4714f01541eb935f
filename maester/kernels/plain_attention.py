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
    tiles = _tiles(q, k.float(), first, last, scale)
    values = v.float()
    results = [
        torch.einsum("bhgqk,bkhd->bqhgd", weights, values).to(q.dtype) for _, _, weights in tiles
    ]
    return torch.cat(results, 1).flatten(2, 3).contiguous()


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    k, v = k.float(), v.float()
    grad = grad.unflatten(2, (k.size(2), -1))
    grad_q = []
    grad_k, grad_v = k.new_zeros(k.shape), v.new_zeros(v.shape)
    for tile, queries, weights in _tiles(q, k, first, last, scale):
        grad_tile = grad[:, tile].float()
        grad_weights = torch.einsum("bqhgd,bkhd->bhgqk", grad_tile, v)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        grad_q.append((torch.einsum("bhgqk,bkhd->bqhgd", grad_scores, k) * scale).to(q.dtype))
        grad_k += torch.einsum("bhgqk,bqhgd->bkhd", grad_scores, queries)
        grad_v += torch.einsum("bhgqk,bqhgd->bkhd", weights, grad_tile)
    return torch.cat(grad_q, 1).flatten(2, 3).contiguous(), grad_k.to(q.dtype), grad_v.to(q.dtype)


def _tiles(
    q: Tensor, k: Tensor, first: Tensor, last: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each tile's slice of the queries, its scaled queries, and its attention weights.

    The weights are (batch, kv_heads, group, tile, keys).
    """
    batch, length, heads, _ = q.shape
    keys = torch.arange(k.size(1), device=k.device)
    size = max(1, TILE_SCORES // (batch * heads * len(keys)))
    for start in range(0, length, size):
        tile = slice(start, start + size)
        is_masked = (keys < first[:, tile, None]) | (keys > last[:, tile, None])
        queries = q[:, tile].float().unflatten(2, (k.size(2), -1)) * scale
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, k)
        yield tile, queries, scores.masked_fill(is_masked[:, None, None], -math.inf).softmax(-1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


class _Traced(torch.autograd.Function):
    """Computes the same as the custom operator, for devices on which those go wrong."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, last = ctx.saved_tensors
        return *_backward(grad, q, k, v, first, last, ctx.scale), None, None, None


def register_attention(forward: Any, backward: Any) -> None:
    """Registers one custom operator as the backward pass of another.

    They take the arguments of `_forward` and `_backward`.
    """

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
