"""Attention for CPUs: a tile of queries at a time, against only the keys that the tile can see.

FlexAttention has no CPU backward, and SDPA visits every key under a mask. These are custom
operators so that the compiler takes them whole, loops and data-dependent bounds included.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from maester.kernels.plain_attention import register_attention
from maester.kernels.sinks import softmax_with_sinks
from maester.torch_compat import softmax_backward

_TILE = 128
_GROUP_SCORES = 2**19


@torch.library.custom_op("maester::tiled_attention", mutates_args=())
def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    last: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Query i sees keys `first[:, i]` to `last[:, i]`. The shapes are those of `attention`."""
    result = q.new_empty(q.shape)
    for rows in _row_groups(q, k, first):
        keys, values = _by_head(k[rows]), _by_head(v[rows])
        tiles = _tiles(q[rows], keys, first, last, rows.start, scale, sinks)
        for tile, seen, _, weights, _ in tiles:
            _unfold_heads(weights @ values[:, seen], result[rows, tile])
    return result


@torch.library.custom_op("maester::tiled_attention_backward", mutates_args=())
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
    """Recomputes each tile's weights, so that forward need keep none."""
    grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    grad_sinks = q.new_zeros(q.size(2), dtype=torch.float32)
    for rows in _row_groups(q, k, first):
        keys, values = _by_head(k[rows]), _by_head(v[rows])
        sum_k, sum_v = torch.zeros(2, *keys.shape, dtype=torch.float32, device=k.device)
        tiles = _tiles(q[rows], keys, first, last, rows.start, scale, sinks)
        for tile, seen, queries, weights, of_sinks in tiles:
            grad_tile = _fold_heads(grad[rows, tile], keys.size(0))
            sum_v[:, seen].add_(weights.mT @ grad_tile)
            grad_weights = grad_tile @ values[:, seen].mT
            grad_scores = softmax_backward(grad_weights, weights)
            if of_sinks is not None:
                terms = of_sinks * (weights * grad_weights).sum(-1, True, dtype=torch.float32)
                by_head = terms.view(len(q[rows]), k.size(2), -1, q.size(2) // k.size(2))
                grad_sinks -= by_head.sum((0, 2)).flatten()
            _unfold_heads(_scaled_matmul(grad_scores, keys[:, seen], scale), grad_q[rows, tile])
            sum_k[:, seen].add_(_scaled_matmul(grad_scores.mT, queries, scale))
        _unfold_heads(sum_k, grad_k[rows])
        _unfold_heads(sum_v, grad_v[rows])
    return grad_q, grad_k, grad_v, grad_sinks


def _row_groups(q: Tensor, k: Tensor, first: Tensor) -> Iterator[slice]:
    """Yields the sequences to take at once: several if they are short and have the same mask."""
    scores = q.size(2) * min(_TILE, q.size(1)) * k.size(1)
    size = max(1, _GROUP_SCORES // scores) if first.size(0) == 1 else 1
    return (slice(start, start + size) for start in range(0, q.size(0), size))


def _by_head(x: Tensor) -> Tensor:
    """Turns (rows, keys, kv_heads, dim) into (rows * kv_heads, keys, dim)."""
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _tiles(
    q: Tensor,
    keys: Tensor,
    first: Tensor,
    last: Tensor,
    row: int,
    scale: float,
    sinks: Tensor | None,
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor | None]]:
    """Yields each tile's slice, the keys that it sees, its queries, and its attention weights.

    q is (rows, queries, heads, dim), and all its rows have the mask of that `row`. `keys` are
    (rows * kv_heads, keys, dim). The weights are (rows * kv_heads, tile * group, seen keys), and
    those of any sinks follow.
    """
    first, last = first[row % first.size(0), :, None], last[row % last.size(0), :, None]
    for start in range(0, q.size(1), _TILE):
        tile = slice(start, start + _TILE)
        low, all_from = map(int, first[tile].aminmax())
        all_until, high = map(int, last[tile].aminmax())
        queries = _fold_heads(q[:, tile], keys.size(0))
        scores = _scaled_matmul(queries, keys[:, low : high + 1].mT, scale)
        by_query = scores.view(keys.size(0), len(first[tile]), -1, scores.size(-1))
        # All of the tile sees the keys in the middle; only the two edges need a mask.
        for begin, end in ((low, all_from), (all_until + 1, high + 1)):
            if begin < end:
                edge = torch.arange(begin, end, device=q.device)
                is_masked = (edge < first[tile]) | (edge > last[tile])
                bias = torch.where(is_masked, -torch.inf, 0).to(q.dtype)
                by_query[..., begin - low : end - low].add_(bias[:, None])
        own_sinks = None
        if sinks is not None:
            own_sinks = _fold_heads(sinks.expand(q[:, tile].shape[:3])[..., None], keys.size(0))
        yield tile, slice(low, high + 1), queries, *softmax_with_sinks(scores, own_sinks)


def _scaled_matmul(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(*a.shape[:2], b.size(2)).baddbmm_(a, b, beta=0, alpha=scale)


def _fold_heads(x: Tensor, matmuls: int) -> Tensor:
    """Turns (rows, tile, heads, dim) into (rows * kv_heads, tile * group, dim).

    That gives one of the `matmuls` to each key head of each row.
    """
    by_head = x.unflatten(2, (matmuls // x.size(0), -1)).transpose(1, 2)
    return by_head.reshape(matmuls, -1, x.size(-1)).contiguous()


def _unfold_heads(x: Tensor, out: Tensor) -> None:
    """Undoes `_fold_heads`, and writes the result into `out`."""
    by_head = out.unflatten(2, (x.size(0) // out.size(0), -1)).transpose(1, 2)
    by_head.copy_(x.view(by_head.shape))


register_attention(tiled_attention, _backward)
