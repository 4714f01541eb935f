"""The one pass from a `Config` to the `RunSpec` of each stage that a job has left.

Within a stage the cheap checks come first, so that a mistake shows before the data is opened.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from maester.checkpoint.mirror import stored_mirror
from maester.config import Config
from maester.config.architecture import BACKEND
from maester.config.loading import flattened
from maester.config.settings import CheckpointSettings, StepSettings
from maester.config.stages import (
    Span,
    blaming,
    name_of,
    require_one_length,
    spans_of,
    stage_configs,
)
from maester.config.unused import unused_settings
from maester.data.dataset import Dataset, Position
from maester.data.tokenizer import Tokenizer
from maester.distributed.dims import ParallelDims
from maester.distributed.world import World
from maester.errors import UserError
from maester.evaluation.spec import evaluation_of
from maester.hf.export import tokenizer_warnings
from maester.job.folder import JobFolder, as_resumed
from maester.job.history import History
from maester.models.decoder import Decoder
from maester.models.layers.base import parameter_specs
from maester.models.registry import CUSTOM, settings_of
from maester.models.spec import ModelSpec
from maester.models.transforms.lora import adapter_warnings, trained_rows
from maester.objectives.registry import objective_of
from maester.optimizers.checks import dry_run, refuse_coupled, refuse_unshardable
from maester.optimizers.qk_clip import check_qk_clip
from maester.optimizers.schedules import decided_schedule
from maester.parallel.fsdp import needs_fsdp
from maester.parallel.layouts import check_layout, resolve_dims
from maester.planning import automatic
from maester.planning.estimate import Estimate, Machine
from maester.planning.fit import (
    allocation_warnings,
    machine_for,
    memory_advice,
    memory_warnings,
    with_room_on_the_host,
)
from maester.planning.memory import estimate_memory, fits
from maester.plugin_loader import absolute_plugins, load_plugins
from maester.resolve import omissions
from maester.resolve.backend import backend_settings
from maester.resolve.batch import global_batch
from maester.resolve.data import (
    data_spec_of,
    open_dataset,
    open_held_out,
    stored_settings,
    with_hub_commits,
)
from maester.resolve.frozen_model import checked_frozen_model, reference_of, with_pinned_teachers
from maester.resolve.inheritance import rewarm_of, skips_of_the_trunk, with_optimizer
from maester.resolve.layer_checks import check_plugin_layers
from maester.resolve.model import model_spec_of
from maester.resolve.optimizers import with_recipe
from maester.resolve.resume import check_restart, require_a_kept_reference, rope_warnings
from maester.resolve.spec import JobSpec, RunSpec
from maester.resolve.speed_settings import (
    allocator_warnings,
    require_torch_support,
    usable_settings,
)
from maester.resolve.stages import stage_warnings, start_after, stored_config
from maester.resolve.start import Start, newest_start
from maester.resolve.tokenizer import find_model, unlearnt_tokens
from maester.resolve.warnings import extension_warnings, tuning_warnings, with_possible_export
from maester.torch_compat import require_private_apis, untested_version_warnings


@dataclass(frozen=True)
class _Job:
    """Holds what is the same for all of a job's stages."""

    folder: JobFolder
    history: History
    skips: dict[int, int]
    last_step: int
    ranks: int
    device: torch.device | None


def resolve(config: Config, ranks: int, device: torch.device | None) -> RunSpec:
    """Returns the spec of the stage that the job is in."""
    return resolve_job(config, ranks, device).current


def resolve_on_all_ranks(
    config: Config, world: World, damaged: Collection[int] = (), job_id: str | None = None
) -> JobSpec:
    """Resolves the job on rank 0. Each rank gets the current stage, with its share of the
    position."""
    positions: list[Position] = []

    def without_position() -> JobSpec:
        job = resolve_job(config, world.size, world.device, damaged, job_id)
        dims = job.current.dims
        shares = job.current.position.shares(dims.dp)
        # Ranks are ordered by pp, dp, cp and tp, and all with one dp index read the same data.
        of_one_pipeline_rank = [share for share in shares for _ in range(dims.cp * dims.tp)]
        positions.extend(of_one_pipeline_rank * dims.pp)
        return replace(job, stages=[replace(job.current, position=Position())])

    job = world.from_rank0(without_position)
    return replace(job, stages=[replace(job.current, position=world.scatter(positions))])


def resolve_job(
    given: Config,
    ranks: int,
    device: torch.device | None,
    damaged: Collection[int] = (),
    job_id: str | None = None,
) -> JobSpec:
    """Checks the stage that the job is in and those to come, and decides what is unset.

    A login node knows no `device`. The checkpoints of the `damaged` steps are passed over.
    """
    load_plugins(given.plugins)
    require_one_length(given)
    config = as_resumed(given)
    kept = _changed_names(given, config)
    if len(stage_configs(config)) == 1:  # These mistakes need not wait for a download.
        objective_of(config)
        resolve_dims(config, ranks)
    start = newest_start(config, damaged)
    config = with_optimizer(with_pinned_teachers(config, start.resumes), start)
    config = with_hub_commits(config)

    def batch_of(_: int, stage_config: Config) -> int:
        return global_batch(stage_config, resolve_dims(stage_config, ranks).dp)

    spans = spans_of(config, batch_of, *start.progress)
    if config.stages:  # They share the recipe of the whole run, and may change its values.
        _, _, architecture = find_model(spans[0].config, start)
        config = with_recipe(config, architecture, spans[-1].last)
        spans = spans_of(config, batch_of, *start.progress)
    folder = replace(JobFolder.of(config), id=job_id)
    history = History(folder)
    skips = history.skips if start.resumes else skips_of_the_trunk(start, folder)
    job = _Job(folder, history, skips, last_step=spans[-1].last, ranks=ranks, device=device)

    stages: list[RunSpec] = []
    warnings: dict[str, str] = {}  # Each is said once, with the first stage that has it.
    for span in spans:
        with blaming(config, span.number):
            spec, estimate, optimizer_classes = _resolve_stage(span, start, job)
            if not stages:
                first_peak = estimate_memory(estimate).peak
            elif not fits(estimate) and estimate_memory(estimate).peak > first_peak:
                raise UserError(f"It will probably not fit. {memory_advice(estimate)}")
        prefix = f"{name_of(config, span.number)}: " if stages else ""
        for warning in spec.warnings:
            warnings.setdefault(warning, prefix + warning)
        stages.append(spec)
        if span is not spans[-1]:
            start = start_after(spec, optimizer_classes)
    stored = stored_config(config, stages)
    all_warnings = [*warnings.values(), *stage_warnings(config, stored, stages)]
    return JobSpec(stages, given=given, stored=stored, kept=kept, warnings=all_warnings)


def _changed_names(before: Config, after: Config) -> list[str]:
    """Returns the dotted names of the settings in which two configs differ.

    It leaves out the optimizers and the decay, which the job prints in any case, and the model,
    whose unset sizes are never those of a stored config.
    """
    decay = {"scheduler", "cooldown_steps", "cooldown_ratio", "min_lr_ratio"}
    left_out = {"optimizer_groups", "lr", *decay, "model"}
    old, new = (flattened(each.model_dump(exclude=left_out)) for each in (before, after))
    return [name for name in new if old.get(name) != new[name]]


def _resolve_stage(span: Span, start: Start, job: _Job) -> tuple[RunSpec, Estimate, dict[str, str]]:
    """Returns a stage's spec, its estimate, and each parameter's optimizer class."""
    config = span.config
    objective_of(config)
    require_private_apis("training")
    if config.enable_memory_snapshot:
        require_private_apis("memory snapshots")
    dims = resolve_dims(config, job.ranks)
    step = config.part(StepSettings).changed(global_batch_size=global_batch(config, dims.dp))

    # The model, and how it runs on these ranks.
    tokenizer_name, tokenizer, model_spec, start = _resolve_model(config, start)
    architecture = model_spec.architecture
    model = model_spec.build()
    check_layout(dims, model, step.seq_len, config.evaluation.is_on)
    layer_warnings = check_plugin_layers(model_spec, dims, config.evaluation.is_on)
    frozen = checked_frozen_model(config, tokenizer, architecture.vocab_size, dims)
    frozen = frozen or reference_of(model_spec)
    machine = machine_for(config, job.device)
    teacher_warnings: list[str] = []
    if frozen and frozen.model.architecture.model_name == BACKEND:
        step, teacher_warnings = backend_settings(step, frozen.model.build())
    step, speed_warnings = _usable_step(config, step, model, dims, machine, job.device)
    checkpoints, export_warnings = with_possible_export(config.part(CheckpointSettings), model)

    # The data, and the run's length.
    start.with_checksums(model_spec)  # Otherwise the data would be blamed for a changed codec.
    require_a_kept_reference(config, start, model_spec)
    data_spec = data_spec_of(config, tokenizer, architecture.vocab_size, step.global_batch)
    data_spec = replace(data_spec, progress=start.progress)
    data, data_warnings = open_dataset(data_spec, start.saved_data, dims.dp)
    omissions.require_the_same_job(config, start, data)
    data_spec = data_spec.with_settings(**data.settings())
    step = step.changed(train_num_steps=last_step(step, data, start, job.skips))
    omissions.require_a_sound_length(config, start, data, step)

    # The optimizers, and the settings that follow from the memory that is left.
    config = with_recipe(config, architecture, step.train_num_steps)
    parameters = dict(model.named_parameters())
    optimizer_classes = dry_run(parameters, config, step.train_num_steps, parameter_specs(model))
    if dims.pp > 1:
        refuse_coupled(config.optimizer_groups)
    estimate = automatic.decided(
        Estimate.of(
            config, step, model, dims, machine, span.earlier, frozen.model if frozen else None
        )
    )
    if job.device and estimate.saves_async and "checkpoint_async" not in config.model_fields_set:
        estimate = with_room_on_the_host(estimate)
        checkpoints = checkpoints.changed(checkpoint_async=estimate.saves_async)

    # Where the job goes on from, and what it measures.
    check_restart(job.folder, start, model_spec, step.train_num_steps, optimizer_classes)
    position, position_warnings = start.position_in(data)
    held_out, held_out_warnings = open_held_out(data_spec, config.eval_num_batches, data.files)
    model_spec = start.with_checksums(model_spec, [data, *held_out])
    start = start.with_weights_for(model_spec).with_tokenizer(tokenizer_name, tokenizer)
    evaluation = None
    if config.evaluation.is_on:
        sources = [each.name for each in held_out]
        evaluation = evaluation_of(config, data.tokenizer, architecture, start.generation, sources)
        evaluation.check(from_here=job.device is not None)

    decided = config.changed(
        **_decided_places(config, job.folder, start, tokenizer_name),
        **_decided_model(config, start, model_spec),
        **_decided_step(step, estimate),
        **decided_schedule(config, step.train_num_steps, done=span.first - 1),
        # BOS and EOS may be a checkpoint's, which the config would not show.
        **stored_settings(
            config, data_spec, data, with_delimiters=bool(start.checkpoint and start.name)
        ),
        model_weights_only=checkpoints.model_weights_only,
        checkpoint_async=checkpoints.checkpoint_async,
        evaluation=evaluation.settings if evaluation else config.evaluation,
    )
    earlier_period = job.history.period_of(span.first)
    begins_a_stage = earlier_period is not None and earlier_period.stage != span.number
    warnings = [
        *untested_version_warnings(),
        *unused_settings(config.changed(**settings_of(architecture))),
        *teacher_warnings,
        *speed_warnings,
        *layer_warnings,
        *export_warnings,
        *tokenizer_warnings(architecture, tokenizer.exported),
        *(allocator_warnings(config, job.device) if job.device else []),
        *architecture.warnings(),
        *adapter_warnings(model, model_spec.lora),
        *tuning_warnings(config, start, model),
        *extension_warnings(decided, job.history, architecture),
        *data_warnings,
        *position_warnings,
        *held_out_warnings,
        *memory_warnings(estimate),
        *(allocation_warnings(estimate) if job.device else []),
        *([] if begins_a_stage or start.is_foreseen else rope_warnings(start, model_spec)),
    ]
    spec = RunSpec(
        job=job.folder,
        config=decided,
        span=replace(span, last=step.train_num_steps) if step.num_epochs else span,
        last_step=step.train_num_steps if step.num_epochs else job.last_step,
        start=start.without_position(),
        model=model_spec,
        frozen=frozen,
        dims=dims,
        step=estimate.step,
        rewarm=rewarm_of(job.history, span, step.train_num_steps),
        data=data,
        position=position,
        skips=job.skips,
        held_out=held_out,
        evaluation=evaluation,
        warnings=[*dict.fromkeys(warnings)],
    )
    return spec, estimate, optimizer_classes


def _resolve_model(config: Config, start: Start) -> tuple[str, Tokenizer, ModelSpec, Start]:
    """Returns the tokenizer with its name, the model, and the start with its unlearnt tokens."""
    tokenizer_name, tokenizer, architecture = find_model(config, start)
    omissions.require_starting_weights(config, start)
    omissions.require_a_known_context(config, start, architecture)
    unlearnt = unlearnt_tokens(config, start, tokenizer_name, tokenizer)
    model = model_spec_of(architecture, config, start.model, tokenizer.size, unlearnt)
    if model.lora:  # The other rows must stay those of the adapter's base.
        unlearnt = sorted({*unlearnt} & {*trained_rows(model.lora, architecture.vocab_size)})
    return tokenizer_name, tokenizer, model, replace(start, unlearnt_tokens=tuple(unlearnt))


def _usable_step(
    config: Config,
    step: StepSettings,
    model: Decoder,
    dims: ParallelDims,
    machine: Machine,
    device: torch.device | None,
) -> tuple[StepSettings, list[str]]:
    """Turns off the speed features that cannot apply, with warnings, and refuses the others."""
    if config.mup_log_coord_check and model.architecture.model_name == BACKEND:
        raise UserError(f'mup_log_coord_check does not work with model_name = "{BACKEND}".')
    step, warnings = usable_settings(step, model, dims, machine.known_card, device, machine.kind)
    if step.qk_clip_threshold:
        check_qk_clip(model)
    require_torch_support(step, model, dims, machine.kind)
    if dims.tp > 1 or needs_fsdp(step, dims):
        refuse_unshardable(config.optimizer_groups)
    return step, warnings


def _decided_places(
    config: Config, folder: JobFolder, start: Start, tokenizer_name: str
) -> dict[str, Any]:
    """Returns the job's paths as absolute ones, so that its stored config works from any folder."""
    return {
        "dump_dir": str(folder.root.parent),
        "job_name": folder.root.name,
        "checkpoint_mirror": stored_mirror(config),
        "plugins": absolute_plugins(config.plugins),
        "tokenizer_name": tokenizer_name,
        "forced_load_path": start.name,
    }


def _decided_model(config: Config, start: Start, model: ModelSpec) -> dict[str, Any]:
    is_inherited = start.architecture and "flavor" not in config.model_fields_set
    is_inherited = is_inherited or model.architecture.model_name == BACKEND
    return settings_of(model.architecture) | {
        "flavor": CUSTOM if is_inherited else config.flavor,
        "lora": model.lora,
        "speech": model.speech,
    }


def _decided_step(step: StepSettings, estimate: Estimate) -> dict[str, Any]:
    return {
        "global_batch_size": step.global_batch,
        "gradient_accumulation_steps": estimate.microbatches,
        "train_num_steps": step.train_num_steps,
    }


def last_step(step: StepSettings, data: Dataset, start: Start, skips: dict[int, int]) -> int:
    """Returns `train_num_steps`, or the step that `num_epochs` comes to."""
    if step.num_epochs is None:
        return step.train_num_steps
    steps_done, tokens_done = start.progress
    position, _ = start.position_in(data)
    skipped = sum(tokens for at, tokens in skips.items() if at <= steps_done) // step.seq_len
    position = replace(position, samples=max(0, position.samples - skipped))
    left = data.tokens_left(step.num_epochs, position, tokens_done)
    return steps_done + max(0, math.ceil(left / (step.global_batch * step.seq_len)))


def estimate_of(spec: RunSpec, device: torch.device) -> Estimate:
    return spec.estimate_on(machine_for(spec.config, device))
