"""In which order the ranks work on a step's microbatches, and how long that keeps them waiting."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from maester.config.settings import PipelineSchedule
from maester.torch_compat import pipeline_order

Kind = Literal["F", "B", "I", "W"]
"""A forward pass or a backward pass. That may be split in two: for the input, and the weights."""


class Action(NamedTuple):
    stage: int
    kind: Kind
    microbatch: int

    @property
    def receiver(self) -> int | None:
        """The stage that its result is for. At the two ends there is no such stage."""
        return None if self.kind == "W" else self.stage + (1 if self.kind == "F" else -1)


class Cost(NamedTuple):
    """A stage's FLOPs for a token."""

    forward: float
    backward: float
    postponed: float
    """The part of `backward` that a split one leaves for later."""

    def of(self, kind: Kind) -> float:
        rest = self.backward - self.postponed
        return {"F": self.forward, "B": self.backward, "I": rest, "W": self.postponed}[kind]


def stage_ranks(schedule: PipelineSchedule, ranks: int) -> list[int]:
    """The pipeline rank of each stage."""
    once = list(range(ranks))
    again = {"interleaved_1f1b": once, "zbv": once[::-1]}
    return once + again.get(schedule, []) * (ranks > 1)


def usable_microbatches(schedule: PipelineSchedule, ranks: int, count: int) -> int:
    """`count`, or else the next number that the schedule can take. Interleaving goes in rounds of
    equal size, each with at least one microbatch for every rank."""
    count = max(count, ranks)
    while schedule == "interleaved_1f1b" and count % (count // ranks):
        count += 1
    return count


@lru_cache(256)
def actions_of(schedule: PipelineSchedule, ranks: int, microbatches: int) -> list[list[Action]]:
    """Each rank's."""
    seen: Counter[tuple[int, Kind]] = Counter()

    def numbered(stage: int, kind: Kind) -> Action:
        seen[stage, kind] += 1
        return Action(stage, kind, seen[stage, kind] - 1)

    order = pipeline_order(schedule, stage_ranks(schedule, ranks), microbatches)
    return [[numbered(*each) for each in own] for own in order]


def timeline(
    schedule: PipelineSchedule, ranks: int, microbatches: int, costs: Sequence[Cost]
) -> list[tuple[float, Action]]:
    """All ranks' actions by the times at which they end, if sending took none."""
    queues = [deque(each) for each in actions_of(schedule, ranks, microbatches)]
    clocks, ends = [0.0] * ranks, []
    arrivals = {(0, True, n): 0.0 for n in range(microbatches)}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                stage, kind, number = action = queue[0]
                is_own = kind == "W" or (kind != "F" and stage == len(costs) - 1)
                if (ready := 0 if is_own else arrivals.get((stage, kind == "F", number))) is None:
                    break
                clocks[rank] = max(clocks[rank], ready) + costs[stage].of(kind)
                if action.receiver is not None:
                    arrivals[action.receiver, kind == "F", number] = clocks[rank]
                ends.append((clocks[rank], queue.popleft()))
    return sorted(ends, key=lambda each: each[0])


def steady_count(ranks: int, microbatches: int) -> int:
    """Microbatches beyond these only repeat the middle of a schedule."""
    return min(microbatches, 4 * ranks)


@lru_cache(4096)
def bubble(
    schedule: PipelineSchedule, ranks: int, microbatches: int, costs: tuple[Cost, ...]
) -> float:
    """The share of a step in which the average rank waits, also because stages are unequal."""
    loads, count = [0.0] * ranks, steady_count(ranks, microbatches)
    for rank, cost in zip(stage_ranks(schedule, ranks), costs, strict=True):
        loads[rank] += cost.forward + cost.backward
    time = timeline(schedule, ranks, count, costs)[-1][0] + (microbatches - count) * max(loads)
    return 1 - microbatches * sum(loads) / ranks / time
