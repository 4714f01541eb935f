"""Packing token sequences into rows in which a shared beginning stands only once.

The choices of a question share its text, and a task's questions often share their examples.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from maester.data.formats.base import Ids
from maester.kernels.inference import Numbers


@dataclass(frozen=True)
class Row:
    """Holds sequences as prefix trees, with their tokens in depth-first order.

    The sequences `a b c` and `a b d` make the ids `a b c d`, the depths `0 1 2 2` and the ends
    `4 4 3 4`. A token attends to those before it in whose subtree it lies.
    """

    ids: Numbers
    depths: Numbers
    """Each token has this position in its sequences."""
    ends: Numbers
    """Each token's subtree ends before this index of the row."""
    members: list[int]
    """These are the numbers of the row's sequences."""
    tails: list[Numbers]
    """For each member, these are the indices in the row of its last tokens."""


def pack(
    sequences: Sequence[Ids],
    tail_lengths: Sequence[int],
    row_tokens: int,
    ranks: int = 1,
    shares_prefixes: bool = True,
) -> list[Row]:
    """Packs the sequences into rows of about `row_tokens`, or smaller so that all ranks get some.

    `tail_lengths` says how many of each sequence's last tokens are wanted. No sequence is cut, so a
    long one makes its row longer.
    """
    # Big-endian bytes sort as the ids do, which puts sequences that begin alike side by side.
    order = sorted(range(len(sequences)), key=lambda n: sequences[n].astype(">u4").tobytes())
    shared = {n: _common_prefix(sequences[before], sequences[n]) for before, n in pairwise(order)}
    shared = shared if shares_prefixes else dict.fromkeys(shared, 0)
    new_tokens = {n: len(sequences[n]) - shared.get(n, 0) for n in order}
    total = sum(new_tokens.values())
    rows = ranks * max(1, math.ceil(total / (row_tokens * ranks)))
    groups = _groups(new_tokens, fair_share=math.ceil(total / rows), slack=row_tokens // 2)
    return [_row(members, sequences, tail_lengths, shared) for members in groups]


def _common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _groups(new_tokens: dict[int, int], fair_share: int, slack: int) -> Iterator[list[int]]:
    """Cuts the sequences, in their order, into the members of each row.

    A row is full once it has its fair share of the new tokens. It takes no further sequence that
    would bring it more than `slack` over that.
    """
    group: list[int] = []
    tokens = 0
    for number, new in new_tokens.items():
        if group and new and (tokens >= fair_share or tokens + new > fair_share + slack):
            yield group
            group = []
            tokens = 0
        group.append(number)
        tokens += new
    if group:
        yield group


def _row(
    members: list[int],
    sequences: Sequence[Ids],
    tail_lengths: Sequence[int],
    shared: dict[int, int],
) -> Row:
    """`shared` has the length of the beginning that each sequence shares with the one before."""
    forks = [0, *(shared[n] for n in members[1:])]
    branches = [sequences[n][fork:] for n, fork in zip(members, forks, strict=True)]
    ids = np.concatenate(branches, dtype=np.int64)
    depths = np.empty_like(ids)
    ends = np.full_like(ids, len(ids))
    tails = []
    path = ids[:0]  # These are the indices in the row of the present sequence's tokens.
    filled = 0
    for number, fork, branch in zip(members, forks, branches, strict=True):
        ends[path[fork:]] = filled
        path = np.concatenate([path[:fork], np.arange(filled, filled + len(branch))])
        filled += len(branch)
        depths[path[fork:]] = np.arange(fork, len(path))
        tails.append(path[len(path) - tail_lengths[number] :].copy())
    return Row(ids, depths, ends, members, tails)
