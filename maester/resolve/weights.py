"""Finding and checking a trained model that is only run, as by `maester eval` and `generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from maester.checkpoint.fetching import fetch_weights
from maester.checkpoint.state import State, stored_tokenizer
from maester.checkpoint.store import require_valid
from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.loading import overridden
from maester.config.settings import StepSettings
from maester.config.stages import config_of_stage
from maester.data.dataset import HeldOut
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.export import exported_files
from maester.distributed.dims import ParallelDims
from maester.distributed.hosts import load_same_code
from maester.distributed.world import World
from maester.errors import UserError
from maester.evaluation.spec import EvaluationSpec, evaluation_of
from maester.hardware.detection import card_of
from maester.job.folder import JobFolder, fetched_weights, find_checkpoints
from maester.job.history import History
from maester.models.registry import describe
from maester.models.spec import ModelSpec, parameter_layouts
from maester.objectives.base import Needs, NextToken, Objective
from maester.objectives.registry import needs_of, objective_of
from maester.parallel.layouts import check_layout, for_ranks, resolve_dims
from maester.resolve.batch import guess_global_batch
from maester.resolve.data import data_spec_of, open_held_out
from maester.resolve.layer_checks import check_plugin_layers
from maester.resolve.model import model_spec_of, speech_differences
from maester.resolve.speed_settings import require_torch_support, usable_settings
from maester.resolve.start import Start, find_start, newest_start
from maester.resolve.tokenizer import find_model
from maester.torch_compat import untested_version_warnings
from maester.urls import is_url

Overrides = Mapping[str, Any]
"""These are the command line's settings, which win over a stage's."""


@dataclass(frozen=True)
class WeightsSpec:
    """Has all that the ranks need to run a trained model, as a `RunSpec` has to train one."""

    step: StepSettings
    dims: ParallelDims
    model: ModelSpec
    objective: Objective
    """This measures the held-out data."""
    start: Start
    held_out: Sequence[HeldOut]
    evaluation: EvaluationSpec
    warnings: list[str]


def find_weights(config: Config, world: World, overrides: Overrides) -> WeightsSpec:
    """Resolves on rank 0, and returns the same result on all ranks."""
    load_same_code(world, config.plugins)
    return world.from_rank0(partial(resolve_weights, config, overrides, world.size, world.device))


def resolve_weights(
    config: Config, overrides: Overrides, world_size: int, device: torch.device
) -> WeightsSpec:
    start = _find_start(config, is_named="forced_load_path" in overrides)
    stage = _stage_that_saved(start, JobFolder.of(config))
    if config.stages:
        plain = {key: value for key, value in overrides.items() if not key.startswith("stages")}
        config = overridden(config_of_stage(config, stage), plain)
    if start.resumes and start.state and "seq_len" not in config.model_fields_set:
        config = config.changed(seq_len=start.state.seq_len)
    if not (config.dataset.eval_dirs or config.evaluation.is_on):
        raise UserError("There is nothing to evaluate. Set dataset.eval_dirs or evaluation.tasks.")

    # The model and its tokenizer.
    if start.model and (speech := start.model.speech):
        given = config.speech.model_dump(exclude_unset=True) if config.speech else {}
        config = config.changed(speech=speech.changed(**given))
    tokenizer_name, tokenizer, architecture = find_model(config, start)
    start = start.with_tokenizer(tokenizer_name, tokenizer)
    model = model_spec_of(architecture, config, start.model)
    if start.resumes and start.state:
        typed = _typed_model_settings(config, overrides, architecture)
        model = _as_stored(model, start.state, typed, start.checkpoint)

    # The layout, and the settings of a forward pass.
    config = for_ranks(config, world_size, overrides)
    dims = resolve_dims(config, world_size)
    decoder = model.build()
    check_layout(dims, decoder, config.seq_len, config.evaluation.is_on)
    warnings = untested_version_warnings() + check_plugin_layers(
        model, dims, config.evaluation.is_on
    )
    step = config.part(StepSettings).changed(qk_clip_threshold=None)
    if not config.dataset.eval_dirs:  # Tasks and prompts never run compiled.
        step = step.changed(compile=False)
    step, _ = usable_settings(step, decoder, dims, card_of(device), device, device.type)
    require_torch_support(step, decoder, dims, device.type)

    # What is measured.
    batch, batch_warnings = guess_global_batch(config, stage)
    data = data_spec_of(config, tokenizer, model.architecture.vocab_size, batch)
    held_out, held_out_warnings = open_held_out(data, config.eval_num_batches, [])
    if held_out:
        model = start.with_checksums(model, held_out)
    warnings += held_out_warnings
    if held_out and model.has_reference and not start.has_reference:
        warnings.append(
            f"{start.checkpoint or start.name} holds no reference, so these weights are compared "
            "with themselves. Only the perplexity and the bits per byte tell anything."
        )
    if config.eval_num_batches:
        warnings += batch_warnings
    evaluation = _evaluation(config, start, tokenizer, model, held_out)
    return WeightsSpec(
        step=step,
        dims=dims,
        model=model if held_out else replace(model, has_reference=False),
        objective=objective_of(config)[1] if needs_of(config) != Needs() else NextToken(),
        start=start.with_weights_for(model).without_position(),
        held_out=held_out,
        evaluation=evaluation,
        warnings=warnings,
    )


def _stage_that_saved(start: Start, job: JobFolder) -> int:
    """Returns the number of the stage that saved the checkpoint, or 0 if it is not the job's."""
    if not (start.state and start.checkpoint):
        return 0
    if not start.checkpoint.resolve().is_relative_to(job.checkpoints.resolve()):
        return 0
    period = History(job).period_of(start.state.step)
    return period.stage if period else 0


def _typed_model_settings(
    config: Config, overrides: Overrides, architecture: Architecture
) -> dict[str, Any]:
    """Returns the settings of `[model]` that were given on the command line."""
    names = {key.split(".")[1] for key in overrides if key.startswith("model.")}
    if "model" in overrides:
        names |= config.model.model_fields_set
    return {name: getattr(architecture, name) for name in names}


def _as_stored(
    model: ModelSpec, state: State, typed: dict[str, Any], checkpoint: Path | None
) -> ModelSpec:
    """Takes the checkpoint's own model. The `typed` settings may change it, but not its shapes."""
    stored = state.model
    if changed := speech_differences(model, stored):
        raise UserError(f"{checkpoint} has another input adapter: {describe(changed)}.")
    architecture = stored.architecture.changed(**typed)
    if parameter_layouts(architecture) != parameter_layouts(stored.architecture):
        raise UserError(f"{checkpoint} has other sizes than the command line's.")
    return replace(model, architecture=architecture, lora=stored.lora)


def _find_start(config: Config, is_named: bool) -> Start:
    """Returns the job's newest checkpoint, unless `forced_load_path` is meant to name others.

    It is if the command line gives it, or if it points into the job's own checkpoints.
    """
    if is_named and is_url(url := config.forced_load_path or ""):
        config = config.changed(forced_load_path=str(fetch_weights(url, fetched_weights(config))))
    job, path = JobFolder.of(config), Path(config.forced_load_path or "")
    is_named |= path.resolve().is_relative_to(job.checkpoints.resolve()) and path.exists()
    if is_named and config.forced_load_path:
        checkpoint = next(reversed(find_checkpoints(path.absolute())), None)
        if checkpoint:
            require_valid(checkpoint, tensors=False)
        return find_start(config.changed(forced_load_parts=["model"]), checkpoint)
    start = newest_start(config)
    if not (start.checkpoint or start.name):
        raise UserError(
            f"The job {job.root} has no checkpoint. Train it first, or set forced_load_path."
        )
    return start


def _evaluation(
    config: Config,
    start: Start,
    tokenizer: Tokenizer,
    model: ModelSpec,
    held_out: Sequence[HeldOut],
) -> EvaluationSpec:
    """Sets up tasks and prompts with the tokenizer that the weights export, or came with."""
    if start.checkpoint and start.state:
        stored = stored_tokenizer(start.checkpoint, start.state)
        if stored.vocabulary_digest != tokenizer.vocabulary_digest:
            raise UserError(f"{start.checkpoint} has another tokenizer. Remove tokenizer_name.")
        tokenizer = stored
    sources = [each.name for each in held_out]
    # The context that the model may use follows from how it was trained, not from this config.
    config = config.changed(seq_len=start.state.seq_len if start.state else 1)
    evaluation = evaluation_of(config, tokenizer, model.architecture, start.generation, sources)
    if not start.checkpoint and config.evaluation.is_on:
        prompter = replace(evaluation.prompter, files=exported_files(tokenizer.files, None))
        prompter = replace(prompter, is_chat_model=prompter.stops_at_its_templates_end())
        evaluation = replace(evaluation, prompter=prompter)
    evaluation.prompts()  # This refuses a prompt that cannot be used.
    return evaluation
