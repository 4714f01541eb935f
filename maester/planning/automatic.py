"""Deciding the settings that are "auto". None of them changes the run."""

from bisect import bisect_left

from maester.parallel.microbatches import microbatch_sizes
from maester.planning.estimate import Estimate
from maester.planning.memory import fits
from maester.planning.timing import step_seconds

_FILLED_SHARE = 0.9
"""The choices fill only this share of the memory, as the estimate may be off by the rest."""


def decided(estimate: Estimate) -> Estimate:
    """Chooses the microbatch, its accumulation, and the blocks to checkpoint and keep gathered."""
    step = estimate.step
    if step.train_batch_size != "auto":
        best = _with_blocks_decided(estimate)
    elif "auto" in (step.ac_mode, step.fsdp_reshard_after_forward) or estimate.dims.pp > 1:
        # A larger microbatch may cost more in recomputing, gathering or a bubble than it gains.
        sizes = microbatch_sizes(step, estimate.dims)
        options = [_with_blocks_decided(estimate.changed(train_batch_size=size)) for size in sizes]
        best = min(filter(_has_room, options), key=step_seconds, default=options[0])
    else:
        best = estimate.changed(train_batch_size=largest_microbatch(estimate) or 1)
    return best.changed(gradient_accumulation_steps=best.microbatches)


def largest_microbatch(estimate: Estimate) -> int | None:
    """Returns the largest microbatch that fits and keeps the global batch, if any does."""
    sizes = microbatch_sizes(estimate.step, estimate.dims)
    return next((n for n in reversed(sizes) if fits(estimate.changed(train_batch_size=n))), None)


def describe_choices(estimate: Estimate) -> list[str]:
    """Returns a line on what "auto" has come to for the blocks, or none if nothing is "auto"."""
    step, blocks = estimate.step, estimate.layers
    parts = []
    if step.ac_mode == "auto":
        full, selective = estimate.checkpointing.count("full"), estimate.checkpointing.count("op")
        parts.append(f"{full} with full and {selective} with selective activation checkpointing")
    if step.fsdp_reshard_after_forward == "auto" and estimate.has_fsdp:
        parts.append(f"{min(blocks, step.gathered_units)} gathered only once in a step")
    where = " on a pipeline's rank, at most" if estimate.dims.pp > 1 else ""
    return [f"{blocks} blocks{where}: {', '.join(parts)}"] if parts else []


def _with_blocks_decided(estimate: Estimate) -> Estimate:
    """Shares the memory between saved activations and blocks that stay gathered.

    It tries three amounts of checkpointing: the least that fits, selective in all blocks, and full
    in all. Gathered blocks take what each leaves, and the quickest step wins.
    """
    all_full = estimate.changed(ac_level=2 * estimate.layers, gathered_units=0)
    all_selective = all_full.changed(ac_level=estimate.layers)
    starts = _least_checkpointed(all_full), all_selective, all_full
    return min((_least_checkpointed(_most_gathered(start)) for start in starts), key=step_seconds)


def _least_checkpointed(estimate: Estimate) -> Estimate:
    highest_level = 2 * estimate.layers if estimate.step.ac_mode == "auto" else 0
    return _first_with_room(estimate, "ac_level", range(highest_level + 1))


def _most_gathered(estimate: Estimate) -> Estimate:
    is_auto = estimate.step.fsdp_reshard_after_forward == "auto" and estimate.has_fsdp
    most_units = estimate.layers + 1 if is_auto else 0
    return _first_with_room(estimate, "gathered_units", range(most_units, -1, -1))


def _first_with_room(estimate: Estimate, setting: str, values: range) -> Estimate:
    """Gives the setting the first of the values that fits, or else the last.

    The values take less and less memory, except that the second may take more than the first.
    """

    def has_room(value: int) -> bool:
        return _has_room(estimate.changed(None, **{setting: value}))

    index = 0 if has_room(values[0]) else bisect_left(values[:-1], True, key=has_room)
    return estimate.changed(None, **{setting: values[index]})


def _has_room(estimate: Estimate) -> bool:
    return fits(estimate, _FILLED_SHARE)
