"""Attention without a backward pass: over a tree of prefixes, and over a key-value cache."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maester.hardware.device import has_host_memory_only, to_device
from maester.kernels.matmul import upcast
from maester.kernels.plain_attention import TILE_SCORES
from maester.torch_compat import select_rows

Numbers = NDArray[np.int64]

_MASK_ELEMENTS = 2**27
"""One call's mask has at most this many elements, as SDPA copies it in the queries' precision."""


class KeyValueCache:
    """Holds each layer's keys and values, as (sequences, kv_heads, length, dim)."""

    def __init__(self, sequences: int, length: int):
        self._sequences, self._length = sequences, length
        self._layers: dict[Hashable, list[Tensor]] = {}

    def write(self, layer: Hashable, rows: Tensor, places: Tensor, *new: Tensor) -> list[Tensor]:
        """Stores `new` keys and values, (tokens, kv_heads, dim), and returns all of the layer's.

        `rows` and `places` give each token's sequence and its position in that.
        """
        if layer not in self._layers:
            shapes = ((self._sequences, x.size(1), self._length, x.size(2)) for x in new)
            self._layers[layer] = [new[0].new_zeros(shape) for shape in shapes]
        for cached, each in zip(self._layers[layer], new, strict=True):
            cached[rows, :, places] = each
        return self._layers[layer]

    def keep(self, rows: list[int]) -> None:
        """Drops all sequences but these."""
        for layer, cached in self._layers.items():
            self._layers[layer] = [each[rows] for each in cached]


class Inference:
    """Takes the place of a pass's masks. The pass is one row of tokens, which may be padded."""

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        """Returns the attention's result in the shape of q, (tokens, heads, dim).

        k and v are (tokens, kv_heads, dim).
        """
        raise NotImplementedError


class PrefixTree(Inference):
    """Attends over prompts that share their beginnings, so that each prefix runs once.

    The tokens are the nodes of trees, in depth-first order. `ends` says where each node's subtree
    ends, and `depths` gives its position. A node sees itself and its ancestors, which are the nodes
    before it whose subtrees have not ended. With `plain`, attention takes its plain form.
    """

    def __init__(self, ends: Numbers, depths: Numbers, device: torch.device, plain: bool = False):
        size = 128 if has_host_memory_only(device) else 1024
        self._tiles = [slice(n, min(n + size, len(ends))) for n in range(0, len(ends), size)]
        seen = [np.flatnonzero(ends[: each.stop] > each.start) for each in self._tiles]
        self._device = device
        self._is_plain = plain
        self._seen = self._to_device(np.concatenate(seen)).split(list(map(len, seen)))
        self._ends, self._depths = self._to_device(ends), self._to_device(depths)
        self._places = torch.arange(len(ends), device=device)
        self._cache_writes: tuple[KeyValueCache, Tensor, Tensor] | None = None

    def fill(self, cache: KeyValueCache, rows: Numbers, nodes: Numbers) -> None:
        """Makes the pass store each of these nodes in its row of the cache."""
        self._cache_writes = cache, self._to_device(rows), self._to_device(nodes)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        if self._cache_writes:
            cache, rows, nodes = self._cache_writes
            cache.write(layer, rows, self._depths[nodes], k[nodes], v[nodes])
        heads, kv_heads = q.size(1), k.size(1)
        group = heads // kv_heads
        results = []
        most_pairs = TILE_SCORES // heads if self._is_plain else _MASK_ELEMENTS // group
        for tile, seen in zip(self._tiles, self._seen, strict=True):
            keys, values = (upcast(select_rows(x, seen)).transpose(0, 1)[None] for x in (k, v))
            size = max(1, most_pairs // len(seen))  # Only a long context splits the tile.
            for start in range(tile.start, tile.stop, size):
                tokens = slice(start, min(start + size, tile.stop))
                # Each token has a row for each query head of the group.
                queries = q[tokens].unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
                visible = self._visible(tokens, seen, window).repeat_interleave(group, dim=0)
                rows = _attend(
                    queries[None], keys, values, visible[None, None], scale, self._is_plain
                )
                results.append(rows[0].unflatten(1, (-1, group)).transpose(0, 1))
        return torch.cat(results).flatten(1, 2)

    def _visible(self, tokens: slice, seen: Tensor, window: int) -> Tensor:
        """Returns a mask of (tokens, seen) that says which of the `seen` nodes each token sees."""
        places = self._places[tokens, None]
        visible = (seen <= places) & (places < self._ends[seen])
        if window:
            visible &= self._depths[tokens, None] - self._depths[seen] < window
        return visible

    def _to_device(self, numbers: Numbers) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._device)


class NextTokens(Inference):
    """Attends from one new token of each sequence to that sequence's cache.

    Token n belongs to row n of the cache, at `positions[n]`. With `plain`, attention takes its
    plain form.
    """

    def __init__(
        self, cache: KeyValueCache, positions: Numbers, device: torch.device, plain: bool = False
    ):
        self._is_plain = plain
        self._cache = cache
        self._lowest, self._highest = int(positions.min()), int(positions.max())
        self._positions = to_device(torch.from_numpy(positions), device)
        self._rows = torch.arange(len(positions), device=device)
        self._masks: dict[int, Tensor] = {}

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        count = len(self._rows)
        reach = window or self._highest + 1
        cached = self._cache.write(layer, self._rows, self._positions, k[:count], v[:count])
        first, stop = max(0, self._lowest - reach + 1), self._highest + 1
        if window not in self._masks:
            ages = self._positions[:, None] - torch.arange(first, stop, device=q.device)
            self._masks[window] = ((ages >= 0) & (ages < reach))[:, None, None]
        # The query heads that share a key head become that head's rows.
        queries = q[:count].unflatten(1, (k.size(1), -1))
        keys, values = (upcast(each[:, :, first:stop]) for each in cached)
        result = _attend(queries, keys, values, self._masks[window], scale, self._is_plain)
        return F.pad(result.flatten(1, 2), (0, 0, 0, 0, 0, len(q) - count))


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, plain: bool) -> Tensor:
    """Computes masked attention, with the query heads that share a key head folded into its rows.

    q and the result are (batch, kv_heads, rows, dim), and k and v are (batch, kv_heads, keys, dim).
    `visible` broadcasts to (batch, kv_heads, rows, keys).

    Callers fold the heads because SDPA's fast kernels do not take both a mask and fewer key heads
    than query heads. Expanding the keys over their group is no way out: in torch 2.13, the
    memory-efficient kernel then gives a last block of one query the mask's first row, as with
    prompts of 65 or 129 tokens.
    """
    if plain:
        scores = (q.float() * scale) @ k.float().mT
        return (scores.masked_fill(~visible, -math.inf).softmax(-1) @ v.float()).to(q.dtype)
    with _without_cudnn():
        return F.scaled_dot_product_attention(upcast(q), k, v, visible, scale=scale).to(q.dtype)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Keeps SDPA from cuDNN, which torch 2.13 prefers on an H100.

    cuDNN builds a plan for each new shape. That takes far longer than the attention itself, and
    here nearly every pass has new lengths.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
