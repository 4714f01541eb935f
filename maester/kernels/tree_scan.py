"""The order in which a recurrence runs over a tree of prefixes, so that each prefix runs once.

The tree is cut into chains, which are runs of tokens without a fork. A chain starts from the state
that its parent has ended with, so chains with equally many ancestors can run as a batch. Padding
would spoil their last states. So each is cut into pieces whose lengths are powers of two, and the
pieces of one length make a batch.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

CHAINS_AT_ONCE = 256
"""A state can take megabytes. So only this many chains and their ancestors have one at a time."""


class Pieces(NamedTuple):
    """Describes a batch of equally long pieces. States lie in slots, and slot 0 is always empty."""

    nodes: Numbers
    """These are the pieces' tokens, (pieces, length)."""
    sources: Numbers
    """Each piece starts from the state in this slot."""
    targets: Numbers
    """Each piece leaves its last state in this slot."""


class _Chain(NamedTuple):
    start: int
    stop: int
    level: int
    """It has this many chains as its ancestors."""
    slot: int
    parents_slot: int


def pieces_of(ends: Numbers, stops: Numbers) -> Iterator[Pieces]:
    """Yields the batches in an order in which they can run.

    `ends` says where each node's subtree ends, as in `PrefixTree`. Each node in `stops` becomes the
    last of a piece, so that its state can be read.
    """
    # A node is the only child of the one before it if their subtrees end together.
    is_last = np.append(ends[1:] != ends[:-1], True)
    is_last[stops] = True
    bounds = [0, *(np.flatnonzero(is_last) + 1).tolist()]
    path: list[_Chain] = []
    for first in range(0, len(bounds) - 1, CHAINS_AT_ONCE):
        taken = {0, *(chain.slot for chain in path)}
        free_slots = (slot for slot in count() if slot not in taken)
        chains = []
        for number in range(first, min(first + CHAINS_AT_ONCE, len(bounds) - 1)):
            start, stop = bounds[number : number + 2]
            while path and ends[path[-1].start] <= start:
                path.pop()
            parents_slot = path[-1].slot if path else 0
            path.append(_Chain(start, stop, len(path), next(free_slots), parents_slot))
            chains.append(path[-1])
        for level in sorted({chain.level for chain in chains}):
            yield from _pieces_by_length([chain for chain in chains if chain.level == level])


def _pieces_by_length(chains: list[_Chain]) -> Iterator[Pieces]:
    starts, stops, _, slots, parents_slots = np.array(chains, np.int64).T
    lengths = stops - starts
    for bit in reversed(range(int(lengths.max()).bit_length())):
        size = 2**bit
        has_piece = (lengths & size) > 0
        if has_piece.any():
            done = lengths - lengths % (2 * size)
            nodes = (starts + done)[has_piece, None] + np.arange(size)
            sources = np.where(done > 0, slots, parents_slots)
            yield Pieces(nodes, sources[has_piece], slots[has_piece])
