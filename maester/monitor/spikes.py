"""Finding the spikes in a job's losses, and the source and the block that stand out in each."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

_WINDOW = 20
_LEAST_SEEN = 5
_LEAST_RISE = 0.1
"""A spike is above the latest losses by at least this share of them."""
_CHANGES = 6
"""It is also above them by this many times the usual change from one step to the next."""


@dataclass
class Spike:
    after: int
    """This is the last logged step before the spike."""
    first: int
    last: int
    peak: int
    excess: float
    """This is the rise at the peak, as a multiple of the least that makes a spike."""
    source: str | None
    block: str | None


class SpikeFinder:
    """Finds spikes in the lines of metrics.jsonl, which it is given in order.

    A new stage, or a rise that lasts, sets a new level to compare with.
    """

    def __init__(self, boundaries: list[int]):
        self.spikes: list[Spike] = []
        self._boundaries = boundaries
        self._step = 0
        self._streak = 0
        """This many of the latest lines in a row have been part of a spike."""
        self._latest: deque[int] = deque(maxlen=3)
        """A spike that lasted to one of these steps goes on, as a step may lack its source."""
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add(self, line: dict[str, Any]) -> None:
        step = line["step"]
        if self._streak == _WINDOW or any(self._step <= each < step for each in self._boundaries):
            self._recent.clear()
        losses = {key: x for key, x in line.items() if key.partition("/")[0] == "loss"}
        norms = {key: x for key, x in line.items() if key.startswith("grad_norm/")}
        excesses = {key: self._excess(key, value) for key, value in losses.items()}
        sources = {key: x for key, x in excesses.items() if key != "loss"}
        # The mean also rises when a step has more of a harder source.
        is_of_the_mix = losses.get("loss") is not None and max(sources.values(), default=1) < 0.5
        excess = 0 if is_of_the_mix else max(excesses.values(), default=0)
        if excess > 1:
            rises = {key: self._rise(key, value) for key, value in norms.items()}
            spike = Spike(
                after=self._step,
                first=step,
                last=step,
                peak=step,
                excess=excess,
                source=_top(sources),
                block=_top(rises),
            )
            self._note(spike)
            self._streak += 1
        else:
            self._streak = 0
        self._step = step
        self._latest.append(step)
        for key, value in (losses | norms).items():
            if value is not None and not self._streak:
                self._recent[key].append(value)

    def _note(self, spike: Spike) -> None:
        """Adds the spike, or merges it with the last one if that has only just ended."""
        if self.spikes and self.spikes[-1].last in self._latest:
            before = self.spikes.pop()
            higher = max(before, spike, key=lambda each: each.excess)
            spike = replace(higher, after=before.after, first=before.first, last=spike.last)
        self.spikes.append(spike)

    def _excess(self, key: str, value: float | None) -> float:
        """Returns a loss's rise, where above 1 is a spike. None is a loss that was not finite."""
        if value is None:
            return math.inf
        recent = self._recent[key]
        if len(recent) < _LEAST_SEEN or value <= min(recent) * (1 + _LEAST_RISE):
            return 0
        usual = statistics.median(list(recent)[-_LEAST_SEEN:])
        change = statistics.median(abs(b - a) for a, b in pairwise(recent))
        return (value - usual) / (max(_LEAST_RISE * abs(usual), _CHANGES * change) or 1)

    def _rise(self, key: str, value: float | None) -> float:
        """Returns a gradient norm as a multiple of its recent median."""
        if value is None:
            return math.inf
        usual = statistics.median(self._recent[key] or [0])
        return value / usual if usual else 0


def _top(scores: dict[str, float]) -> str | None:
    """Returns the name in the key with the highest score, unless none is above 0 or two tie."""
    best = [key for key, each in scores.items() if each == max(scores.values()) and each > 0]
    return best[0].partition("/")[2] if len(best) == 1 else None
