"""Refuses the changes that a job which has run before may not make."""

from pathlib import Path

from maester.checkpoint.fetching import url_of
from maester.checkpoint.state import State
from maester.config import Config
from maester.config.loading import is_job_folder
from maester.config.settings import StepSettings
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
    """Warns if RoPE changes at a resume. That may be for a longer context, or by mistake."""
    if start.resumes and start.state:  # `check_restart` has refused any other difference.
        changed = differences(model.architecture, start.state.architecture)
        if changed:
            return [f"RoPE is not the checkpoint's: {describe(changed)}."]
    return []


def require_a_kept_reference(config: Config, start: Start, model: ModelSpec) -> None:
    """Refuses to go on from a checkpoint that has not kept the reference that the job needs."""
    state = start.state_for("optimizer")
    if model.has_reference and state and not state.has_reference:
        raise UserError(
            f'objective = "{config.objective}" compares with the weights that a job starts from, '
            f"and cannot go on with the training of another objective from step {state.step}. "
            "Start a new job_name with those weights as its forced_load_path, and only 'model' in "
            "forced_load_parts."
        )


def check_restart(
    job: JobFolder,
    start: Start,
    model: ModelSpec,
    last_step: int,
    optimizer_classes: dict[str, str],
) -> None:
    """Refuses a start that would lose the job's earlier work, or that its checkpoint does not fit.

    `optimizer_classes` maps each parameter's name to the optimizer that the config gives it.
    """
    if before := job.saved_config():
        _check_earlier_config(job, start, before)
    if not start.resumes:
        _refuse_starting_over(job)
    if (state := start.state) is None:
        return
    if start.resumes:
        _check_same_model(job, model, state)
    if "optimizer" in start.parts:
        fix = _NEW_JOB if start.resumes else "Undo the change, or take less in forced_load_parts."
        for name, saved_class in state.optimizer_classes.items():
            if saved_class != optimizer_classes.get(name, saved_class):
                raise UserError(
                    f"optimizer_groups gives {name} to {optimizer_classes[name]}, but "
                    f"step {state.step} has its state for {saved_class}. {fix}"
                )
    if "scheduler" in start.parts and state.step > last_step:
        raise UserError(
            f"{start.checkpoint} has reached step {state.step}, beyond train_num_steps "
            f"({last_step}). Raise it."
        )


def require_tokens_ahead(start: Start, step: StepSettings) -> None:
    """Refuses a branch whose trunk has gone more than a step beyond its `train_num_tokens`."""
    _, tokens = start.progress
    target = step.train_num_tokens
    if target and not start.resumes and tokens - step.global_batch * step.seq_len >= target:
        raise UserError(
            f"{start.checkpoint} has reached {tokens:,} tokens, beyond train_num_tokens "
            f"({target:,}). Raise it: it counts those too."
        )


def _check_earlier_config(job: JobFolder, start: Start, before: Config) -> None:
    earlier_job = JobFolder.of(before)
    if earlier_job.checkpoints != job.checkpoints and earlier_job.saved_steps():
        now = str(job.checkpoints.relative_to(job.root))
        raise UserError(
            f"The job {job.root} has its checkpoints in checkpoint_folder "
            f"{before.checkpoint_folder!r}, not {now!r}. {_NEW_JOB}"
        )
    if job.saved_steps():
        periods = History(job).periods
        began = periods[0].settings["forced_load_path"] if periods else before.forced_load_path
        if not _is_same_start(start.name, began):
            raise UserError(
                f"The job {job.root} began from {began or 'fresh weights'} and goes on from its "
                f"own checkpoints, so forced_load_path = {start.name} would have no effect. "
                f"{_NEW_JOB}"
            )


def _refuse_starting_over(job: JobFolder) -> None:
    if job.export.exists():
        raise UserError(
            f"The job {job.root} has an export but no checkpoint, so it would start over and "
            "overwrite it. Use another job_name, or remove the folder."
        )
    if job.has_saved.exists():
        raise UserError(
            f"The job {job.root} has had checkpoints, but {job.checkpoints} has none now. Restore "
            "them. To start over, use another job_name or remove the job's folder."
        )


def _check_same_model(job: JobFolder, model: ModelSpec, state: State) -> None:
    sizes = differences(model.architecture, state.architecture)
    if changed := {name: values for name, values in sizes.items() if name not in _ROPE}:
        raise UserError(
            f"The job {job.root} has another architecture: {describe(changed)}. {_NEW_JOB}"
        )
    if changed := model.adapter_differences(state.model) | speech_differences(model, state.model):
        raise UserError(f"The job {job.root} has other adapters: {describe(changed)}. {_NEW_JOB}")


def _is_same_start(name: str | None, before: str | None) -> bool:
    """Says whether `name` stands for the starting weights that the job began with.

    A job folder stands for any of its checkpoints. Weights that are gone may have been moved.
    """
    if name is None or before is None or name == before:
        return name in (None, before)
    if (url := url_of(name)) and (earlier_url := url_of(before)):  # They are copies, anywhere.
        return f"{earlier_url}/".startswith(f"{url}/")
    ours, theirs = Path(name).absolute(), Path(before)
    if theirs.is_absolute() and not theirs.exists():
        return ours.name in theirs.parts[-3:] or theirs.is_relative_to(ours.resolve())
    places = {
        theirs.resolve(),
        *(each.resolve() for each in theirs.parents[:2] if is_job_folder(each)),
    }
    return ours.resolve() in places
