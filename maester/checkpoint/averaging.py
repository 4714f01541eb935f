"""Which checkpoints an export averages."""

from pathlib import Path

from maester.checkpoint.state import read_state
from maester.errors import UserError
from maester.job.folder import step_folders
from maester.models.registry import describe, differences


def last_checkpoints(newest: Path, count: int) -> list[Path]:
    """Returns the last `count` checkpoints of a folder up to `newest`, the oldest first.

    It refuses them unless all are of one model.
    """
    state = read_state(newest)
    by_step = step_folders(newest.resolve().parent)
    available = [*(by_step[step] for step in sorted(by_step) if step < state.step), newest]
    if len(available) < count:
        raise UserError(
            f"--average-last is {count}, and there are only {len(available)} checkpoint(s) up to "
            f"{newest}. Lower it."
        )
    chosen = available[-count:]
    for usable_count, folder in enumerate(reversed(chosen)):
        other = read_state(folder).model
        changed = differences(other.architecture, state.architecture)
        changed |= other.adapter_differences(state.model)
        if changed:
            raise UserError(
                f"{folder} cannot be averaged with {newest}: {describe(changed)}. Lower "
                f"--average-last to {usable_count}."
            )
    return chosen
