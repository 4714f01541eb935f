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
from maester.planning.traffic import step_seconds

_MOST_TENSOR_RANKS, _MOST_PIPELINE_RANKS = 8, 16
_SCHEDULES: tuple[PipelineSchedule, ...] = ("1f1b", "interleaved_1f1b")
_PIPELINE_GAIN = 1.05
"""What a pipeline must win by, as the figures behind `step_seconds` are round."""
_CHOSEN = (
    "train_batch_size",
    "ac_mode",
    "fsdp_reshard_after_forward",
    "gradient_accumulation_sync_each_step",
    "enable_cpu_offload",
)


def recommend(estimate: Estimate) -> Estimate | None:
    """The quickest way for these ranks and this global batch that fits."""
    for offloads in (False, True):
        found = []
        for dims in _layouts(estimate):
            for option in filter(
                fits, _options(estimate.changed(dims, train_batch_size=1), offloads)
            ):
                found.append(option.changed(train_batch_size=largest_microbatch(option)))
        best = _refined(min(found, key=step_seconds)) if found else None
        to_beat = step_seconds(best) / _PIPELINE_GAIN if best else math.inf
        if best := _quickest_pipeline(estimate, offloads, to_beat) or best:
            return best
    return None


def _options(estimate: Estimate, offloads: bool) -> Iterator[Estimate]:
    modes, policies = ("none", "selective", "full"), ("default", "never")
    for mode, syncs, policy in itertools.product(modes, (False, True), policies):
        settings = dict(
            zip(
                _CHOSEN, (estimate.step.microbatch_size, mode, policy, syncs, offloads), strict=True
            )
        )
        if _is_allowed(option := estimate.changed(None, selective_ac_option="op", **settings)):
            yield option


def _is_allowed(estimate: Estimate) -> bool:
    return not refused_settings(estimate.step, estimate.machine.kind)


def _refined(best: Estimate) -> Estimate:
    """What lies between the options, which "auto" can choose."""
    mode = "none" if abilities_of_kind(best.machine.kind).is_lazy else "auto"
    finer = decided(best.changed(ac_mode=mode, fsdp_reshard_after_forward="auto"))
    return min(filter(fits, [finer, best]), key=step_seconds)


def _quickest_pipeline(estimate: Estimate, offloads: bool, to_beat: float) -> Estimate | None:
    """Each rank's memory has to be worked out, so options that cannot win are passed over."""

    def at_best(layout: Estimate) -> float:
        roomy = layout.changed(
            None, **dict(zip(_CHOSEN, (1, "none", "never", False, offloads), strict=True))
        )
        return min(map(step_seconds, _sizes(roomy)), default=math.inf)

    best = None
    for bound, layout in sorted(((at_best(x), x) for x in _pipelines(estimate)), key=itemgetter(0)):
        if bound >= to_beat:
            break
        timed = ((step_seconds(y), y) for x in _sizes(layout) for y in _options(x, offloads))
        better = sorted((each for each in timed if each[0] < to_beat), key=itemgetter(0))
        to_beat, best = next((each for each in better if fits(each[1])), (to_beat, best))
    return best and _refined(best)


def _sizes(layout: Estimate) -> list[Estimate]:
    """Few and large microbatches make a large bubble."""
    sizes = microbatch_sizes(layout.step, layout.dims)[:3]
    return [layout.changed(train_batch_size=size) for size in sizes]


def _pipelines(estimate: Estimate) -> Iterator[Estimate]:
    """Only between nodes, where they save slow traffic."""
    world = estimate.dims.world
    for ranks in divisors(world)[1:]:
        if ranks > _MOST_PIPELINE_RANKS or world // ranks < estimate.machine.node_size:
            return
        for schedule in _SCHEDULES:
            models = filter(None, [estimate.model, estimate.teacher])
            if any(pipeline_problem(each, ranks, schedule) for each in models):
                continue
            for dims in _layouts(estimate, ranks):
                if dims.dp_replicate == 1:  # Such few shards would hardly gain by it.
                    yield estimate.changed(dims, pipeline_schedule=schedule)


def settings_of(estimate: Estimate) -> dict[str, Any]:
    """What `recommend` chooses."""
    dims = {name: getattr(estimate.dims, short) for short, name in SETTING_NAMES.items()}
    batch = {
        "global_batch_size": estimate.step.global_batch_size,
        "gradient_accumulation_steps": estimate.microbatches,
    }
    option = {"selective_ac_option": "op"} if estimate.step.ac_mode == "selective" else {}
    if estimate.dims.pp > 1:
        dims["pipeline_schedule"] = estimate.step.pipeline_schedule
    return dims | batch | {name: getattr(estimate.step, name) for name in _CHOSEN} | option


def as_toml(settings: dict[str, Any]) -> list[str]:
    return [f"{name} = {json.dumps(value)}" for name, value in settings.items()]


def savings(estimate: Estimate) -> list[str]:
    """Changes from the cheapest on, each with what it saves after those before it."""
    lines, peak = [], estimate_memory(estimate).peak
    for change in _changes(estimate):
        dims = replace(
            estimate.dims, **{k: change[v] for k, v in SETTING_NAMES.items() if v in change}
        )
        changed = estimate.changed(dims, **change)
        if _is_allowed(changed) and (after := estimate_memory(changed).peak) < 0.99 * peak:
            lines.append(
                f"{', '.join(as_toml(change))} saves {peak - after:,.2f} GiB, "
                f"and leaves {after:,.2f}"
            )
            estimate, peak = changed, after
    return lines


def _changes(estimate: Estimate) -> Iterator[dict[str, Any]]:
    step, dims = estimate.step, estimate.dims
    if not step.enable_cut_cross_entropy:
        yield {"enable_cut_cross_entropy": True}
    smaller = [n for n in microbatch_sizes(step, dims) if step.microbatch_size % n == 0][:-1]
    yield from ({"train_batch_size": size} for size in dict.fromkeys([*smaller[-1:], 1]))
    if step.pipeline_schedule != "1f1b":
        yield {"pipeline_schedule": "1f1b"}
    yield {"gradient_accumulation_sync_each_step": True}
    if step.fsdp_reshard_after_forward in ("never", "auto"):
        yield {"fsdp_reshard_after_forward": "default"}
    yield {SETTING_NAMES["dp_replicate"]: 1, SETTING_NAMES["dp_shard"]: dims.dp}
    yield from ({"ac_mode": mode} for mode in ("selective", "full"))
    if step.enable_cut_cross_entropy:
        yield {"loss_chunk_tokens": 128}
    for name in ("tp", "cp"):
        wider = replace(
            dims, dp_replicate=1, dp_shard=dims.dp // 2, **{name: 2 * getattr(dims, name)}
        )
        if wider in _layouts(estimate, dims.pp):
            yield {SETTING_NAMES[x]: getattr(wider, x) for x in (name, "dp_replicate", "dp_shard")}
            break
    yield {"enable_cpu_offload": True}


def _layouts(estimate: Estimate, pipeline: int = 1) -> Iterator[ParallelDims]:
    step = estimate.step
    for dims in layouts(estimate.dims.world // pipeline, estimate.model, step.seq_len):
        is_shared = not (step.global_batch % dims.dp or (estimate.lanes or 0) % dims.dp)
        if is_shared and dims.tp <= _MOST_TENSOR_RANKS:
            yield replace(dims, pp=pipeline)
