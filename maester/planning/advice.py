"""Settings with which a job fits. None of them changes the run."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

from maester.config.settings import PipelineSchedule
from maester.distributed.dims import ParallelDims
from maester.divisors import divisors
from maester.hardware.abilities import abilities_of_kind
from maester.parallel.layouts import SETTING_NAMES, layouts
from maester.parallel.microbatches import microbatch_sizes
from maester.parallel.pipeline.stages import pipeline_problem
from maester.planning.automatic import decided, largest_microbatch
from maester.planning.estimate import Estimate
from maester.planning.memory import estimate_memory, fits
from maester.planning.portable_settings import refused_settings
from maester.planning.timing import step_seconds

_MOST_TENSOR_RANKS = 8
_MOST_PIPELINE_RANKS = 16
_SCHEDULES: tuple[PipelineSchedule, ...] = ("1f1b", "interleaved_1f1b")
_PIPELINE_GAIN = 1.05
"""A pipeline must be this many times as quick, as the figures behind `step_seconds` are round."""
_RECOMMENDED_SETTINGS = (
    "train_batch_size",
    "ac_mode",
    "fsdp_reshard_after_forward",
    "gradient_accumulation_sync_each_step",
    "enable_cpu_offload",
)


def recommend(estimate: Estimate) -> Estimate | None:
    """Returns the quickest layout and settings that fit, for these ranks and this global batch.

    It offloads to the host only if nothing else fits.
    """
    for offloads in (False, True):
        best = _quickest_without_pipeline(estimate, offloads)
        seconds_to_beat = step_seconds(best) / _PIPELINE_GAIN if best else math.inf
        best = _quickest_pipeline(estimate, offloads, seconds_to_beat) or best
        if best:
            return best
    return None


def settings_of(estimate: Estimate) -> dict[str, Any]:
    """Returns the estimate's values of all the settings that `recommend` chooses."""
    step = estimate.step
    settings = {name: getattr(estimate.dims, degree) for degree, name in SETTING_NAMES.items()}
    if estimate.dims.pp > 1:
        settings["pipeline_schedule"] = step.pipeline_schedule
    settings["global_batch_size"] = step.global_batch_size
    settings["gradient_accumulation_steps"] = estimate.microbatches
    settings |= {name: getattr(step, name) for name in _RECOMMENDED_SETTINGS}
    if step.ac_mode == "selective":
        settings["selective_ac_option"] = "op"
    return settings


def as_toml(settings: dict[str, Any]) -> list[str]:
    return [f"{name} = {json.dumps(value)}" for name, value in settings.items()]


def savings(estimate: Estimate) -> list[str]:
    """Describes changes that save memory, the cheapest first. Each builds on those before it."""
    lines = []
    peak_gib = estimate_memory(estimate).peak
    for change in _memory_saving_changes(estimate):
        degrees = {degree: change[name] for degree, name in SETTING_NAMES.items() if name in change}
        changed = estimate.changed(replace(estimate.dims, **degrees), **change)
        if not _is_allowed(changed):
            continue
        new_peak_gib = estimate_memory(changed).peak
        if new_peak_gib < 0.99 * peak_gib:
            lines.append(
                f"{', '.join(as_toml(change))} saves {peak_gib - new_peak_gib:,.2f} GiB, "
                f"and leaves {new_peak_gib:,.2f}"
            )
            estimate, peak_gib = changed, new_peak_gib
    return lines


def _quickest_without_pipeline(estimate: Estimate, offloads: bool) -> Estimate | None:
    fitting = [
        option.changed(train_batch_size=largest_microbatch(option))
        for dims in _layouts(estimate)
        for option in _options(estimate.changed(dims, train_batch_size=1), offloads)
        if fits(option)
    ]
    return _refined(min(fitting, key=step_seconds)) if fitting else None


def _quickest_pipeline(
    estimate: Estimate, offloads: bool, seconds_to_beat: float
) -> Estimate | None:
    """Returns the quickest pipeline that fits, if it beats that time.

    Working out every rank's memory is slow, so options that cannot win are passed over first.
    """

    def seconds_with_ample_memory(layout: Estimate) -> float:
        unconstrained = layout.changed(
            train_batch_size=1,
            ac_mode="none",
            fsdp_reshard_after_forward="never",
            gradient_accumulation_sync_each_step=False,
            enable_cpu_offload=offloads,
        )
        return min(map(step_seconds, _with_small_microbatches(unconstrained)), default=math.inf)

    best = None
    bounds = [(seconds_with_ample_memory(layout), layout) for layout in _pipelines(estimate)]
    for least_seconds, layout in sorted(bounds, key=itemgetter(0)):
        if least_seconds >= seconds_to_beat:
            break
        timed = [
            (step_seconds(option), option)
            for sized in _with_small_microbatches(layout)
            for option in _options(sized, offloads)
        ]
        for seconds, option in sorted(timed, key=itemgetter(0)):
            if seconds < seconds_to_beat and fits(option):
                seconds_to_beat, best = seconds, option
                break
    return _refined(best) if best else None


def _options(estimate: Estimate, offloads: bool) -> Iterator[Estimate]:
    """Yields the layout with each way of checkpointing, reducing gradients and resharding."""
    ac_modes, reshard_policies = ("none", "selective", "full"), ("default", "never")
    for ac_mode, syncs, policy in itertools.product(ac_modes, (False, True), reshard_policies):
        option = estimate.changed(
            train_batch_size=estimate.step.microbatch_size,
            ac_mode=ac_mode,
            selective_ac_option="op",
            fsdp_reshard_after_forward=policy,
            gradient_accumulation_sync_each_step=syncs,
            enable_cpu_offload=offloads,
        )
        if _is_allowed(option):
            yield option


def _is_allowed(estimate: Estimate) -> bool:
    return not refused_settings(estimate.step, estimate.machine.kind)


def _refined(best: Estimate) -> Estimate:
    """Tries "auto" too, which can checkpoint or keep gathered only some of the blocks."""
    ac_mode = "none" if abilities_of_kind(best.machine.kind).is_lazy else "auto"
    finer = decided(best.changed(ac_mode=ac_mode, fsdp_reshard_after_forward="auto"))
    return min(filter(fits, [finer, best]), key=step_seconds)


def _with_small_microbatches(layout: Estimate) -> list[Estimate]:
    """Takes the three smallest sizes, as few and large microbatches make a large bubble."""
    sizes = microbatch_sizes(layout.step, layout.dims)[:3]
    return [layout.changed(train_batch_size=size) for size in sizes]


def _pipelines(estimate: Estimate) -> Iterator[Estimate]:
    """Yields layouts whose stages have at least a node each, as only those save slow traffic."""
    world = estimate.dims.world
    models = [model for model in (estimate.model, estimate.teacher) if model]
    for ranks in divisors(world)[1:]:
        if ranks > _MOST_PIPELINE_RANKS or world // ranks < estimate.machine.node_size:
            return
        for schedule in _SCHEDULES:
            if any(pipeline_problem(model, ranks, schedule) for model in models):
                continue
            for dims in _layouts(estimate, ranks):
                if dims.dp_replicate == 1:  # A stage's few shards would hardly gain by replicas.
                    yield estimate.changed(dims, pipeline_schedule=schedule)


def _layouts(estimate: Estimate, pipeline_ranks: int = 1) -> Iterator[ParallelDims]:
    """Yields the layouts that suit the model, and whose data ranks share the batch evenly."""
    step = estimate.step
    for dims in layouts(estimate.dims.world // pipeline_ranks, estimate.model, step.seq_len):
        divides_data = step.global_batch % dims.dp == 0 and (estimate.lanes or 0) % dims.dp == 0
        if divides_data and dims.tp <= _MOST_TENSOR_RANKS:
            yield replace(dims, pp=pipeline_ranks)


def _memory_saving_changes(estimate: Estimate) -> Iterator[dict[str, Any]]:
    """Yields changes of settings, in the order of how little speed they cost."""
    step, dims = estimate.step, estimate.dims
    if not step.enable_cut_cross_entropy:
        yield {"enable_cut_cross_entropy": True}
    smaller = [n for n in microbatch_sizes(step, dims) if step.microbatch_size % n == 0][:-1]
    if smaller and smaller[-1] > 1:
        yield {"train_batch_size": smaller[-1]}
    yield {"train_batch_size": 1}
    if step.pipeline_schedule != "1f1b":
        yield {"pipeline_schedule": "1f1b"}
    yield {"gradient_accumulation_sync_each_step": True}
    if step.fsdp_reshard_after_forward in ("never", "auto"):
        yield {"fsdp_reshard_after_forward": "default"}
    yield {SETTING_NAMES["dp_replicate"]: 1, SETTING_NAMES["dp_shard"]: dims.dp}
    yield {"ac_mode": "selective"}
    yield {"ac_mode": "full"}
    if step.enable_cut_cross_entropy:
        yield {"loss_chunk_tokens": 128}
    for degree in ("tp", "cp"):
        degrees = {degree: 2 * getattr(dims, degree), "dp_replicate": 1, "dp_shard": dims.dp // 2}
        if replace(dims, **degrees) in _layouts(estimate, dims.pp):
            yield {SETTING_NAMES[name]: value for name, value in degrees.items()}
            break
    yield {"enable_cpu_offload": True}
