"""The activations that a rank holds at once. In a pipeline they are of several microbatches."""

from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from maester.config.settings import PipelineSchedule
from maester.models.decoder import Segment
from maester.parallel.pipeline.schedules import actions_of, steady_count
from maester.parallel.pipeline.weight_gradients import postponable
from maester.planning.estimate import FLOAT32_BYTES, Estimate


class _StageLoad(NamedTuple):
    """Counts a stage's unfinished microbatches at one point of the schedule."""

    in_flight: int
    """These have had their forward pass, and wait for their backward pass."""
    awaiting_weight_gradients: int
    """These have had only the first half of a split backward pass."""


_RankLoad = tuple[_StageLoad, ...]
"""This has an entry for each of a rank's stages."""


def in_flight(
    estimate: Estimate, block_bytes: list[float], last_norm_bytes: float
) -> tuple[float, float]:
    """Returns the most bytes of saved activations, and how many of those outlast a backward pass.

    The arguments are what one microbatch saves in each of the rank's blocks, and in the last norm.
    """
    if estimate.dims.pp == 1:
        return sum(block_bytes) + last_norm_bytes, 0

    segments = list(estimate.segments.values())
    blocks = iter(block_bytes)
    saved_by_stage = [
        sum(islice(blocks, segment.size)) + _boundary_bytes(estimate, segment, last_norm_bytes)
        for segment in segments
    ]
    postponed_by_block = _postponed_bytes(estimate)
    gradient_itemsize = estimate.itemsize if estimate.has_fsdp else FLOAT32_BYTES
    head_gradient = estimate.gathered("trained", estimate.head_role) * gradient_itemsize

    def bytes_at(loads: _RankLoad) -> float:
        total = 0.0
        for load, segment, saved in zip(loads, segments, saved_by_stage, strict=True):
            total += load.in_flight * saved
            total += load.awaiting_weight_gradients * segment.size * postponed_by_block
            if segment.is_last:
                # The loss computes the lm_head's gradient in the forward pass. That of the
                # microbatch at work is counted with the loss.
                total += max(0, load.in_flight - 1) * head_gradient
        return total

    in_transit = 2 * estimate.stage_output_bytes  # One microbatch arrives, and one leaves.
    most = max(map(bytes_at, _loads(estimate))) + in_transit
    return most, most - min(saved_by_stage)


def most_microbatches(estimate: Estimate) -> float:
    """Counts the most microbatches whose activations the rank holds at once.

    On a rank with two stages, a microbatch that is in only one of them counts half.
    """
    most = max(sum(stage.in_flight for stage in loads) for loads in _loads(estimate))
    return most / len(estimate.segments)


def _boundary_bytes(estimate: Estimate, segment: Segment, last_norm_bytes: float) -> float:
    """Returns what a stage keeps of a microbatch at its two ends, outside its blocks."""
    output = last_norm_bytes if segment.is_last else estimate.stage_output_bytes
    if estimate.frozen and not segment.is_first:
        # The first block saves a copy of its part of the input, and the whole input stays too.
        return output + estimate.stage_output_bytes
    return output


def _postponed_bytes(estimate: Estimate) -> float:
    """Returns what the average block keeps between the two halves of a split backward pass.

    That is the input of each group of linear layers, and the gradients of their outputs.
    """
    if estimate.step.pipeline_schedule != "zbv" or estimate.step.enable_float8:
        return 0
    features = 0.0
    for block, count in estimate.model.block_kinds.items():
        for group in postponable(block):
            shapes = [linear.specs["weight"].shape_on_rank(estimate.dims.tp) for linear in group]
            inputs, outputs = shapes[0][1], sum(shape[0] for shape in shapes)
            features += count * (inputs + outputs)
    return features / len(estimate.model.blocks) * estimate.tokens * estimate.itemsize


def _loads(estimate: Estimate) -> set[_RankLoad]:
    """Returns the loads among which the rank's heaviest is."""
    schedule, ranks = estimate.step.pipeline_schedule, estimate.dims.pp
    if schedule == "gpipe":
        return {(_StageLoad(estimate.microbatches, 0),)}
    microbatches = steady_count(ranks, estimate.microbatches)
    return _replayed_loads(schedule, ranks, microbatches, estimate.pipeline_rank or 0)


@lru_cache(4096)
def _replayed_loads(
    schedule: PipelineSchedule, ranks: int, microbatches: int, rank: int
) -> set[_RankLoad]:
    """Goes through the rank's actions, and returns every load that occurs."""
    actions = actions_of(schedule, ranks, microbatches)[rank]
    now = dict.fromkeys(sorted({action.stage for action in actions}), _StageLoad(0, 0))
    seen = set()
    for action in actions:
        flying, awaiting = now[action.stage]
        now[action.stage] = _StageLoad(
            flying + {"F": 1, "B": -1, "I": -1, "W": 0}[action.kind],
            awaiting + {"F": 0, "B": 0, "I": 1, "W": -1}[action.kind],
        )
        seen.add(tuple(now.values()))
    return seen
