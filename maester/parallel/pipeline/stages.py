"""Dealing a model's blocks to a pipeline's stages."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, permutations

from maester.config.settings import PipelineSchedule, StepSettings
from maester.errors import UserError
from maester.models.decoder import Decoder, Segment
from maester.models.flops import block_flops
from maester.parallel.pipeline.schedules import Cost, stage_ranks
from maester.parallel.pipeline.weight_gradients import postponable

_EMBEDDING_SHARE = 1 / 16
"""Of the lm_head's cost. A lookup multiplies nothing, but its gradient is as large as the table."""


@dataclass(frozen=True)
class Stages:
    segments: tuple[Segment, ...]
    ranks: tuple[int, ...]
    """The pipeline rank of each."""
    costs: tuple[Cost, ...]

    def of_rank(self, rank: int) -> dict[int, Segment]:
        """By their numbers."""
        return {n: x for n, x in enumerate(self.segments) if self.ranks[n] == rank}

    @cached_property
    def blocks(self) -> list[int]:
        """How many each rank has."""
        return [sum(x.size for x in self.of_rank(n).values()) for n in range(max(self.ranks) + 1)]


def deal(model: Decoder, ranks: int, schedule: PipelineSchedule, seq_len: int) -> Stages:
    """So that the ranks have about the same work, and a rank's stages too."""
    owners, sizes = tuple(stage_ranks(schedule, ranks)), model.architecture
    blocks = [round(block_flops(each, seq_len)) for each in model.all_blocks]
    head = 6 * sizes.vocab_size * sizes.dim
    ends = round(head * _EMBEDDING_SHARE), head
    sums = (0, *accumulate(blocks))
    counts = _balanced(sums, ends, owners)
    segments = tuple(
        Segment(start, stop, number == 0, number == len(owners) - 1)
        for number, (start, stop) in enumerate(pairwise([0, *accumulate(counts)]))
    )

    def cost(segment: Segment, work: int) -> Cost:
        layers = model.all_blocks[segment.start : segment.stop] if schedule == "zbv" else []
        groups = (group for block in layers for group in postponable(block))
        return Cost(work / 3, work * 2 / 3, 2 * sum(x.weight.numel() for y in groups for x in y))

    return Stages(segments, owners, tuple(map(cost, segments, _works(sums, ends, counts))))


def _works(sums: tuple[int, ...], ends: tuple[int, int], counts: tuple[int, ...]) -> list[int]:
    works = [sums[stop] - sums[start] for start, stop in pairwise([0, *accumulate(counts)])]
    works[0] += ends[0]
    works[-1] += ends[1]
    return works


@lru_cache(256)
def _balanced(
    sums: tuple[int, ...], ends: tuple[int, int], owners: tuple[int, ...]
) -> tuple[int, ...]:
    """Each stage's number of blocks. From an even deal, one block moves at a time while that
    helps. Among equals the later stages get more, as they hold fewer microbatches."""
    stages, blocks = len(owners), len(sums) - 1

    def unevenness(counts: tuple[int, ...]) -> tuple[int, ...]:
        works, loads = _works(sums, ends, counts), [0] * (max(owners) + 1)
        for rank, work in zip(owners, works, strict=True):
            loads[rank] += work
        return max(loads), sum(x * x for x in loads), sum(x * x for x in works), *counts

    def moved(counts: tuple[int, ...], giver: int, taker: int) -> tuple[int, ...]:
        return tuple(x - (n == giver) + (n == taker) for n, x in enumerate(counts))

    each, left = divmod(blocks, stages)
    best = tuple(each + ((n - 1) % stages < left) for n in range(stages))
    while True:
        pairs = permutations(range(stages), 2)
        options = [moved(best, a, b) for a, b in pairs if best[a] > (0 < a < stages - 1)]
        if (better := min([best, *options], key=unevenness)) == best:
            return best
        best = better


def pipeline_problem(model: Decoder, ranks: int, schedule: PipelineSchedule) -> str | None:
    """Why the model cannot be dealt. The first and the last stage can do without a block."""
    stages, blocks = len(stage_ranks(schedule, ranks)), len(model.all_blocks)
    if blocks < stages - 2:
        return (
            f'makes {stages} stages with pipeline_schedule = "{schedule}", which need '
            f"{stages - 2} blocks, and the model has {blocks}. Lower it"
        )
    if ranks > 1 and any(block.reads for block in model.all_blocks):
        return "cannot split a model whose blocks share keys or have inputs of their own. Remove it"
    return None


def check_pipeline(model: Decoder, settings: StepSettings) -> None:
    ranks = settings.pipeline_parallel_degree
    if problem := pipeline_problem(model, ranks, settings.pipeline_schedule):
        raise UserError(f"pipeline_parallel_degree ({ranks}) {problem}.")
