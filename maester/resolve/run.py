"""From a config to a `RunSpec`: all that can be checked before a model has memory.

Nothing here writes to the job folder.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from maester.hf.export import tokenizer_warnings
from maester.resolve.resume import check_restart, rope_warnings
from maester.resolve.start import Start, newest_start
from maester.resolve.teacher import (
    TeacherSpec,
    about_the_teacher,
    find_teacher,
    with_pinned_teachers,
    with_weights,
)
from maester.resolve.tokenizer import find_model, unlearnt_tokens
from maester.config import Config
from maester.config.loading import flattened
from maester.config.settings import (
    CheckpointSettings,
    GuardSettings,
    MemorySettings,
    MonitorSettings,
    ObjectiveSettings,
    OptimizerSettings,
    StepSettings,
)
from maester.config.stages import Span, blaming, name_of, spans_of, stage_configs
from maester.config.unused import unused_settings
from maester.data.dataset import Dataset
from maester.resolve.data import open_dataset, open_held_out, stored_settings
from maester.data.spec import DataSpec
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.evaluation.spec import evaluation_of
from maester.job.folder import JobFolder, as_resumed
from maester.job.history import History
from maester.models.layers.base import parameter_specs
from maester.models.registry import CUSTOM, settings_of
from maester.models.spec import ModelSpec
from maester.models.transforms.lora import adapter_warnings, trained_rows
from maester.optimizers.qk_clip import check_qk_clip
from maester.objectives.registry import main_objective
from maester.optimizers.checks import dry_run, refuse_coupled, refuse_unshardable
from maester.optimizers.schedules import warmup_steps
from maester.resolve.batch import global_batch
from maester.parallel.layouts import ParallelDims, check_layout, resolve_dims
from maester.resolve.speed_settings import allocator_warnings, require_torch_support, usable_settings
from maester.parallel.fsdp import needs_fsdp
from maester.parallel.pipeline.stages import check_objective
from maester.resolve.layer_checks import probe_layers
from maester.planning import automatic
from maester.planning.estimate import Estimate
from maester.planning.fit import (
    allocation_warnings,
    machine_for,
    memory_advice,
    memory_warnings,
    with_room_on_the_host,
)
from maester.planning.memory import estimate_memory, fits
from maester.plugin_loader import absolute_plugins, load_plugins
from maester.torch_compat import require_private_apis, untested_version_warnings
from maester.resolve.warnings import (
    tuning_warnings,
    with_possible_export,
)
from maester.resolve.inheritance import rewarm_of, skips_of_the_trunk, with_optimizer
from maester.resolve.omissions import (
    require_a_known_context,
    require_a_sound_length,
    require_starting_weights,
    require_the_same_job,
)
from maester.resolve.spec import RunSpec
from maester.resolve.stages import stage_warnings, start_after, stored_config


def resolve(
    config: Config, world_size: int, device: torch.device | None, damaged: Collection[int] = ()
) -> RunSpec:
    """Of the stage that the job is in. A login node knows no `device`. The checkpoints of the
    `damaged` steps are passed over."""
    return resolve_stages(config, world_size, device, damaged)[0]


def resolve_stages(
    config: Config, world_size: int, device: torch.device | None, damaged: Collection[int] = ()
) -> list[RunSpec]:
    """That, and the stages to come. The cheap checks come first."""
    load_plugins(config.plugins)
    given, config = config, as_resumed(config)
    kept = _changed_names(given, config)
    if len(stage_configs(config)) == 1:
        main_objective(config)
        resolve_dims(config, world_size)
    start, history = newest_start(config, damaged), History(JobFolder.of(config))
    config = with_optimizer(with_pinned_teachers(config, start.resumes), start)
    spans = spans_of(
        config, lambda _, x: global_batch(x, resolve_dims(x, world_size).data), *start.progress
    )
    skips = history.skips if start.resumes else skips_of_the_trunk(start, JobFolder.of(config))
    specs: list[RunSpec] = []
    warnings: dict[str, str] = {}
    for span in spans:
        with blaming(config, span.number):
            spec, estimate, classes = _resolve(span, start, skips, world_size, device)
            if not specs:
                most = estimate_memory(estimate).peak
            elif not fits(estimate) and estimate_memory(estimate).peak > most:
                raise UserError(f"It will probably not fit. {memory_advice(estimate)}")
        prefix = f"{name_of(config, span.number)}: " if specs else ""
        warnings = {each: prefix + each for each in spec.warnings} | warnings
        was = history.period_of(span.first)
        if not specs and (was is None or was.stage == span.number):
            warnings |= {each: each for each in rope_warnings(start, spec.model)}
        specs.append(replace(spec, rewarm=rewarm_of(history, span, spec.step.train_num_steps)))
        start = start_after(spec, classes) if span is not spans[-1] else start
    stored, last = stored_config(config, specs), specs[-1].span.last
    said = [*dict.fromkeys([*specs[0].warnings, *warnings.values()])]
    said += stage_warnings(config, stored, specs)
    return [replace(x, last_step=last, stored=stored, warnings=said, kept=kept) for x in specs]


def _changed_names(before: Config, after: Config) -> list[str]:
    """Leaves out the optimizers, whose rates the job prints in any case, and the model, whose
    unset sizes are never those of a stored config."""
    old, new = (
        flattened(x.model_dump(exclude={"optimizer_groups", "lr", "model"}))
        for x in (before, after)
    )
    return [name for name in new if old.get(name) != new[name]]


def _resolve(
    span: Span, start: Start, skips: dict[int, int], world_size: int, device: torch.device | None
) -> tuple[RunSpec, Estimate, dict[str, str]]:
    """Also gives each parameter's optimizer."""
    main_objective(config := span.config)
    require_private_apis("training")
    if config.enable_memory_snapshot:
        require_private_apis("memory snapshots")
    check_objective(config)
    job, dims = JobFolder.of(config), resolve_dims(config, world_size)
    step = config.part(StepSettings).changed(global_batch_size=global_batch(config, dims.data))

    tokenizer_name, tokenizer, architecture = find_model(config, start)
    require_starting_weights(config, start)
    require_a_known_context(config, start, architecture)
    unlearnt = unlearnt_tokens(config, start, tokenizer_name, tokenizer)
    model_spec = ModelSpec.of(architecture, config, start.model, tokenizer.size, unlearnt)
    model = model_spec.build()
    if lora := model_spec.lora:  # The other rows must stay those of the adapter's base.
        unlearnt = sorted({*unlearnt} & {*trained_rows(lora, architecture.vocab_size)})
    start = replace(start, unlearnt_tokens=tuple(unlearnt))
    check_layout(dims, model, step.seq_len, config.evaluation.is_on)
    unprobed = probe_layers(model_spec, dims, config.evaluation.is_on)
    teacher = _teacher(config, tokenizer, architecture.vocab_size, dims)
    if step.qk_clip_threshold:
        check_qk_clip(model)
    machine = machine_for(config, device)
    step, warnings = usable_settings(step, model, dims, machine.known_card, device, machine.kind)
    require_torch_support(step, model, dims, machine.kind)
    checkpoints, unexported = with_possible_export(config.part(CheckpointSettings), model)
    if dims.tensor > 1 or needs_fsdp(step, dims):
        refuse_unshardable(config.optimizer_groups)

    data_spec = DataSpec.of(config, tokenizer, architecture.vocab_size, step.global_batch)
    start.with_checksums(model_spec)  # Otherwise the data would be blamed for a changed folder.
    data_spec = replace(data_spec, progress=start.progress)
    data, of_data = open_dataset(data_spec, start.saved_data, dims.data)
    require_the_same_job(config, start, data)
    data_spec = data_spec.with_settings(**data.settings())
    step = step.changed(train_num_steps=last_step(step, data, start, skips))
    require_a_sound_length(config, start, data, step)
    parameters, specs = dict(model.named_parameters()), parameter_specs(model)
    classes = dry_run(parameters, config, step.train_num_steps, specs)
    if dims.pipeline > 1:
        refuse_coupled(config.optimizer_groups)
    estimate = automatic.decided(Estimate.of(config, step, model, dims, machine, span.earlier))
    if device and "checkpoint_async" not in config.model_fields_set:
        estimate = with_room_on_the_host(estimate)
        checkpoints = (
            checkpoints.changed(checkpoint_async=estimate.saves_async)
            if config.enable_checkpoint
            else checkpoints
        )
    check_restart(job, start, model_spec, step.train_num_steps, classes)
    position, of_position = start.position_in(data)
    held_out, of_held_out = open_held_out(data_spec, config.eval_num_batches, data.files)
    model_spec = start.with_checksums(model_spec, [data, *held_out])
    start = start.with_weights_for(model_spec).with_tokenizer(tokenizer_name, tokenizer)
    evaluation = None
    if config.evaluation.is_on:
        sources = [each.name for each in held_out]
        evaluation = evaluation_of(config, data.tokenizer, architecture, start.generation, sources)
        evaluation.check(from_here=device is not None)

    is_inherited = start.architecture and "flavor" not in config.model_fields_set
    decided: dict[str, Any] = {
        "dump_dir": str(job.root.parent),
        "job_name": job.root.name,
        "plugins": absolute_plugins(config.plugins),
        "flavor": CUSTOM if is_inherited else config.flavor,
        "tokenizer_name": tokenizer_name,
        "forced_load_path": start.name,
        "global_batch_size": step.global_batch,
        "gradient_accumulation_steps": estimate.microbatches,
        "train_num_steps": step.train_num_steps,
        "model_weights_only": checkpoints.model_weights_only,
        "checkpoint_async": checkpoints.checkpoint_async,
        **model_spec.settings(),
        "evaluation": evaluation.settings if evaluation else config.evaluation,
        **settings_of(architecture),
        # BOS and EOS may be a checkpoint's, which the config would not show.
        **stored_settings(data_spec, data, with_delimiters=bool(start.checkpoint and start.name)),
    }
    if config.warmup_ratio is None and config.scheduler.startswith("linear_warmup"):
        decided["warmup_steps"] = warmup_steps(config, step.train_num_steps)
    config_now = config.changed(**decided)
    span = replace(span, last=step.train_num_steps) if step.num_epochs else span
    spec = RunSpec(
        job=job,
        seed=config.seed,
        model=model_spec,
        start=start.without_position(),
        dims=dims,
        step=estimate.step,
        objective=config.part(ObjectiveSettings),
        teacher=teacher,
        optimizers=config.part(OptimizerSettings),
        data=data,
        position=position,
        held_out=held_out,
        eval_interval=config.eval_interval,
        evaluation=evaluation,
        checkpoints=checkpoints,
        guards=config.part(GuardSettings),
        limits=config.part(MemorySettings),
        monitor=config.part(MonitorSettings),
        span=span,
        last_step=span.last,
        skips=skips,
        config=config_now,
        stored=config_now,
        warnings=[
            *untested_version_warnings(),
            *unused_settings(config.changed(**settings_of(architecture))),
            *warnings,
            *unprobed,
            *unexported,
            *tokenizer_warnings(architecture, tokenizer.exported),
            *(allocator_warnings(config, device) if device else []),
            *architecture.warnings(),
            *adapter_warnings(model, model_spec.lora),
            *tuning_warnings(config, start, model),
            *of_data,
            *of_position,
            *of_held_out,
            *memory_warnings(estimate),
            *(allocation_warnings(estimate) if device else []),
        ],
    )
    return spec, estimate, classes


def _teacher(
    config: Config, tokenizer: Tokenizer, vocab_size: int, dims: ParallelDims
) -> TeacherSpec | None:
    if config.distillation and config.objective != ObjectiveSettings().objective:
        raise UserError("[distillation] is an objective. Remove it, or the setting objective.")
    if teacher := find_teacher(config):
        with about_the_teacher():
            model = teacher.model.build()
            check_layout(dims.used_by(model), model, config.seq_len)
            probe_layers(teacher.model, dims, infers=False)
    return teacher and with_weights(teacher, tokenizer, vocab_size)


def last_step(step: StepSettings, data: Dataset, start: Start, skips: dict[int, int]) -> int:
    """`train_num_steps`, or what `num_epochs` comes to."""
    if step.num_epochs is None:
        return step.train_num_steps
    if "train_num_steps" in step.model_fields_set:
        raise UserError("num_epochs and train_num_steps are both set. Remove one of them.")
    (done, trained), position = start.progress, start.position_in(data)[0]
    skipped = sum(tokens for at, tokens in skips.items() if at <= done) // step.seq_len
    position = replace(position, samples=max(0, position.samples - skipped))
    left = data.tokens_left(step.num_epochs, position, trained)
    return done + max(0, math.ceil(left / (step.global_batch * step.seq_len)))
