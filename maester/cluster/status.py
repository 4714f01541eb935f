"""How a job stands, from its folder and the queue, and cancelling it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from maester.cluster.attempts import read_attempts
from maester.config import Config
from maester.config.stages import spans_of
from maester.errors import UserError
from maester.files import tail, writing
from maester.job.folder import JobFolder, slurm_log
from maester.job.lock import is_locked
from maester.monitor.metrics_file import last_line, of_named_tasks, scores_among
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
    """Of running, without time in the queue."""
    restarts: int
    last_error: str | None
    validation: dict[str, float | None] = field(default_factory=dict)
    stage: int | None = None
    stage_ends: int | None = None
    """Its last step."""
    scores: dict[str, float | None] = field(default_factory=dict)
    scored_tokens: int | None = None
    """How many the model had been trained on at its last scores."""


def status_of(config: Config, queue: list[Queued] | None) -> Status:
    """`queue` is None if SLURM has not answered."""
    job = JobFolder.of(config)
    attempts, said, lines = read_attempts(job), job.read_status() or {}, job.last_metrics()
    entry = next((each for each in queue or [] if each.folder == job.root), None)
    # A run outside SLURM may have come after the last attempt.
    last = (
        attempts[-1]
        if attempts and (attempts[-1].ended or time.time()) >= said.get("time", 0)
        else None
    )
    state, detail = said.get("state", "not started"), said.get("reason")
    if entry:
        state, detail = entry.state.lower(), None if entry.reason == "None" else entry.reason
    elif is_locked(job):
        state, detail = "running", None
    elif queue is None and state != "finished" and not (last and last.outcome == "failed"):
        state, detail = "unknown", "squeue has failed"
    elif last and last.outcome in ("failed", "cancelled"):
        state, detail = last.outcome, None
    elif last and last.outcome != "finished" and state != "finished":
        state, detail = "cancelled", "SLURM has dropped it"
    elif detail == "maester cancel":
        state, detail = "cancelled", None
    elif state == "running":
        state = "killed"

    errors = [each.error for each in attempts if each.error]
    errors += [said["reason"]] if said.get("state") == "failed" and not last else []
    if (
        not entry
        and state not in ("running", "unknown")
        and (trouble := _trouble(job, said.get("time", 0)))
    ):
        state, errors = "failed", [trouble]
    newest, saved = lines[-1] if lines else {}, max(job.saved_steps(), default=None)
    step = max(newest.get("step", 0), saved or 0)
    # The first line after a start has the compilation in it.
    seconds = sorted(line["step_seconds"] for line in lines[-5:] if line.get("step_seconds"))
    done = newest.get("step", 0), newest.get("tokens", 0)
    spans = spans_of(config, lambda _, each: each.global_batch, *done)
    sizes = [(each.config.global_batch_size or 1) * each.config.seq_len for each in spans]
    steps = sum(x.steps * size / sizes[0] for x, size in zip(spans, sizes, strict=True))
    left = (steps + done[0] - step) * seconds[(len(seconds) - 1) // 2] if seconds else None
    tasks = spans[0].config.evaluation.tasks
    scored = last_line(job.metrics, "eval_seconds") if tasks else {}
    scores = of_named_tasks(scores_among(scored), tasks)
    return Status(
        state=state,
        detail=None if state == "failed" else detail,
        slurm_job=entry.id if entry else attempts[-1].slurm_job if attempts else None,
        step=step,
        steps=spans[-1].last,
        saved_step=saved,
        loss=newest.get("loss"),
        tokens_per_second=newest.get("tokens_per_second"),
        eta_seconds=None if left is None or state == "finished" else round(left),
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
    )


def _trouble(job: JobFolder, since: float) -> str | None:
    """The last words of an attempt whose Python did not start. `slurm.sh` leaves a mark then."""
    for mark in sorted(job.root.glob("logs/.troubles-*"), key=lambda path: -path.stat().st_mtime):
        if mark.stat().st_mtime > since + 1:
            log = slurm_log(job.root, mark.name.removeprefix(".troubles-"))
            return tail(log).strip().rpartition("\n")[2] or f"see {log}"
    return None


def cancel(folder: Path, configs: list[Config], now: bool, say: Callable[[str], None]) -> None:
    """`scancel` leaves a job about 30 s to save. So a running one is first asked to stop."""
    jobs = [JobFolder.of(config) for config in configs]
    try:
        queue = queued(folder)
    except QueueUnknown as error:
        for job in (live := list(filter(is_locked, jobs))):
            with writing(job.root):
                job.stop_file.touch()
        asked = " What is running has been asked to save and stop." * bool(live)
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
