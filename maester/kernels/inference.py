"""Attention and recurrences without a backward pass: over a tree of prefixes, or from a cache."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maester.hardware.device import has_host_memory_only, to_device
from maester.kernels.matmul import upcast
from maester.kernels.plain_attention import TILE_SCORES
from maester.kernels.sinks import softmax_with_sinks
from maester.kernels.tree_scan import Numbers, pieces_of
from maester.torch_compat import select_rows

Tensors = Sequence[Tensor]
ScanFrom = Callable[[Tensors, Tensor, Tensors], tuple[Tensor, Tensors]]
"""Returns a recurrence's result and last state, given its inputs, the positions and a state."""
EmptyState = Callable[[int], list[Tensor]]
"""Returns a recurrence's state for that many new sequences."""

_IDS = "ids"
_MASK_ELEMENTS = 2**27
"""One call's mask has at most this many elements, as SDPA copies it in the queries' precision."""


class KeyValueCache:
    """Holds each layer's keys and values, as (sequences, kv_heads, length, dim).

    Of a recurrent layer it holds the state, whose tensors are (sequences, ...).
    """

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

    def state(self, layer: Hashable, empty: EmptyState) -> list[Tensor]:
        """Returns a recurrent layer's state of all sequences, for the caller to change."""
        if layer not in self._layers:
            self._layers[layer] = empty(self._sequences)
        return self._layers[layer]

    def keep(self, rows: list[int]) -> None:
        """Drops all sequences but these."""
        for layer, cached in self._layers.items():
            self._layers[layer] = [each[rows] for each in cached]


class Inference:
    """Takes the place of a pass's masks. The pass is one row of tokens, which may be padded."""

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Returns the attention's result in the shape of q, (tokens, heads, dim).

        k and v are (tokens, kv_heads, dim), and `sinks` are as in `attention`.
        """
        raise NotImplementedError

    def scan(self, layer: Hashable, run: ScanFrom, inputs: Tensors, empty: EmptyState) -> Tensor:
        """Returns a recurrence's result for its `inputs`. All of those are (tokens, ...)."""
        raise NotImplementedError

    def whole_sequences(self, ids: Tensor) -> tuple[Tensor, Numbers, Numbers]:
        """Spells the pass out for a model that can only run sequences from their beginning.

        It takes the pass's ids, (tokens,). It returns the sequences' ids one after another, their
        lengths, and the index there of each of the pass's tokens.
        """
        raise NotImplementedError


class _Pieces(NamedTuple):
    """Holds a batch of `tree_scan.Pieces` on the device."""

    nodes: Tensor
    sources: Tensor
    targets: Tensor
    cached_pieces: Tensor
    """These of the pieces end a sequence whose state goes into the cache."""
    cached_rows: Tensor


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
        self._ends_on_host, self._depths_on_host = ends, depths
        self._cached_rows = self._last_nodes = np.zeros(0, np.int64)

    def fill(self, cache: KeyValueCache, rows: Numbers, nodes: Numbers) -> None:
        """Makes the pass store each of these nodes in its row of the cache.

        A row's nodes follow each other, in the order of their sequence.
        """
        self._cache_writes = cache, self._to_device(rows), self._to_device(nodes)
        is_last = np.append(rows[1:] != rows[:-1], True)
        self._cached_rows, self._last_nodes = rows[is_last], nodes[is_last]

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if self._cache_writes:
            cache, rows, nodes = self._cache_writes
            cache.write(layer, rows, self._depths[nodes], k[nodes], v[nodes])
        heads, kv_heads = q.size(1), k.size(1)
        group = heads // kv_heads
        results = []
        masks = group if sinks is None else heads  # With sinks, each head has a mask of its own.
        most_pairs = TILE_SCORES // heads if self._is_plain else _MASK_ELEMENTS // masks
        for tile, seen in zip(self._tiles, self._seen, strict=True):
            keys, values = (upcast(select_rows(x, seen)).transpose(0, 1)[None] for x in (k, v))
            size = max(1, most_pairs // len(seen))  # Only a long context splits the tile.
            for start in range(tile.start, tile.stop, size):
                tokens = slice(start, min(start + size, tile.stop))
                # Each token has a row for each query head of the group.
                queries = q[tokens].unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
                visible = self._visible(tokens, seen, window).repeat_interleave(group, dim=0)
                rows = _attend(
                    queries[None], keys, values, visible[None, None], scale, sinks, self._is_plain
                )
                results.append(rows[0].unflatten(1, (-1, group)).transpose(0, 1))
        return torch.cat(results).flatten(1, 2)

    def scan(self, layer: Hashable, run: ScanFrom, inputs: Tensors, empty: EmptyState) -> Tensor:
        batches, slot_count, order = self._scan_plan
        slots = empty(slot_count)
        cached = self._cache_writes[0].state(layer, empty) if self._cache_writes else []
        results = []
        for pieces in batches:
            own, before = [x[pieces.nodes] for x in inputs], [x[pieces.sources] for x in slots]
            result, state = run(own, self._depths[pieces.nodes], before)
            results.append(result.flatten(0, 1))
            for number, after in enumerate(state):
                slots[number][pieces.targets] = after.float()
                if len(pieces.cached_rows):
                    cached[number][pieces.cached_rows] = after[pieces.cached_pieces].float()
        return torch.cat(results)[order]

    def whole_sequences(self, ids: Tensor) -> tuple[Tensor, Numbers, Numbers]:
        """The sequences must share no prefixes. In place of keys, a cache gets their ids."""
        if self._cache_writes:
            cache, rows, nodes = self._cache_writes
            cache.write(_IDS, rows, self._depths[nodes], ids[nodes, None, None])
        starts = np.flatnonzero(self._depths_on_host == 0)
        return ids, np.diff(starts, append=len(ids)), np.arange(len(ids))

    @cached_property
    def _scan_plan(self) -> tuple[list[_Pieces], int, Tensor]:
        """Gives the batches, the number of their slots, and where each node's result will be."""
        planned = list(pieces_of(self._ends_on_host, self._last_nodes))
        batches = []
        for pieces in planned:
            ending, sequences = np.nonzero(pieces.nodes[:, -1:] == self._last_nodes)
            arrays = *pieces, ending, self._cached_rows[sequences]
            batches.append(_Pieces(*(self._to_device(each.copy()) for each in arrays)))
        order = np.concatenate([pieces.nodes.ravel() for pieces in planned]).argsort()
        slot_count = 1 + max(int(pieces.targets.max()) for pieces in planned)
        return batches, slot_count, self._to_device(order)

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
        self._positions_on_host = positions
        self._lowest, self._highest = int(positions.min()), int(positions.max())
        self._positions = to_device(torch.from_numpy(positions), device)
        self._rows = torch.arange(len(positions), device=device)
        self._masks: dict[int, Tensor] = {}

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int,
        scale: float,
        sinks: Tensor | None = None,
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
        result = _attend(queries, keys, values, self._masks[window], scale, sinks, self._is_plain)
        return F.pad(result.flatten(1, 2), (0, 0, 0, 0, 0, len(q) - count))

    def scan(self, layer: Hashable, run: ScanFrom, inputs: Tensors, empty: EmptyState) -> Tensor:
        count = len(self._rows)
        cached = self._cache.state(layer, empty)
        result, state = run([x[:count, None] for x in inputs], self._positions[:, None], cached)
        cached[:] = [each.float() for each in state]
        padding = result.new_zeros(len(inputs[0]) - count, *result.shape[2:])
        return torch.cat([result[:, 0], padding])

    def whole_sequences(self, ids: Tensor) -> tuple[Tensor, Numbers, Numbers]:
        (cached,) = self._cache.write(_IDS, self._rows, self._positions, ids[:, None, None])
        lengths = self._positions_on_host + 1
        sequences = [row[0, :length, 0] for row, length in zip(cached, lengths, strict=True)]
        return torch.cat(sequences), lengths, lengths.cumsum() - 1


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    sinks: Tensor | None,
    plain: bool,
) -> Tensor:
    """Computes masked attention, with the query heads that share a key head folded into its rows.

    q and the result are (batch, kv_heads, rows, dim), and k and v are (batch, kv_heads, keys, dim).
    `visible` broadcasts to (batch, kv_heads, rows, keys). A group's heads take turns in the rows.

    Callers fold the heads because SDPA's fast kernels do not take both a mask and fewer key heads
    than query heads. Expanding the keys over their group is no way out: in torch 2.13, the
    memory-efficient kernel then gives a last block of one query the mask's first row, as with
    prompts of 65 or 129 tokens.
    """
    if sinks is not None:
        sinks = sinks.view(k.size(1), -1, 1)
        sinks = sinks.repeat(1, q.size(2) // sinks.size(1), 1)
    if plain:
        scores = ((q.float() * scale) @ k.float().mT).masked_fill(~visible, -math.inf)
        return (softmax_with_sinks(scores, sinks)[0] @ v.float()).to(q.dtype)
    if sinks is not None:  # A sink is a key and a value of zeros, whose logit the mask supplies.
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        shape = len(visible), *sinks.shape[:2], -1
        bias = torch.where(visible, 0, -math.inf).to(k.dtype).expand(shape)
        visible = torch.cat([bias, sinks.to(k.dtype).expand(shape)], -1)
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
