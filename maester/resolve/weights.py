"""Finding and checking a trained model that is only run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from maester.checkpoint.state import stored_tokenizer
from maester.checkpoint.store import require_valid
from maester.config import Config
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
from maester.job.folder import JobFolder, find_checkpoints
from maester.job.history import History
from maester.models.registry import describe
from maester.models.spec import ModelSpec, parameter_shapes
from maester.parallel.layouts import check_layout, for_ranks, resolve_dims
from maester.resolve.batch import guess_global_batch
from maester.resolve.data import data_spec_of, open_held_out
from maester.resolve.layer_checks import probe_layers
from maester.resolve.model import model_spec_of, speech_differences
from maester.resolve.speed_settings import require_torch_support, usable_settings
from maester.resolve.start import Start, find_start, newest_start
from maester.resolve.tokenizer import find_model
from maester.torch_compat import untested_version_warnings

Overrides = Mapping[str, Any]
"""Those of the command line. They win over a stage's settings."""


@dataclass(frozen=True)
class WeightsSpec:
    step: StepSettings
    dims: ParallelDims
    model: ModelSpec
    start: Start
    held_out: Sequence[HeldOut]
    evaluation: EvaluationSpec
    warnings: list[str]


def find_weights(config: Config, world: World, overrides: Overrides) -> WeightsSpec:
    load_same_code(world, config.plugins)
    return world.from_rank0(partial(resolve_weights, config, overrides, world.size, world.device))


def resolve_weights(
    config: Config, overrides: Overrides, world_size: int, device: torch.device
) -> WeightsSpec:
    job, start = JobFolder.of(config), _find_start(config, "forced_load_path" in overrides)
    stage = 0
    if (
        start.state
        and start.checkpoint
        and start.checkpoint.resolve().is_relative_to(job.checkpoints.resolve())
    ):
        stage = period.stage if (period := History(job).period_of(start.state.step)) else 0
    if config.stages:
        own = {key: value for key, value in overrides.items() if not key.startswith("stages")}
        config = overridden(config_of_stage(config, stage), own)
    if start.resumes and start.state and "seq_len" not in config.model_fields_set:
        config = config.changed(seq_len=start.state.seq_len)
    if not (config.dataset.eval_dirs or config.evaluation.is_on):
        raise UserError("There is nothing to evaluate. Set dataset.eval_dirs or evaluation.tasks.")

    if start.model and (speech := start.model.speech):
        given = config.speech.model_dump(exclude_unset=True) if config.speech else {}
        config = config.changed(speech=speech.changed(**given))
    name, tokenizer, architecture = find_model(config, start)
    start = start.with_tokenizer(name, tokenizer)
    model = model_spec_of(architecture, config, start.model)
    if start.resumes and start.state:
        stored = start.state.model
        if changed := speech_differences(model, stored):
            raise UserError(f"{start.checkpoint} has another input adapter: {describe(changed)}.")
        model = replace(model, architecture=stored.architecture, lora=stored.lora)
        typed = {key.split(".")[1] for key in overrides if key.startswith("model.")}
        typed |= config.model.model_fields_set if "model" in overrides else set()
        sizes = model.architecture.changed(**{key: getattr(architecture, key) for key in typed})
        if parameter_shapes(sizes) != parameter_shapes(model.architecture):
            raise UserError(f"{start.checkpoint} has other sizes than the command line's.")
        model = replace(model, architecture=sizes)
    dims = resolve_dims(config := for_ranks(config, world_size, overrides), world_size)
    check_layout(dims, decoder := model.build(), config.seq_len, config.evaluation.is_on)
    warnings = untested_version_warnings() + probe_layers(model, dims, config.evaluation.is_on)
    step = config.part(StepSettings).changed(qk_clip_threshold=None)
    step = step if config.dataset.eval_dirs else step.changed(compile=False)  # Only that would be.
    step, _ = usable_settings(step, decoder, dims, card_of(device), device, device.type)
    require_torch_support(step, decoder, dims, device.type)
    batch, guessed = guess_global_batch(config, stage)
    data = data_spec_of(config, tokenizer, model.architecture.vocab_size, batch)
    held_out, of_held_out = open_held_out(data, config.eval_num_batches, [])
    model = start.with_checksums(model, held_out) if held_out else model
    warnings += of_held_out + (guessed if config.eval_num_batches else [])
    evaluation = _evaluation(config, start, tokenizer, model, held_out)
    start = start.with_weights_for(model).without_position()
    return WeightsSpec(step, dims, model, start, held_out, evaluation, warnings)


def _find_start(config: Config, is_named: bool) -> Start:
    """The job's newest checkpoint, unless `forced_load_path` is meant to name others."""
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
    """With the tokenizer as the weights' export has it, or as they came with it."""
    if start.checkpoint and start.state:
        own = stored_tokenizer(start.checkpoint, start.state)
        if own.vocabulary_digest != tokenizer.vocabulary_digest:
            raise UserError(f"{start.checkpoint} has another tokenizer. Remove tokenizer_name.")
        tokenizer = own
    sources = [each.name for each in held_out]
    config = config.changed(seq_len=start.state.seq_len if start.state else 1)  # As trained.
    found = evaluation_of(config, tokenizer, model.architecture, start.generation, sources)
    if not start.checkpoint and config.evaluation.is_on:
        prompter = replace(found.prompter, files=exported_files(tokenizer.files, None))
        prompter = replace(prompter, is_chat_model=prompter.stops_at_its_templates_end())
        found = replace(found, prompter=prompter)
    found.prompts()
    return found
