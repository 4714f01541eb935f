"""Pipeline schedules: each rank's order of passes, and how long that keeps the ranks waiting.

With GPipe and 1F1B a rank has one stage, and with interleaved 1F1B and ZB-V it has two. The orders
are those of `torch.distributed.pipelining`, which has no public way to ask for them.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from maester.config.settings import PipelineSchedule

Kind = Literal["F", "B", "I", "W"]
"""F is a forward pass and B a whole backward pass. ZB-V splits the latter into I, which computes
the input's gradient, and W, which computes the weights' gradients."""

_Pass = tuple[int, Kind]
"""This is a stage and a kind of pass. It runs on the first microbatch that has not had it yet."""


class Action(NamedTuple):
    """Names one pass of one microbatch through one stage."""

    stage: int
    kind: Kind
    microbatch: int

    @property
    def receiver(self) -> int | None:
        """Returns the stage that takes the result. At a pipeline's ends that is out of range."""
        if self.kind == "W":
            return None
        return self.stage + 1 if self.kind == "F" else self.stage - 1


class Cost(NamedTuple):
    """Gives a stage's FLOPs for one token."""

    forward: float
    backward: float
    weight_gradients: float
    """A split backward pass leaves this part of `backward` to its weight-gradient pass."""

    def of(self, kind: Kind) -> float:
        return {
            "F": self.forward,
            "B": self.backward,
            "I": self.backward - self.weight_gradients,
            "W": self.weight_gradients,
        }[kind]


def stage_ranks(schedule: PipelineSchedule, ranks: int) -> list[int]:
    """Returns the pipeline rank of each stage."""
    in_order = list(range(ranks))
    if ranks > 1 and schedule == "interleaved_1f1b":
        return in_order + in_order
    if ranks > 1 and schedule == "zbv":
        return in_order + in_order[::-1]
    return in_order


def usable_microbatches(schedule: PipelineSchedule, ranks: int, count: int) -> int:
    """Returns the lowest number of microbatches from `count` on that the schedule can take.

    Interleaving goes in rounds of equal size, each with at least one microbatch for every rank.
    """
    count = max(count, ranks)
    while schedule == "interleaved_1f1b" and count % (count // ranks):
        count += 1
    return count


def _gpipe(rank: int, ranks: int, microbatches: int) -> list[_Pass]:
    """Runs all forward passes and then all backward passes, and so holds every microbatch."""
    forward: _Pass = (rank, "F")
    backward: _Pass = (rank, "B")
    return [forward] * microbatches + [backward] * microbatches


def _1f1b(rank: int, ranks: int, microbatches: int) -> list[_Pass]:
    """Gets ahead by one microbatch for each later rank, and then alternates."""
    forward: _Pass = (rank, "F")
    backward: _Pass = (rank, "B")
    later_ranks = ranks - 1 - rank
    return _alternating([forward] * microbatches, [backward] * microbatches, warmup=later_ranks)


def _interleaved_1f1b(rank: int, ranks: int, microbatches: int) -> list[_Pass]:
    """Runs 1F1B over two stages, which take turns with a round of microbatches each."""
    early, late = rank, ranks + rank
    rounds = max(1, microbatches // ranks)
    round_size = microbatches // rounds
    forward_stages = ([early] * round_size + [late] * round_size) * rounds
    forwards: list[_Pass] = [(stage, "F") for stage in forward_stages]
    backwards: list[_Pass] = [(stage, "B") for stage in reversed(forward_stages)]
    # Its first backward pass has to wait for a round in the early stage, and then for the first
    # microbatch to pass the later ranks in both directions.
    later_ranks = ranks - 1 - rank
    return _alternating(forwards, backwards, warmup=round_size + 2 * later_ranks)


def _alternating(forwards: list[_Pass], backwards: list[_Pass], warmup: int) -> list[_Pass]:
    """Runs `warmup` forward passes, then one of each kind in turn, and then the backward rest."""
    order, steady = forwards[:warmup], forwards[warmup:]
    for forward, backward in zip(steady, backwards, strict=False):
        order += [forward, backward]
    return order + backwards[len(steady) :]


def _zbv(rank: int, ranks: int, microbatches: int) -> list[_Pass]:
    """Runs ZB-V, in which a microbatch goes down the ranks and comes back up, in the shape of a V.

    No other rank waits for a weight-gradient pass, so at the end those are put off to fill the
    bubble. The order may name passes beyond the last microbatch, which `actions_of` leaves out.
    """
    down, up = rank, 2 * ranks - 1 - rank
    above = rank
    below = ranks - rank  # This counts the rank itself.
    steady_rounds = max(microbatches, 2 * ranks - 1) - ranks
    phases: list[tuple[int, list[_Pass]]] = [
        # It feeds the V until the first microbatch has come back up to this rank.
        (2 * below - 1, [(down, "F")]),
        # That microbatch goes on to the top, and its gradient returns.
        (above, [(up, "F"), (down, "F")]),
        # The gradient rounds the bottom of the V.
        (below, [(up, "F"), (up, "I"), (up, "W")]),
        # Now each stage begins one microbatch and finishes another in every round.
        (steady_rounds, [(down, "F"), (down, "I"), (down, "W"), (up, "F"), (up, "I"), (up, "W")]),
        # While the V drains, the input gradients that other ranks wait for come first.
        (above, [(down, "I"), (up, "I")]),
        (below, [(down, "I"), (down, "W")]),
        (above, [(up, "W")]),
        (above, [(down, "W")]),
    ]
    return [each for repeats, passes in phases for each in passes * repeats]


_ORDERS: dict[PipelineSchedule, Callable[[int, int, int], list[_Pass]]] = {
    "gpipe": _gpipe,
    "1f1b": _1f1b,
    "interleaved_1f1b": _interleaved_1f1b,
    "zbv": _zbv,
}


@lru_cache(256)
def actions_of(schedule: PipelineSchedule, ranks: int, microbatches: int) -> list[list[Action]]:
    """Returns each rank's actions in a step, in the order in which it runs them."""
    by_rank = []
    for rank in range(ranks):
        actions = []
        done: Counter[_Pass] = Counter()
        for stage, kind in _ORDERS[schedule](rank, ranks, microbatches):
            if done[stage, kind] < microbatches:
                actions.append(Action(stage, kind, microbatch=done[stage, kind]))
                done[stage, kind] += 1
        by_rank.append(actions)
    return by_rank


def timeline(
    schedule: PipelineSchedule, ranks: int, microbatches: int, costs: Sequence[Cost]
) -> list[tuple[float, Action]]:
    """Simulates a step in which sending takes no time.

    Returns all ranks' actions with the times at which they end, sorted by those times.
    """
    queues = [deque(actions) for actions in actions_of(schedule, ranks, microbatches)]
    clocks = [0.0] * ranks
    last_stage = len(costs) - 1
    # This says when an input arrives, by its stage, whether it goes forward, and its microbatch.
    arrivals = {(0, True, microbatch): 0.0 for microbatch in range(microbatches)}
    ends = []
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                action = queue[0]
                stage, kind, microbatch = action
                is_forward = kind == "F"
                needs_no_input = kind == "W" or (not is_forward and stage == last_stage)
                ready = 0.0 if needs_no_input else arrivals.get((stage, is_forward, microbatch))
                if ready is None:  # Another rank has to go on first.
                    break
                clocks[rank] = max(clocks[rank], ready) + costs[stage].of(kind)
                if action.receiver is not None:
                    arrivals[action.receiver, is_forward, microbatch] = clocks[rank]
                ends.append((clocks[rank], queue.popleft()))
    return sorted(ends, key=lambda each: each[0])


def steady_count(ranks: int, microbatches: int) -> int:
    """Returns how many microbatches are worth simulating. More only repeat a schedule's middle."""
    return min(microbatches, 4 * ranks)


@lru_cache(4096)
def bubble(
    schedule: PipelineSchedule, ranks: int, microbatches: int, costs: tuple[Cost, ...]
) -> float:
    """Returns the share of a step in which the average rank waits, also for slower stages."""
    loads = [0.0] * ranks
    for rank, cost in zip(stage_ranks(schedule, ranks), costs, strict=True):
        loads[rank] += cost.forward + cost.backward
    simulated = steady_count(ranks, microbatches)
    end, _ = timeline(schedule, ranks, simulated, costs)[-1]
    step_time = end + (microbatches - simulated) * max(loads)
    return 1 - microbatches * sum(loads) / ranks / step_time
