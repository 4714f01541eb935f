"""The activations that a rank holds at once. In a pipeline they are of several microbatches."""

from functools import lru_cache
from itertools import islice

from maester.config.settings import PipelineSchedule
from maester.parallel.pipeline.schedules import actions_of, steady_count
from maester.parallel.pipeline.weight_gradients import postponable
from maester.planning.estimate import Estimate


def in_flight(estimate: Estimate, blocks: list[float], last_norm: float) -> tuple[float, float]:
    """From the bytes that a microbatch leaves in each of the rank's blocks: the most that there
    are, and what is left of those after a backward pass."""
    if estimate.dims.pp == 1:
        return sum(blocks) + last_norm, 0
    sizes, size = estimate.model.architecture, estimate.itemsize
    stream = estimate.tokens * sizes.dim / estimate.dims.tp * size
    # The loss takes its gradients in forward. `_loss` has those of the microbatch at work.
    head = estimate.gathered("trained", "embedding" if sizes.tie_embeddings else "lm_head")
    head *= size if estimate.has_fsdp else 4
    saved, each_block = [], iter(blocks)
    for segment in estimate.segments.values():
        end = last_norm if segment.is_last else stream
        saved.append(sum(islice(each_block, segment.size)) + end)
    owed = [x.size * _factors(estimate) for x in estimate.segments.values()]
    of_heads = [head * x.is_last for x in estimate.segments.values()]

    def total(counts: tuple[int, ...]) -> float:
        flying, owing = counts[::2], counts[1::2]
        own = zip(flying, owing, saved, owed, of_heads, strict=True)
        return sum(a * x + b * y + max(0, a - 1) * z for a, b, x, y, z in own)

    most = max(map(total, _states(estimate))) + 2 * stream  # One arrives, and one leaves.
    return most, most - min(saved)


def most_microbatches(estimate: Estimate) -> float:
    """Whose activations the rank holds. One that is in one of its two stages counts half."""
    return max(sum(each[::2]) for each in _states(estimate)) / len(estimate.segments)


def _factors(estimate: Estimate) -> float:
    """What a block keeps between the two halves of a split backward pass."""
    if estimate.step.pipeline_schedule != "zbv" or estimate.step.enable_float8:
        return 0
    widths = 0.0
    for block, count in estimate.model.block_kinds.items():
        for group in postponable(block):
            shapes = [x.specs["weight"].shape_on_rank(estimate.dims.tp) for x in group]
            widths += count * (shapes[0][1] + sum(each[0] for each in shapes))
    return widths / len(estimate.model.blocks) * estimate.tokens * estimate.itemsize


def _states(estimate: Estimate) -> set[tuple[int, ...]]:
    schedule, ranks = estimate.step.pipeline_schedule, estimate.dims.pp
    if schedule == "gpipe":
        return {(estimate.microbatches, 0)}
    count = steady_count(ranks, estimate.microbatches)
    return _counts(schedule, ranks, count, estimate.pipeline_rank or 0)


@lru_cache(4096)
def _counts(schedule: PipelineSchedule, ranks: int, count: int, rank: int) -> set[tuple[int, ...]]:
    """All that occur of: each stage's microbatches in flight, and its half-done backward passes."""
    actions = actions_of(schedule, ranks, count)[rank]
    stages = sorted({each.stage for each in actions})
    now, seen = [0] * 2 * len(stages), set()
    for stage, kind, _ in actions:
        place = 2 * stages.index(stage)
        now[place] += {"F": 1, "B": -1, "I": -1, "W": 0}[kind]
        now[place + 1] += {"I": 1, "W": -1}.get(kind, 0)
        seen.add(tuple(now))
    return seen
