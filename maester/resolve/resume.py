"""What a job that has run before may not change."""

from pathlib import Path

from maester.config.loading import is_job_folder
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.job.history import History
from maester.models.registry import describe, differences
from maester.models.spec import ModelSpec
from maester.resolve.model import speech_differences
from maester.resolve.start import Start

_NEW_JOB = "Undo the change, or use another job_name."
_ROPE = ("rope_theta", "rope_local_theta", "rope_scaling")


def rope_warnings(start: Start, model: ModelSpec) -> list[str]:
    """It may change, as for a longer context, but also by mistake."""
    changed = differences(model.architecture, start.state.architecture) if start.state else {}
    return [f"RoPE is not the checkpoint's: {describe(changed)}."] * bool(start.resumes and changed)


def check_restart(
    job: JobFolder,
    start: Start,
    model: ModelSpec,
    last_step: int,
    optimizer_classes: dict[str, str],
) -> None:
    before = job.saved_config()
    if (
        before
        and JobFolder.of(before).checkpoints != job.checkpoints
        and JobFolder.of(before).saved_steps()
    ):
        now = str(job.checkpoints.relative_to(job.root))
        raise UserError(
            f"The job {job.root} has its checkpoints in checkpoint_folder "
            f"{before.checkpoint_folder!r}, not {now!r}. {_NEW_JOB}"
        )
    if before and job.saved_steps():
        periods = History(job).periods
        began = periods[0].settings["forced_load_path"] if periods else before.forced_load_path
        if not _is_same_start(start.name, began):
            raise UserError(
                f"The job {job.root} began from {began or 'fresh weights'} and goes on from its "
                f"own checkpoints, so forced_load_path = {start.name} would have no effect. "
                f"{_NEW_JOB}"
            )
    if not start.resumes and job.export.exists():
        raise UserError(
            f"The job {job.root} has an export but no checkpoint, so it would start over and "
            "overwrite it. Use another job_name, or remove the folder."
        )
    if not start.resumes and job.has_saved.exists():
        raise UserError(
            f"The job {job.root} has had checkpoints, but {job.checkpoints} has none now. Restore "
            "them. To start over, use another job_name or remove the job's folder."
        )
    if (state := start.state) is None:
        return
    changed = differences(model.architecture, state.architecture)
    if start.resumes and (changed := {x: changed[x] for x in changed if x not in _ROPE}):
        raise UserError(
            f"The job {job.root} has another architecture: {describe(changed)}. {_NEW_JOB}"
        )
    if start.resumes and (
        changed := model.adapter_differences(state.model) | speech_differences(model, state.model)
    ):
        raise UserError(f"The job {job.root} has other adapters: {describe(changed)}. {_NEW_JOB}")
    fix = _NEW_JOB if start.resumes else "Undo the change, or take less in forced_load_parts."
    for name, kind in state.optimizer_classes.items() if "optimizer" in start.parts else ():
        if kind != optimizer_classes.get(name, kind):
            raise UserError(
                f"optimizer_groups gives {name} to {optimizer_classes[name]}, but "
                f"step {state.step} has its state for {kind}. {fix}"
            )
    if "scheduler" in start.parts and state.step > last_step:
        raise UserError(
            f"{start.checkpoint} has reached step {state.step}, beyond train_num_steps "
            f"({last_step}). Raise it."
        )


def _is_same_start(name: str | None, before: str | None) -> bool:
    """A job folder stands for one of its checkpoints. Weights that are gone may have been moved."""
    if name is None or before is None or name == before:
        return name in (None, before)
    ours, theirs = Path(name).absolute(), Path(before)
    if theirs.is_absolute() and not theirs.exists():
        return ours.name in theirs.parts[-3:] or theirs.is_relative_to(ours.resolve())
    places = {
        theirs.resolve(),
        *(each.resolve() for each in theirs.parents[:2] if is_job_folder(each)),
    }
    return ours.resolve() in places
