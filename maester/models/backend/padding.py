"""Running sequences as rows of their own, for a model that cannot keep packed ones apart."""

from collections.abc import Iterator

import numpy as np

from maester.kernels.tree_scan import Numbers

PASSES = 4
"""The sequences always take this many passes, as every pass needs all ranks for their weights."""
_SHORTEST_ROW = 2


def padded_passes(lengths: Numbers) -> Iterator[tuple[Numbers, np.ndarray]]:
    """Deals sequences that lie one after another to passes, each of sequences of like lengths.

    It yields the index of each token of a pass, (rows, length), and which of those are no padding.
    Padding comes after a sequence, where a causal model cannot see it.
    """
    starts = lengths.cumsum() - lengths
    groups = [np.argsort(-lengths, kind="stable")]
    while len(groups) < PASSES:
        # Cutting before a sequence spares it and those after it the way up to the group's longest.
        savings = [(lengths[x[:1]] - lengths[x]) * np.arange(len(x), 0, -1) for x in groups]
        best = max(range(len(groups)), key=lambda n: savings[n].max(initial=0))
        cut = savings[best].argmax() or len(groups[best])
        groups[best : best + 1] = np.split(groups[best], [cut])
    for group in groups:
        if len(group):
            places = np.arange(max(_SHORTEST_ROW, lengths[group[0]]))
            last = lengths[group, None] - 1
            yield starts[group, None] + np.minimum(places, last), places <= last
        else:
            yield np.zeros((1, _SHORTEST_ROW), np.int64), np.zeros((1, _SHORTEST_ROW), bool)
