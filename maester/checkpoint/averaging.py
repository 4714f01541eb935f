"""Which checkpoints an export averages."""

from pathlib import Path

from maester.checkpoint.state import read_state
from maester.errors import UserError
from maester.job.folder import step_folders
from maester.models.registry import describe, differences


def last_checkpoints(newest: Path, count: int) -> list[Path]:
    """That one and those before it in its folder, oldest first. They must be of one model."""
    state = read_state(newest)
    beside = step_folders(newest.resolve().parent)
    found = [*(beside[step] for step in sorted(beside) if step < state.step), newest]
    if len(found) < count:
        raise UserError(
            f"--average-last is {count}, and there are only {len(found)} checkpoint(s) up to "
            f"{newest}. Lower it."
        )
    for fitting, folder in enumerate(reversed(found[-count:])):
        other = read_state(folder).model
        changed = differences(other.architecture, state.architecture)
        if changed := changed | other.adapter_differences(state.model):
            raise UserError(
                f"{folder} cannot be averaged with {newest}: {describe(changed)}. Lower "
                f"--average-last to {fitting}."
            )
    return found[-count:]
