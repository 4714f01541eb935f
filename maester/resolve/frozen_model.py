"""Finds the frozen model of an objective, such as a teacher, and checks that it suits the job."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from maester.checkpoint.fetching import fetch_weights, place_of, url_of
from maester.config import Config
from maester.config.loading import load_config
from maester.config.settings import Stage, StepSettings
from maester.config.stages import stage_configs
from maester.data.tokenizer import Tokenizer
from maester.distributed.dims import ParallelDims
from maester.errors import UserError
from maester.files import absolute_if_local
from maester.job.folder import JobFolder, fetched_weights, find_checkpoints, is_job_folder
from maester.models.spec import ModelSpec
from maester.objectives.distillation import Distillation
from maester.objectives.registry import objective_of
from maester.parallel.layouts import check_layout, dims_used_by
from maester.parallel.pipeline.stages import check_pipeline
from maester.resolve.layer_checks import check_plugin_layers
from maester.resolve.start import Start, find_start
from maester.resolve.tokenizer import keeps_ids
from maester.urls import is_url


@dataclass(frozen=True)
class FrozenModelSpec:
    model: ModelSpec
    start: Start
    setting: str = "distillation.teacher"
    """Errors about the model begin with the name of this setting."""
    is_reference: bool = False
    """It is a copy of the job's own starting weights, and has no `start` of its own."""


def reference_of(model: ModelSpec) -> FrozenModelSpec | None:
    """Returns the frozen copy of the job's model, if the objective needs one as its reference."""
    reference = model.reference
    return FrozenModelSpec(reference, Start(), is_reference=True) if reference else None


def with_pinned_teachers(config: Config, resumes: bool) -> Config:
    """Replaces each teacher that is a job folder by one checkpoint, as that job may train on.

    That is its newest checkpoint, or at a resume the one that this job has used so far.
    """

    def used_so_far() -> list[str]:
        saved = JobFolder.of(config).saved_config() if resumes else None
        tables = [each.distillation for each in stage_configs(saved)] if saved else []
        return [each.teacher for each in tables if each]

    def pinned(name: str) -> str:
        if (url := url_of(name)) and not Path(name).exists():  # A purge has taken the copy.
            name = url
        if is_url(name):
            urls = filter(None, map(url_of, used_so_far()))
            name = next((each for each in urls if each.startswith(f"{name}/")), name)
            copy = place_of(name, cache := fetched_weights(config))
            name = str(copy if resumes and copy.exists() else fetch_weights(name, cache))
        if not is_job_folder(folder := Path(name).resolve()):
            return absolute_if_local(name)
        theirs = JobFolder.of(load_config(folder)).checkpoints
        used = [each for each in used_so_far() if Path(each).parent == theirs]
        with blaming_setting(Distillation.frozen_setting):
            return used[0] if used else str(find_checkpoints(folder)[-1])

    def in_stage(stage: Stage) -> Stage:
        table = stage.as_table()
        own = table.get("distillation")
        if not isinstance(own, dict) or "teacher" not in own:
            return stage
        return Stage(**table | {"distillation": own | {"teacher": pinned(str(own["teacher"]))}})

    if own := config.distillation:
        config = config.changed(distillation=own.changed(teacher=pinned(own.teacher)))
    stages = list(map(in_stage, config.stages))
    return config if stages == config.stages else config.changed(stages=stages)


def names_of_starting_weights(config: Config) -> list[str]:
    """Lists the job's `forced_load_path`, and the frozen model of each of its stages."""
    frozen = (objective_of(stage)[1].frozen_weights for stage in stage_configs(config))
    return [name for name in (config.forced_load_path, *frozen) if name]


def _require_lasting_name(name: str) -> None:
    """Refuses a name that may stand for other weights at the job's next start."""
    path = Path(name)
    if is_job_folder(path):
        raise UserError("a job's newest checkpoint may change. Name one of its checkpoints.")
    if path.exists() and not path.is_absolute():
        raise UserError(f"the job may start again in another folder. Give {path.absolute()}.")


def find_frozen_model(config: Config) -> FrozenModelSpec | None:
    """Returns the frozen model that the job's objective asks for, if any. It reads no weights."""
    _, objective = objective_of(config)
    if objective.frozen_weights is None:
        return None
    own = {"forced_load_path": objective.frozen_weights, "forced_load_parts": ["model"]}
    with blaming_setting(objective.frozen_setting):
        if not config.distillation:  # A teacher has been pinned, and a plug-in's name cannot be.
            _require_lasting_name(objective.frozen_weights)
        start = find_start(config.changed(**own), None)
    assert start.model
    model = replace(
        start.model,
        masks_documents=config.masks_documents,
        precision=config.mixed_precision_param,
        is_frozen=True,
    )
    return FrozenModelSpec(model, start.without_position(), objective.frozen_setting)


def checked_frozen_model(
    config: Config, tokenizer: Tokenizer, vocab_size: int, dims: ParallelDims
) -> FrozenModelSpec | None:
    """Finds the frozen model, checks its layout and vocabulary, and fetches its weights."""
    if (teacher := find_frozen_model(config)) is None:
        return None
    name, size = teacher.start.name, teacher.model.architecture.vocab_size
    with blaming_setting(teacher.setting):
        model = teacher.model.build()
        check_layout(dims_used_by(dims, model), model, config.seq_len)
        check_pipeline(model, config.part(StepSettings))
        check_plugin_layers(teacher.model, dims, infers=False)
        if keeps_ids(teacher.start, tokenizer, and_no_more=True) is False:
            raise UserError(
                f"{name} has another vocabulary than the job's tokenizer. Take a "
                "teacher with the same tokenizer."
            )
        if size != vocab_size:
            fix = f"Set model.vocab_size = {size}" if size > vocab_size else "Take another teacher"
            raise UserError(
                f"{name} has a vocabulary of {size:,}, and the student one of "
                f"{vocab_size:,}. {fix}."
            )
        return replace(teacher, start=teacher.start.with_weights_for(teacher.model))


@contextmanager
def blaming_setting(name: str) -> Iterator[None]:
    """Makes errors name that setting. The code that finds weights blames `forced_load_path`."""
    try:
        yield
    except UserError as error:
        reason = str(error).removeprefix("forced_load_path: ")
        raise type(error)(f"{name}: {reason}") from None
