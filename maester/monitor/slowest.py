"""Which ranks have kept a job's others waiting, from the lines of its metrics."""

from dataclasses import dataclass
from typing import Any

_LEAST_RATIO = 1.1
"""Some rank is always the slowest. Below this multiple of the median's time, that is noise."""


@dataclass
class Straggler:
    rank: int
    node: str
    first_step: int
    last_step: int
    lines: int = 0
    """It was the slowest in this many lines, the first and last of which have those steps."""
    sum_of_ratios: float = 0.0

    @property
    def mean_ratio(self) -> float:
        return self.sum_of_ratios / self.lines


class StragglerFinder:
    """Counts how often each rank was clearly the slowest on each node, in the lines it is given."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], Straggler] = {}

    def add(self, line: dict[str, Any]) -> None:
        if (ratio := line.get("slowest_rank_ratio") or 0) < _LEAST_RATIO:
            return
        step, place = line["step"], (line["slowest_rank"], line.get("slowest_node", ""))
        straggler = self._found.setdefault(place, Straggler(*place, step, step))
        straggler.last_step = step
        straggler.lines += 1
        straggler.sum_of_ratios += ratio

    def worst(self, count: int) -> list[Straggler]:
        """Returns that many of them, beginning with the one that has cost the most time."""
        return sorted(self._found.values(), key=lambda x: x.lines - x.sum_of_ratios)[:count]
