"""Takes a job back to a checkpoint. Nothing in its folder is deleted.

The line in the history is what makes a rollback happen. What a kill leaves undone after that is
done by the job's next start.
"""

import shutil
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

from maester.checkpoint.mirror import Mirror, mirror_url
from maester.checkpoint.state import read_state
from maester.checkpoint.store import require_own_checkpoints, require_valid
from maester.config import Config
from maester.config.stages import spans_of
from maester.divisors import listed
from maester.errors import UserError, tell
from maester.files import sync, writing
from maester.job.folder import JobFolder
from maester.job.history import History, Period
from maester.job.lock import JobLock
from maester.monitor.metrics_file import move_lines_after
from maester.resolve.data import samples_settings
from maester.slurm import refuse_if_queued


def roll_back(config: Config, step: int, skip_steps: int) -> tuple[list[Path], list[str]]:
    """Takes the job back to `step`, and leaves out the data of the `skip_steps` steps after it.

    `config` is the job's stored one. Returns the folders with what was set aside, and warnings.
    """
    job = JobFolder.of(config)
    warnings: list[str] = []
    with closing(JobLock(job)) as lock:
        lock.take()
        lock.warn_if_unsupported(warnings.append)
        refuse_if_queued(job.root, must_know=True)
        require_own_checkpoints(job)
        finish_rollback(job)
        url = mirror_url(config)
        mirror = Mirror(url, job, tell) if url else None
        if mirror and step not in job.saved_steps():  # A restored job has only its newest.
            mirror.fetch(step)
        saved = job.saved_steps()
        if step not in saved:
            has = f"those of the steps {listed(saved)}" if saved else "none"
            raise UserError(f"{job.root} has no checkpoint of step {step}. It has {has}.")
        require_valid(job.checkpoint(step))
        trained, reached = History(job).as_trained()
        tokens = _tokens_to_skip(config, trained, reached, step, skip_steps)
        warnings += _skip_warnings(trained, step, skip_steps)
        history = History(job)
        history.record_rollback(step, skip_steps, tokens, reached)
        finish_rollback(job)
        try:
            if mirror:
                mirror.follow_rollback()
        except UserError as error:
            warnings.append(f"The mirror learns of this only at the job's next start. {error}")
    folders = job.rolled_back(len(history.rollbacks))
    return [each for each in folders if each.exists()], warnings


def _tokens_to_skip(config: Config, history: History, reached: int, step: int, count: int) -> int:
    """Counts the tokens between the data of `step` and that of step `step + count + 1`.

    Steps up to `reached` count at the size at which they ran, and later ones at the size that the
    config gives them. Tokens that earlier rollbacks left out in between count too.
    """
    tokens = read_state(JobFolder.of(config).checkpoint(step)).tokens
    spans = spans_of(config, lambda _, each: each.global_batch, step, tokens)

    def size_of(later: int) -> int:
        if later <= reached and (period := history.period_of(later)):
            return period.settings["global_batch_size"] * period.settings["seq_len"]
        own = next((each for each in spans if later <= each.last), spans[-1]).config
        return own.global_batch * own.seq_len

    left_out = sum(skip for at, skip in history.skips.items() if step < at <= step + count + 1)
    return left_out + sum(map(size_of, range(step + 1, step + count + 1)))


def _skip_warnings(history: History, step: int, count: int) -> list[str]:
    """Warns where data that the user wants left out may be read again."""
    changes = [
        f"The job's sources or their weights changed at step {later.step}. The tokens that are "
        f"left out are all of the mix that step {step + 1} reads, so later steps' data may come "
        f"again. To leave that out, roll back to step {later.step - 1} or later."
        for earlier, later in pairwise(history.periods)
        if step + 1 < later.step <= step + count and _is_another_mix(earlier, later)
    ]
    return changes[:1] + [
        f"The data that was left out before step {at} is no longer left out."
        for at, tokens in history.skips.items()
        if at > step + count + 1 and tokens
    ]


def _is_another_mix(earlier: Period, later: Period) -> bool:
    def mix_of(settings: dict[str, Any]) -> list[Any]:
        if settings["dataset"].get("max_epochs"):  # A capped share depends on the run's length.
            return samples_settings(settings)
        return settings["dataset"]["dataset_weights"]

    has_other_files = bool(earlier.fingerprints) and earlier.fingerprints != later.fingerprints
    return mix_of(earlier.settings) != mix_of(later.settings) or has_other_files


def finish_rollback(job: JobFolder) -> None:
    """Sets aside what came after the step of the last rollback, unless the job has started since.

    The caller must hold the job's lock. It is safe to call this again.
    """
    history = History(job)
    if not (rollback := history.open_rollback):
        return
    step = rollback["step"]
    checkpoints, rest = job.rolled_back(len(history.rollbacks))
    later = [job.checkpoint(each) for each in reversed(job.saved_steps()) if each > step]
    with writing(job.root):
        for folder in later:
            _move(folder, checkpoints)
        if job.export.exists() and not (rest / job.export.name).exists():
            _move(job.export, rest)
        for lines in (job.metrics, job.samples):
            move_lines_after(lines, step, rest / lines.name)
        job.owed_evaluation.unlink(missing_ok=True)
    if (job.read_status() or {}).get("reason") != "maester rollback" or later:
        job.write_status("stopped", "maester rollback", step)


def _move(path: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    shutil.move(path, folder)
    sync(path.parent)
