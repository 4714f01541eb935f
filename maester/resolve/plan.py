"""What `maester plan` says. It needs no GPU, data or tokenizer."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from maester.config import Config
from maester.config.architecture import BACKEND
from maester.config.settings import CheckpointSettings, StepSettings
from maester.config.stages import Span, blaming, spans_of, stage_configs
from maester.data.tokenizer import load_tokenizer
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.hardware.device import device_type, gpu_count
from maester.models.registry import flavor_sizes, resolve_architecture
from maester.models.spec import ModelSpec
from maester.parallel.layouts import check_layout, fewest_ranks, resolve_dims
from maester.planning.advice import as_toml, recommend, settings_of
from maester.planning.automatic import decided, describe_choices
from maester.planning.estimate import GIB, Estimate
from maester.planning.fit import machine_for
from maester.planning.in_flight import most_microbatches
from maester.planning.memory import estimate_memory, fits, host_gib, host_has_room
from maester.planning.pace import pace_of
from maester.planning.saves import Saves, crash_seconds, disk_gib
from maester.planning.traffic import traffic
from maester.resolve.batch import global_batch
from maester.resolve.frozen_model import find_frozen_model
from maester.resolve.model import model_spec_of, with_speech_tokens
from maester.resolve.optimizers import with_recipe, with_tuning_defaults
from maester.resolve.speed_settings import usable_settings
from maester.resolve.start import Start, newest_start
from maester.resolve.tokenizer import find_model, unlearnt_tokens

_USUAL_VOCABULARY = 32_768


def plan_report(
    config: Config, ranks: int | None, mfu: float | None = None, gbit: float | None = None
) -> dict[str, Any]:
    """Returns the plan's figures, by the names that `--json` prints.

    A job with `stages` gets those of its first stage, but the whole run's tokens and hours, and a
    list with every stage's figures.
    """
    config = config.changed(network_gbit=gbit or config.network_gbit)
    ranks = ranks or max(map(_default_ranks, stage_configs(config)))
    spans = spans_of(config, lambda _, each: global_batch(each, resolve_dims(each, ranks).dp))
    reports, saves = [], []
    for span in spans:
        with blaming(config, span.number):
            report, stage_saves = _stage_report(span, ranks, mfu, is_as_it_ran=gbit is None)
        reports.append(report)
        saves.append(stage_saves)
    # The steps of `num_epochs` depend on the data, which a plan does not open.
    first = reports[0] | {"disk_gib": None if config.num_epochs else disk_gib(saves)}
    if not config.stages:
        return first
    stages = [
        {"stage": span.number, "first_step": span.first, "last_step": span.last} | report
        for span, report in zip(spans, reports, strict=True)
    ]
    hours = [each["gpu_hours"] for each in stages]
    return first | {
        "fits": all(each["fits"] for each in stages),
        "tokens": sum(each["tokens"] for each in stages),
        "gpu_hours": None if None in hours else sum(hours),
        "stages": stages,
    }


def planned_estimate(
    config: Config,
    spec: ModelSpec,
    ranks: int,
    device: torch.device | None,
    earlier: Sequence[Config] = (),
) -> Estimate:
    """Decides the step of one stage, as the job would, but without its data or tokenizer."""
    frozen_spec = find_frozen_model(config)
    frozen = frozen_spec.model if frozen_spec else spec.reference
    if config.forced_load_path and "optimizer" not in config.forced_load_parts:
        config = with_tuning_defaults(config, spec.architecture.dim)
    config = with_recipe(config, spec.architecture, config.train_num_steps)
    machine = machine_for(config, device)
    model = spec.build()
    step = config.part(StepSettings)
    try:
        dims = resolve_dims(config, ranks)
        check_layout(dims, model, config.seq_len)
        batch_size = global_batch(config, dims.dp)
    except UserError as error:
        lines = [str(error)]
        if config.global_batch_size:
            sharded = ParallelDims(dp_shard=ranks)
            if best := recommend(Estimate.of(config, step, model, sharded, machine, frozen=frozen)):
                lines += ["These would work:", *as_toml(settings_of(best))]
        raise UserError("\n".join(lines)) from None
    step = step.changed(global_batch_size=batch_size)
    step, _ = usable_settings(step, model, dims, machine.card, device, machine.kind)
    return decided(Estimate.of(config, step, model, dims, machine, earlier, frozen))


def _stage_report(
    span: Span, ranks: int, mfu: float | None, is_as_it_ran: bool
) -> tuple[dict[str, Any], Saves]:
    config = span.config
    device = None if config.gpu else torch.device(device_type(config.device))
    spec, warnings = planned_model(config)
    estimate = planned_estimate(config, spec, ranks, device, span.earlier)
    machine, dims = estimate.machine, estimate.dims
    memory = asdict(estimate_memory(estimate))
    best = recommend(estimate)

    tokens = None if config.num_epochs else span.steps * estimate.step.global_batch * config.seq_len
    pace = pace_of(estimate, config if is_as_it_ran else None, mfu)
    last_step = config.checkpoint_interval if config.num_epochs else span.last
    saves = Saves(config.part(CheckpointSettings), estimate, span.first, last_step)
    report = {
        "parameters": estimate.parameters,
        "trained_parameters": estimate.trained_parameters,
        "device": machine.card.name,
        "ranks": dims.world,
        "layout": str(dims),
        "train_batch_size": estimate.step.train_batch_size,
        "gradient_accumulation_steps": estimate.microbatches,
        "automatic": describe_choices(estimate),
        "peak_memory_gib": memory.pop("peak"),
        "memory_gib": memory,
        "pipeline": _pipeline_report(estimate) if dims.pp > 1 else None,
        "host_gib": host_gib(estimate),
        "host_has_room": host_has_room(estimate),
        "nccl_gib": estimate.nccl_gib,
        "capacity_gib": estimate.capacity_gib,
        "fits": fits(estimate),
        "traffic_gib": {name: sent / GIB for name, sent in traffic(estimate).items()},
        "tokens": tokens,
        "tokens_per_gpu_second": pace.tokens_per_gpu_second if pace else None,
        "mfu": pace.mfu if pace else None,
        "speed": str(pace) if pace else None,
        "gpu_hours_per_billion_tokens": pace.gpu_hours(1e9) if pace else None,
        "gpu_hours": pace.gpu_hours(tokens) if pace and tokens is not None else None,
        "checkpoint_gib": saves.checkpoint_gib,
        "crash_seconds": crash_seconds(saves, pace.step_seconds if pace else None),
        "recommended": settings_of(best) if best else None,
        "recommended_peak_memory_gib": estimate_memory(best).peak if best else None,
        "recommended_host_gib": host_gib(best) if best else None,
        "warnings": warnings,
    }
    return report, saves


def _pipeline_report(estimate: Estimate) -> dict[str, Any]:
    def rank_report(rank: Estimate) -> dict[str, Any]:
        memory = estimate_memory(rank)
        return {
            "blocks": [segment.size for segment in rank.segments.values()],
            "microbatches_in_flight": most_microbatches(rank),
            "activations_gib": memory.activations,
            "peak_memory_gib": memory.peak,
        }

    ranks = [rank_report(rank) for rank in estimate.of_ranks()]
    return {"schedule": estimate.step.pipeline_schedule, "bubble": estimate.bubble, "ranks": ranks}


def _default_ranks(config: Config) -> int:
    """Counts the ranks that the config names, else this machine's GPUs, else the layout's least."""
    if config.gpus_per_node:
        return config.num_nodes * config.gpus_per_node
    least = fewest_ranks(config)
    fills_this_machine = config.data_parallel_shard_degree == -1 and not config.gpu
    return max(least, gpu_count(config.device) // least * least) if fills_this_machine else least


def planned_model(config: Config) -> tuple[ModelSpec, list[str]]:
    """Returns the job's model, and warnings about what had to be assumed.

    It looks at the starting weights only for what the config does not tell.
    """
    if config.lora and config.forced_load_path:  # LoRA may also train some embedding rows.
        if config.speech or (config.sft and Path(config.forced_load_path).exists()):
            start = newest_start(config)
            name, tokenizer, architecture = find_model(config, start)
            unlearnt = unlearnt_tokens(config, start, name, tokenizer)
            return model_spec_of(architecture, config, start.model, tokenizer.size, unlearnt), []
        if config.sft and config.lora.trained_tokens is None:  # It may be a base model.
            config = config.changed(lora=config.lora.changed(trained_tokens=[0]))
    if config.model_name == BACKEND:
        is_named = has_vocabulary = bool(config.model.config)
    else:
        has_vocabulary = bool(config.model.vocab_size) or (
            "vocab_size" in flavor_sizes(config.model_name, config.flavor)
        )
        is_named = "flavor" in config.model_fields_set and has_vocabulary
    start = Start() if is_named or not config.forced_load_path else newest_start(config)
    vocab_size = _USUAL_VOCABULARY
    warnings = []
    if not (has_vocabulary or start.architecture):
        if Path(config.tokenizer_name).exists():
            vocab_size = load_tokenizer(config.tokenizer_name, config.dataset).size
        else:
            warnings.append(
                f"The vocabulary is taken to be {vocab_size:,}. model.vocab_size sets it."
            )
    architecture = resolve_architecture(config, vocab_size, start.architecture)
    return model_spec_of(with_speech_tokens(architecture, config), config, start.model), warnings
