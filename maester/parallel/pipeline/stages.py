"""Splitting a model's blocks into a pipeline's stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, permutations
from typing import NamedTuple

from maester.config.architecture import BACKEND
from maester.config.settings import PipelineSchedule, StepSettings
from maester.errors import UserError
from maester.models.decoder import Decoder, Segment
from maester.models.flops import block_flops
from maester.parallel.pipeline.schedules import Cost, stage_ranks
from maester.parallel.pipeline.weight_gradients import postponable

_EMBEDDING_SHARE = 1 / 16
"""The embedding counts as this share of the lm_head's cost. A lookup multiplies nothing, but its
gradient is as large as the table."""


@dataclass(frozen=True)
class Stages:
    """Gives the blocks, the rank and the cost of each stage of a pipeline."""

    segments: tuple[Segment, ...]
    ranks: tuple[int, ...]
    """This gives the pipeline rank of each stage."""
    costs: tuple[Cost, ...]

    def of_rank(self, rank: int) -> dict[int, Segment]:
        """Returns that rank's segments by the numbers of their stages."""
        return {
            stage: each for stage, each in enumerate(self.segments) if self.ranks[stage] == rank
        }

    @cached_property
    def blocks(self) -> list[int]:
        """Counts the blocks of each rank."""
        return [
            sum(segment.size for segment in self.of_rank(rank).values())
            for rank in range(max(self.ranks) + 1)
        ]


class _Flops(NamedTuple):
    """Gives the FLOPs that a model's parts take for one token, forward and backward."""

    before_block: tuple[int, ...]
    """Entry n is the sum over the first n blocks."""
    embedding: int
    lm_head: int

    def of_stages(self, block_counts: tuple[int, ...]) -> list[int]:
        bounds = pairwise([0, *accumulate(block_counts)])
        flops = [self.before_block[stop] - self.before_block[start] for start, stop in bounds]
        flops[0] += self.embedding
        flops[-1] += self.lm_head
        return flops


def split_into_stages(
    model: Decoder, ranks: int, schedule: PipelineSchedule, seq_len: int
) -> Stages:
    """Splits the blocks into stages, so that ranks, and then stages, have about equal work."""
    owners = tuple(stage_ranks(schedule, ranks))
    lm_head = 6 * model.architecture.vocab_size * model.architecture.dim
    of_blocks = [round(block_flops(block, seq_len)) for block in model.all_blocks]
    flops = _Flops((0, *accumulate(of_blocks)), round(lm_head * _EMBEDDING_SHARE), lm_head)
    counts = _balanced(flops, owners)
    segments = tuple(
        Segment(start, stop, is_first=stage == 0, is_last=stage == len(owners) - 1)
        for stage, (start, stop) in enumerate(pairwise([0, *accumulate(counts)]))
    )

    costs = []
    for segment, work in zip(segments, flops.of_stages(counts), strict=True):
        postponed_weights = 0
        if schedule == "zbv":
            blocks = model.all_blocks[segment.start : segment.stop]
            layers = (layer for block in blocks for group in postponable(block) for layer in group)
            postponed_weights = sum(layer.weight.numel() for layer in layers)
        costs.append(
            Cost(forward=work / 3, backward=work * 2 / 3, weight_gradients=2 * postponed_weights)
        )
    return Stages(segments, owners, tuple(costs))


@lru_cache(256)
def _balanced(flops: _Flops, owners: tuple[int, ...]) -> tuple[int, ...]:
    """Returns each stage's number of blocks. `owners` are the stages' ranks.

    From an even split, one block moves at a time while that helps. Among equally good splits the
    later stages get more, as they hold fewer microbatches.
    """
    stages = len(owners)
    blocks = len(flops.before_block) - 1

    def unevenness(counts: tuple[int, ...]) -> tuple[int, ...]:
        works = flops.of_stages(counts)
        loads = [0] * (max(owners) + 1)
        for rank, work in zip(owners, works, strict=True):
            loads[rank] += work
        return max(loads), sum(x * x for x in loads), sum(x * x for x in works), *counts

    def after_one_move(counts: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for giver, taker in permutations(range(stages), 2):
            fewest = 0 if giver in (0, stages - 1) else 1  # The ends can do without a block.
            if counts[giver] > fewest:
                moved = list(counts)
                moved[giver] -= 1
                moved[taker] += 1
                yield tuple(moved)

    share, left_over = divmod(blocks, stages)
    best = tuple(share + 1 if 1 <= stage <= left_over else share for stage in range(stages))
    while True:
        better = min([best, *after_one_move(best)], key=unevenness)
        if better == best:
            return best
        best = better


def pipeline_problem(model: Decoder, ranks: int, schedule: PipelineSchedule) -> str | None:
    """Says why the model cannot be split into that pipeline, or returns None if it can.

    Each stage but the first and the last needs a block.
    """
    stages = len(stage_ranks(schedule, ranks))
    blocks = len(model.all_blocks)
    if ranks > 1 and model.architecture.model_name == BACKEND:
        return "cannot split transformers' own module. Remove it"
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
