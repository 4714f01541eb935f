"""How a job stands, from its folder and the queue, and cancelling it."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from maester.cluster.exclusions import excluded_nodes
from maester.config import Config, load_config
from maester.config.stages import Span, spans_of
from maester.errors import UserError
from maester.files import tail, writing
from maester.job.attempts_file import Attempt, of_the_latest_submission, read_attempts
from maester.job.folder import JobFolder, slurm_log
from maester.job.lock import is_locked
from maester.monitor.metrics_file import last_line, of_named_tasks, scores_among
from maester.monitor.timeline import read_marks
from maester.slurm import Queued, QueueUnknown, queued, scancel


@dataclass(frozen=True)
class Status:
    state: str
    detail: str | None
    slurm_job: str | None
    step: int
    steps: int
    saved_step: int | None
    loss: float | None
    tokens_per_second: float | None
    eta_seconds: int | None
    """This is the running time that is left, without any time in the queue."""
    restarts: int
    last_error: str | None
    validation: dict[str, float | None] = field(default_factory=dict)
    stage: int | None = None
    stage_ends: int | None = None
    """This is the last step of the current stage."""
    scores: dict[str, float | None] = field(default_factory=dict)
    scored_tokens: int | None = None
    """The model had been trained on this many tokens when it got those scores."""
    logged_step: int | None = None
    logged_seconds_ago: int | None = None
    """The loss, the speed, the ETA and the slowest rank come from that step's line, of this age."""
    saved_seconds_ago: int | None = None
    slowest_rank: int | None = None
    slowest_node: str | None = None
    slowest_rank_ratio: float | None = None
    last_blamed: str | None = None
    """This is the evidence against the node that was at fault in the attempt of `last_error`."""
    excluded_nodes: dict[str, str] = field(default_factory=dict)
    """Each node that the job does without has the kind of its fault."""


def status_of(config: Config, queue: list[Queued] | None) -> Status:
    """Returns how the job stands. `queue` is None if SLURM has not answered."""
    job = JobFolder.of(config)
    attempts = read_attempts(job)
    stored = job.read_status() or {}
    lines = job.last_metrics()
    entry = next((each for each in queue or [] if each.folder == job.root), None)
    attempt = _current_attempt(attempts, stored)
    state, detail = _state(job, stored, attempt, entry, is_queue_known=queue is not None)

    errors = [each.error for each in attempts if each.error]
    if stored.get("state") == "failed" and not attempt:
        errors.append(stored["reason"])
    may_be_live = entry or state in ("running", "unknown")
    if not may_be_live and (error := _launch_error(job, since=stored.get("time", 0))):
        state = "failed"
        errors.append(error)

    newest = lines[-1] if lines else {}
    logged_step = newest.get("step", 0)
    saved_step = max(job.saved_steps(), default=None)
    step = max(logged_step, saved_step or 0)
    spans = spans_of(
        config, lambda _, each: each.global_batch, logged_step, newest.get("tokens", 0)
    )
    tasks = spans[0].config.evaluation.tasks
    scored = last_line(job.metrics, "eval_seconds") if tasks else {}
    scores = of_named_tasks(scores_among(scored), tasks)
    last_slurm_job = attempts[-1].slurm_job if attempts else None
    failed = next((each for each in reversed(attempts) if each.error), None)
    is_last_error = failed and failed.error == errors[-1]
    blamed = map(failed.evidence_against, failed.blamed) if failed and is_last_error else []
    excluded = excluded_nodes(of_the_latest_submission(attempts))
    return Status(
        state=state,
        detail=None if state == "failed" else detail,
        slurm_job=entry.id if entry else last_slurm_job,
        step=step,
        steps=spans[-1].last,
        saved_step=saved_step,
        loss=newest.get("loss"),
        tokens_per_second=newest.get("tokens_per_second"),
        eta_seconds=None if state == "finished" else _eta(lines, spans, step - logged_step),
        restarts=max(0, len(attempts) - 1),
        last_error=errors[-1] if errors else None,
        stage=spans[0].number if config.stages else None,
        stage_ends=spans[0].last if config.stages else None,
        validation={
            key.split("/")[1]: value
            for line in lines
            for key, value in line.items()
            if key.startswith("eval/") and key.endswith("/loss")
        },
        scores={key.removeprefix("eval/"): scored[key] for key in scores},
        scored_tokens=scored.get("tokens") if scores else None,
        logged_step=newest.get("step"),
        logged_seconds_ago=_age_of_line(job, logged_step) if newest else None,
        saved_seconds_ago=None if saved_step is None else _age_of(job.checkpoint(saved_step)),
        slowest_rank=newest.get("slowest_rank"),
        slowest_node=newest.get("slowest_node"),
        slowest_rank_ratio=newest.get("slowest_rank_ratio"),
        last_blamed="; ".join(map(str, blamed)) or None,
        excluded_nodes={node: why.kind for node, why in excluded.items()},
    )


def _age_of_line(job: JobFolder, step: int) -> int | None:
    """Returns how many seconds ago that step was logged.

    A restart cuts metrics.jsonl, so the file's own age serves only a job without a timeline.
    """
    marks = read_marks(job, only_the_latest=True)
    if not marks:
        return _age_of(job.metrics)
    times = [each.time for each in marks if each.is_logged and each.step == step]
    return max(0, round(time.time() - times[-1])) if times else None


def _age_of(path: Path) -> int | None:
    with suppress(OSError):  # The job may just be removing it.
        return max(0, round(time.time() - path.stat().st_mtime))
    return None


def status_in_bucket(url: str) -> Status:
    """Returns how a job stood when it last wrote to its mirror."""
    from maester.checkpoint.job_copy import JobCopy

    if not (copy := JobCopy(url)).is_a_job:
        raise UserError(f"{url} is no job. A mirrored job is at <checkpoint_mirror>/<job_name>.")
    with TemporaryDirectory() as name:
        copy.download_records(root := Path(name))
        job = JobFolder.of(config := load_config(root))
        for step in copy.steps():
            job.checkpoint(step).mkdir(parents=True)
        status, stored = status_of(config, []), job.read_status() or {}
        # The files here are only as old as their download.
        age = status.logged_seconds_ago if job.timeline.exists() else None
        status = replace(status, logged_seconds_ago=age, saved_seconds_ago=None)
    if stored.get("state") == "running":  # Only the job's own folder has its lock.
        return replace(status, state="running", detail="when it last wrote to the mirror")
    return status


def _current_attempt(attempts: list[Attempt], stored: dict[str, Any]) -> Attempt | None:
    """Returns the last attempt, unless a run outside SLURM has come after it."""
    if attempts and (attempts[-1].ended or time.time()) >= stored.get("time", 0):
        return attempts[-1]
    return None


def _state(
    job: JobFolder,
    stored: dict[str, Any],
    attempt: Attempt | None,
    entry: Queued | None,
    is_queue_known: bool,
) -> tuple[str, str | None]:
    """Returns the job's state and a detail.

    The queue counts first, then the lock, then the last attempt, and then the stored status.
    """
    if entry:
        return entry.state.lower(), None if entry.reason == "None" else entry.reason
    if is_locked(job):
        return "running", None
    state, detail = stored.get("state", "not started"), stored.get("reason")
    outcome = attempt.outcome if attempt else None
    if not is_queue_known and state != "finished" and outcome != "failed":
        return "unknown", "squeue has failed"
    if outcome in ("failed", "cancelled"):
        return outcome, None
    if outcome and outcome != "finished" and state != "finished":
        return "cancelled", "SLURM has dropped it"
    if detail == "maester cancel":
        return "cancelled", None
    if state == "running":
        return "killed", detail
    return state, detail


def _eta(lines: list[dict[str, Any]], spans: list[Span], unlogged_steps: int) -> int | None:
    """Returns the seconds that `spans` will take at the latest speed in the metrics' `lines`.

    The spans begin after the last logged step, and `unlogged_steps` of them are done already.
    """
    seconds = [line["step_seconds"] for line in lines[-5:] if line.get("step_seconds")]
    if not seconds:
        return None
    # A later stage's step counts by its tokens.
    tokens = [(span.config.global_batch_size or 1) * span.config.seq_len for span in spans]
    steps = sum(span.steps * size / tokens[0] for span, size in zip(spans, tokens, strict=True))
    # The median leaves out the first line after a start, which has the compilation in it.
    return round((steps - unlogged_steps) * statistics.median_low(seconds))


def _launch_error(job: JobFolder, since: float) -> str | None:
    """Returns the log's last line if the job's Python has failed to start after that time.

    `slurm.sh` leaves a file as a mark when that happens.
    """
    for mark in sorted(job.root.glob("logs/.troubles-*"), key=lambda path: -path.stat().st_mtime):
        if mark.stat().st_mtime > since + 1:
            log = slurm_log(job.root, mark.name.removeprefix(".troubles-"))
            return tail(log).strip().rpartition("\n")[2] or f"see {log}"
    return None


def cancel(folder: Path, configs: list[Config], now: bool, say: Callable[[str], None]) -> None:
    """Stops the jobs of a job's or sweep's folder, and takes them out of SLURM's queue.

    `scancel` leaves a job only about 30 s to save, so a running one is first asked to stop.
    """
    jobs = [JobFolder.of(config) for config in configs]
    try:
        queue = queued(folder)
    except QueueUnknown as error:
        live = [job for job in jobs if is_locked(job)]
        for job in live:
            with writing(job.root):
                job.stop_file.touch()
        asked = " What is running has been asked to save and stop." if live else ""
        raise UserError(f"{error}{asked} Cancel it again when SLURM answers.") from None
    running = {each.folder for each in queue if each.state == "RUNNING"}
    live = [job for job in jobs if job.root in running or is_locked(job)]
    if not (queue or live):
        say(f"{folder} is neither queued nor running.")
        return
    for job in jobs:
        with writing(job.root):
            if job in live:
                job.stop_file.touch()
            elif any(each.folder == job.root for each in queue):
                job.write_status("stopped", "maester cancel")
    if waiting := [each.id for each in queue if now or each.state != "RUNNING"]:
        scancel(waiting)
    if live and not now:
        say(f"Waiting up to {configs[0].stop_margin} s for it to save. --now does not wait.")
        deadline = time.monotonic() + configs[0].stop_margin
        while time.monotonic() < deadline and any(job.stop_file.exists() for job in live):
            time.sleep(0.5)
        while time.monotonic() < deadline and any(map(is_locked, live)):
            time.sleep(0.5)
        if left := [each.id for each in queued(folder)]:
            scancel(left)
    say(f"Cancelled {folder}." if queue else f"Asked {folder} to stop.")
