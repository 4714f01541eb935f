"""A distillation's teacher: its weights, and whether it speaks the student's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from maester.resolve.start import Start, find_start
from maester.resolve.tokenizer import keeps_ids
from maester.config import Config
from maester.config.loading import load_config
from maester.config.settings import Stage
from maester.config.stages import stage_configs
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.files import absolute_if_local
from maester.job.folder import JobFolder, find_checkpoints, is_job_folder
from maester.models.spec import ModelSpec


@dataclass(frozen=True)
class TeacherSpec:
    model: ModelSpec
    start: Start


def with_pinned_teachers(config: Config, resumes: bool) -> Config:
    """A job folder stands for its newest checkpoint, and at a resume for the one that it did."""

    def pinned(name: str) -> str:
        if not is_job_folder(folder := Path(name).resolve()):
            return absolute_if_local(name)
        saved = JobFolder.of(config).saved_config() if resumes else None
        tables = [each.distillation for each in stage_configs(saved)] if saved else []
        theirs = JobFolder.of(load_config(folder)).checkpoints
        before = [x.teacher for x in tables if x and Path(x.teacher).parent == theirs]
        with about_the_teacher():
            return before[0] if before else str(find_checkpoints(folder)[-1])

    def in_stage(stage: Stage) -> Stage:
        table = stage.as_table()
        if not isinstance(own := table.get("distillation"), dict) or "teacher" not in own:
            return stage
        return Stage(**table | {"distillation": own | {"teacher": pinned(str(own["teacher"]))}})

    if own := config.distillation:
        config = config.changed(distillation=own.changed(teacher=pinned(own.teacher)))
    stages = list(map(in_stage, config.stages))
    return config if stages == config.stages else config.changed(stages=stages)


def find_teacher(config: Config) -> TeacherSpec | None:
    """It reads no weights."""
    if config.distillation is None:
        return None
    own = {"forced_load_path": config.distillation.teacher, "forced_load_parts": ["model"]}
    with about_the_teacher():
        start = find_start(config.changed(**own), None)
    assert start.model
    model = replace(
        start.model,
        masks_documents=config.masks_documents,
        precision=config.mixed_precision_param,
        is_frozen=True,
    )
    return TeacherSpec(model, start.without_position())


def with_weights(teacher: TeacherSpec, tokenizer: Tokenizer, vocab_size: int) -> TeacherSpec:
    """Refuses one with another vocabulary."""
    name, size = teacher.start.name, teacher.model.architecture.vocab_size
    with about_the_teacher():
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
def about_the_teacher() -> Iterator[None]:
    """It is found as starting weights are, whose errors name their own setting."""
    try:
        yield
    except UserError as error:
        reason = str(error).removeprefix("forced_load_path: ")
        raise type(error)(f"distillation.teacher: {reason}") from None
