"""What a job that has run before may not change."""

from maester.checkpoint.store import State
from maester.config import Config
from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.job import JobFolder
from maester.models.registry import describe, differences

_NEW_JOB = "Undo the change, or use another job_name."


def check_restart(
    config: Config,
    job: JobFolder,
    state: State | None,
    architecture: Architecture,
    optimizer_classes: dict[str, str],
) -> None:
    before = job.saved_config()
    if (
        before
        and JobFolder.of(before).checkpoints != job.checkpoints
        and JobFolder.of(before).saved_steps()
    ):
        raise UserError(
            f"The job {job.root} has its checkpoints in checkpoint_folder "
            f"{before.checkpoint_folder!r}, not {config.checkpoint_folder!r}. {_NEW_JOB}"
        )
    if state is None:
        if job.export.exists():
            raise UserError(
                f"The job {job.root} has an export but no checkpoint, so it would start over and "
                "overwrite it. Use another job_name, or remove the folder."
            )
        return
    if changed := differences(architecture, state.architecture):
        raise UserError(
            f"The job {job.root} has checkpoints of another architecture: {describe(changed)}. "
            f"{_NEW_JOB}"
        )
    for name, kind in optimizer_classes.items():
        if kind != state.optimizer_classes[name]:
            raise UserError(
                f"optimizer_groups gives {name} to {kind}, but the job {job.root} has its state "
                f"for {state.optimizer_classes[name]}. {_NEW_JOB}"
            )
    if state.step > config.train_num_steps:
        raise UserError(
            f"The job {job.root} has reached step {state.step}, beyond train_num_steps "
            f"({config.train_num_steps}). Raise it, or use another job_name."
        )
