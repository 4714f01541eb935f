"""Deciding the settings that are "auto". None of them changes the run."""

from bisect import bisect_left

from maester.parallel.microbatches import microbatch_sizes
from maester.planning.estimate import Estimate
from maester.planning.memory import fits
from maester.planning.traffic import step_seconds

_SHARE = 0.9
"""Of the memory, which checkpointing and resharding fill. The estimate may be off by the rest."""


def decided(estimate: Estimate) -> Estimate:
    """With a microbatch, its accumulation, and the blocks that are checkpointed and kept."""
    step = estimate.step
    if step.train_batch_size != "auto":
        best = _with_blocks(estimate)
    elif "auto" in (step.ac_mode, step.fsdp_reshard_after_forward) or estimate.dims.pp > 1:
        sizes = microbatch_sizes(step, estimate.dims)
        options = [_with_blocks(estimate.changed(train_batch_size=size)) for size in sizes]
        best = min(filter(_has_room, options), key=step_seconds, default=options[0])
    else:
        best = estimate.changed(train_batch_size=largest_microbatch(estimate) or 1)
    return best.changed(gradient_accumulation_steps=best.microbatches)


def largest_microbatch(estimate: Estimate) -> int | None:
    """Of those that keep the global batch."""
    sizes = microbatch_sizes(estimate.step, estimate.dims)
    return next((n for n in reversed(sizes) if fits(estimate.changed(train_batch_size=n))), None)


def _with_blocks(estimate: Estimate) -> Estimate:
    """Both want the same memory. Gathered blocks take what is left beside the least checkpointing,
    or beside selective or full checkpointing of all blocks, whichever makes the quickest step."""
    frugal = estimate.changed(ac_level=2 * estimate.layers, gathered_units=0)
    starts = _least_checkpointed(frugal), frugal.changed(ac_level=estimate.layers), frugal
    return min((_least_checkpointed(_most_gathered(each)) for each in starts), key=step_seconds)


def _least_checkpointed(estimate: Estimate) -> Estimate:
    levels = range(2 * estimate.layers + 1 if estimate.step.ac_mode == "auto" else 1)
    return _first_with_room(estimate, "ac_level", levels)


def _most_gathered(estimate: Estimate) -> Estimate:
    is_open = estimate.step.fsdp_reshard_after_forward == "auto" and estimate.has_fsdp
    return _first_with_room(
        estimate, "gathered_units", range(is_open * (estimate.layers + 1), -1, -1)
    )


def _first_with_room(estimate: Estimate, name: str, values: range) -> Estimate:
    """Or else the last. They take less and less memory, but for a step up after the first."""

    def has_room(value: int) -> bool:
        return _has_room(estimate.changed(None, **{name: value}))

    place = 0 if has_room(values[0]) else bisect_left(values[:-1], True, key=has_room)
    return estimate.changed(None, **{name: values[place]})


def _has_room(estimate: Estimate) -> bool:
    return fits(estimate, _SHARE)


def describe_choices(estimate: Estimate) -> list[str]:
    """A line on what "auto" has come to, if anything is."""
    step, modes, blocks = estimate.step, estimate.checkpointing, estimate.layers
    parts = []
    if step.ac_mode == "auto":
        full, selective = modes.count("full"), modes.count("op")
        parts.append(f"{full} with full and {selective} with selective activation checkpointing")
    if step.fsdp_reshard_after_forward == "auto" and estimate.has_fsdp:
        parts.append(f"{min(blocks, step.gathered_units)} gathered only once in a step")
    which = " on a pipeline's rank, at most" * (estimate.dims.pp > 1)
    return [f"{blocks} blocks{which}: {', '.join(parts)}"] if parts else []
