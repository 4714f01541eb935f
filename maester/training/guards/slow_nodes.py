"""Decides from the ranks' own times whether a node stays slow, and not just has more to do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.distributed.dims import ParallelDims
from maester.job.evidence import Evidence

Table = NDArray[np.float64]

LEAST_LINES = 5
_SHARE_OF_LINES = 0.8
"""A rank must have been slow in this share of a window's lines, so that no few pauses suffice."""
_LEAST_SHARE_OF_A_STEP = 0.1
"""It must also have cost the job this much. In a step that is mostly traffic, it may not."""
_MOST_SLOW_NODES = 0.25
"""If a larger share of the nodes is slow, the cause is one that other nodes would have too."""


class Load(NamedTuple):
    """Has a rank's time and work in an average step since the last line of metrics."""

    passes: float
    """These are its own seconds in the forward and backward passes."""
    update: float
    data: float
    waiting: float
    attended_keys: float
    labels: float
    expert_rows: float


_PASSES = Load._fields.index("passes")
_STEP = slice(0, Load._fields.index("waiting") + 1)
_WORK = slice(_STEP.stop, None)


class SlowNodes:
    """Judges the lines of metrics in windows, each of at least `seconds` and `LEAST_LINES`.

    A rank is compared with the median of its peers, which have the same blocks and the same part
    of the sequence. One whose peers are all on its own node is compared with its first window.

    A step's time is a sum of a fixed part and of parts that grow with each kind of work. So work
    explains at most the largest of its ratios, and a slow rank's time is beyond that by `ratio`.
    """

    def __init__(self, dims: ParallelDims, nodes: Sequence[str], ratio: float, seconds: float):
        self._nodes = nodes
        self._ratio = ratio
        self._seconds = seconds
        grid = np.arange(dims.world).reshape(dims.pp, dims.dp, dims.cp, dims.tp)
        groups = grid.swapaxes(1, 2).reshape(dims.pp * dims.cp, -1)
        self._peers = [each for each in groups if len({nodes[rank] for rank in each}) > 1]
        self._first_window: Table | None = None
        self._begin_window()

    def add(self, loads: Table, seconds: float) -> list[Evidence]:
        """Takes a line's `Load` of each rank, (ranks, fields), and the time since the last line.

        At the end of a window, it returns the evidence against each node that was slow in it.
        """
        self._sums = self._sums + loads
        self._slow_lines += self._ratios(loads)[:, _PASSES] > self._ratio
        self._lines += 1
        self._elapsed += seconds
        if self._lines < LEAST_LINES or self._elapsed < self._seconds:
            return []
        means = self._sums / self._lines
        found = self._judge(means)
        if self._first_window is None:
            self._first_window = means
        self._begin_window()
        return found

    def _begin_window(self) -> None:
        self._sums: Table = np.zeros((len(self._nodes), len(Load._fields)))
        self._slow_lines = np.zeros(len(self._nodes), int)
        self._lines = 0
        self._elapsed = 0.0

    def _judge(self, means: Table) -> list[Evidence]:
        ratios = self._ratios(means)
        unexplained = ratios[:, _PASSES] / ratios[:, _WORK].max(1).clip(min=1)
        lost = means[:, _PASSES] * (1 - 1 / unexplained)
        is_slow = (
            (unexplained > self._ratio)
            & (self._slow_lines >= _SHARE_OF_LINES * self._lines)
            & (lost >= _LEAST_SHARE_OF_A_STEP * means[:, _STEP].sum(1))
        )
        ranks = sorted(np.flatnonzero(is_slow).tolist(), key=lambda rank: unexplained[rank])
        slowest = {self._nodes[rank]: rank for rank in ranks}
        if len(slowest) > max(1, _MOST_SLOW_NODES * len(set(self._nodes))):
            return []
        return [
            Evidence(
                kind="slow",
                node=node,
                rank=rank,
                detail=f"rank {rank} on {node} computed {ratios[rank, _PASSES]:.1f} times as "
                f"long as is usual, for {self._elapsed:.0f} s",
            )
            for node, rank in slowest.items()
        ]

    def _ratios(self, loads: Table) -> Table:
        """Divides each rank's figures by what is usual for it."""
        ratios = np.ones_like(loads)
        if self._first_window is not None:
            ratios = _divided(loads, self._first_window)
            ratios[:, _PASSES] /= max(1, lower_median(ratios[:, _PASSES]))  # All may be slower.
        for peers in self._peers:
            ratios[peers] = _divided(loads[peers], lower_median(loads[peers]))
        return ratios


def lower_median(values: Table) -> Table:
    """Of two ranks, this takes the faster one for the usual."""
    return np.quantile(values, 0.5, axis=0, method="lower")


def _divided(values: Table, usual: Table) -> Table:
    """Gives 1 where both are 0, as for a kind of work that the model does not have."""
    return (values + 1e-9) / (usual + 1e-9)
