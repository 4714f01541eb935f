"""Attention without a backward pass: over a tree of prefixes, and over a key-value cache."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maester.hardware.device import has_host_memory_only, to_device
from maester.kernels.matmul import upcast
from maester.torch_compat import select_rows

Numbers = NDArray[np.int64]


class KeyValueCache:
    """For each layer, keys and values of (sequences, kv_heads, length, dim)."""

    def __init__(self, sequences: int, length: int):
        self._sequences, self._length = sequences, length
        self._layers: dict[Hashable, list[Tensor]] = {}

    def write(self, layer: Hashable, rows: Tensor, places: Tensor, *new: Tensor) -> list[Tensor]:
        """`new` are keys and values, (tokens, kv_heads, dim). Returns all of the layer's."""
        if layer not in self._layers:
            shapes = ((self._sequences, x.size(1), self._length, x.size(2)) for x in new)
            self._layers[layer] = list(map(new[0].new_zeros, shapes))
        for held, each in zip(self._layers[layer], new, strict=True):
            held[rows, :, places] = each
        return self._layers[layer]

    def keep(self, rows: list[int]) -> None:
        for layer, held in self._layers.items():
            self._layers[layer] = [each[rows] for each in held]


class Inference:
    """Takes the place of a pass's masks. The pass is one row of tokens, which may be padded."""

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        """q and the result: (tokens, heads, dim). k, v: (tokens, kv_heads, dim)."""
        raise NotImplementedError


class PrefixTree(Inference):
    """The tokens are the nodes of trees, in depth-first order. Each sees its ancestors: the nodes
    before it whose subtrees have not ended."""

    def __init__(self, ends: Numbers, depths: Numbers, device: torch.device):
        size = 128 if has_host_memory_only(device) else 1024
        self._tiles = [slice(n, min(n + size, len(ends))) for n in range(0, len(ends), size)]
        seen = [np.flatnonzero(ends[: each.stop] > each.start) for each in self._tiles]
        self._device = device
        self._seen = self._sent(np.concatenate(seen)).split(list(map(len, seen)))
        self._ends, self._depths = self._sent(ends), self._sent(depths)
        self._places = torch.arange(len(ends), device=device)
        self._cached: tuple[KeyValueCache, Tensor, Tensor] | None = None

    def fill(self, cache: KeyValueCache, rows: Numbers, nodes: Numbers) -> None:
        """The pass is to put each of those nodes into that row of the cache."""
        self._cached = cache, self._sent(rows), self._sent(nodes)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        if self._cached:
            cache, rows, nodes = self._cached
            cache.write(layer, rows, self._depths[nodes], k[nodes], v[nodes])
        queries, results = q.unflatten(1, (k.size(1), -1)).permute(1, 2, 0, 3), []
        for tile, seen in zip(self._tiles, self._seen, strict=True):
            places = self._places[tile, None]
            visible = (seen <= places) & (places < self._ends[seen])
            if window:
                visible &= self._depths[tile, None] - self._depths[seen] < window
            own = (select_rows(x, seen).transpose(0, 1)[:, None] for x in (k, v))
            shared = (upcast(x).expand(-1, queries.size(1), -1, -1) for x in own)
            result = _attend(queries[:, :, tile], *shared, visible=visible[None, None], scale=scale)
            results.append(result.permute(2, 0, 1, 3))
        return torch.cat(results).flatten(1, 2)

    def _sent(self, numbers: Numbers) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._device)


class NextTokens(Inference):
    """Token n is the next of the cache's row n, at that position."""

    def __init__(self, cache: KeyValueCache, positions: Numbers, device: torch.device):
        self._cache, self._lowest, self._highest = cache, int(positions.min()), int(positions.max())
        self._positions = to_device(torch.from_numpy(positions), device)
        self._rows = torch.arange(len(positions), device=device)
        self._masks: dict[int, Tensor] = {}

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float
    ) -> Tensor:
        count, reach = len(self._rows), window or self._highest + 1
        held = self._cache.write(layer, self._rows, self._positions, k[:count], v[:count])
        first, stop = max(0, self._lowest - reach + 1), self._highest + 1
        if window not in self._masks:
            ages = self._positions[:, None] - torch.arange(first, stop, device=q.device)
            self._masks[window] = ((ages >= 0) & (ages < reach))[:, None, None]
        queries = q[:count].unflatten(1, (k.size(1), -1))  # A key head's act as its sequence.
        keys, values = (upcast(each[:, :, first:stop]) for each in held)
        result = _attend(queries, keys, values, visible=self._masks[window], scale=scale)
        return F.pad(result.flatten(1, 2), (0, 0, 0, 0, 0, len(q) - count))


def _attend(q: Tensor, *keys_and_values: Any, visible: Tensor, scale: float) -> Tensor:
    """Of SDPA's fast kernels, none takes both a mask and fewer key heads than query heads."""
    k, v = keys_and_values
    return F.scaled_dot_product_attention(upcast(q), k, v, visible, scale=scale).to(q.dtype)
