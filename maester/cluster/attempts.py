"""Each time that SLURM runs a job is an attempt. This decides whether there is another."""

import itertools
import re
import time
from typing import Any, Literal

from pydantic import BaseModel

from maester.config.cluster import ClusterSettings
from maester.errors import Outage
from maester.files import read_stored, tail, write_stored
from maester.job.folder import JobFolder, slurm_log

FORMAT_VERSION = 1
DONE, REQUEUE, CANCEL, GIVE_UP, LATER = 0, 75, 76, 77, 78
"""These exit statuses tell `slurm.sh` what to do."""
LATER_MINUTES = 15

Outcome = Literal[
    "running", "finished", "time limit", "preempted", "crashed", "outage", "cancelled", "failed"
]
_CAUSES: dict[str | None, Outcome] = {
    "TIME LIMIT": "time limit",
    "PREEMPTION": "preempted",
    "JOB REQUEUE": "preempted",
    "NODE FAILURE": "crashed",
}


class Attempt(BaseModel):
    slurm_job: str
    began: int
    first_step: int
    """This is the step of the newest checkpoint when the attempt began."""
    ended: int | None = None
    last_step: int | None = None
    outcome: Outcome = "running"
    error: str | None = None
    earlier_status: dict[str, Any] | None = None
    """This is what `status.json` held when the attempt began, and so is not about the attempt."""


def read_attempts(job: JobFolder) -> list[Attempt]:
    if not job.attempts.exists():
        return []
    return [Attempt(**each) for each in read_stored(job.attempts, FORMAT_VERSION)["attempts"]]


def begin(job: JobFolder, settings: ClusterSettings, slurm_job: str) -> tuple[int, str]:
    """Records a new attempt, or gives up. Returns an exit status, and a line for the log."""
    attempts = read_attempts(job)
    step = max(job.saved_steps(), default=0)
    if attempts and attempts[-1].slurm_job == slurm_job:
        last = attempts[-1]
        last.last_step = step  # The ranks may have saved after `end`.
        last.earlier_status = None
        if last.outcome == "failed":
            return GIVE_UP, "The job has failed. To go on, submit it again."
        if last.outcome == "running":
            last.outcome = "crashed"
            last.error = "it ended without a word, as when a node fails"
            if reason := _why_give_up(attempts, settings):
                return _give_up(job, attempts, reason)
    attempts.append(
        Attempt(
            slurm_job=slurm_job,
            began=int(time.time()),
            first_step=step,
            earlier_status=job.read_status(),
        )
    )
    _write(job, attempts)
    return DONE, f"Attempt {len(attempts)} begins after step {step}, as SLURM job {slurm_job}"


def end(job: JobFolder, settings: ClusterSettings, slurm_says: str) -> tuple[int, str]:
    """Records how the attempt has ended. Returns an exit status, and a line for the log.

    `slurm_says` has the SLURM job's state, its reason and when it was preempted, between bars.
    """
    attempts = read_attempts(job)
    last = attempts[-1]
    last.last_step = max(job.saved_steps(), default=0)
    last.ended = round(time.time())
    status = job.read_status() or {}
    if status == last.earlier_status:
        status = {}
    state, reason, preempted_at, *_ = [*slurm_says.split("|"), "", ""]
    is_preempted = preempted_at.isdecimal() and int(preempted_at) >= last.began
    is_running = state == "RUNNING"
    log = tail(slurm_log(job.root, last.slurm_job)).rpartition(" begins after step ")[2]
    # Only in the log does SLURM say why it is ending a job that the queue shows as COMPLETING.
    ending = re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+\w))?", log)
    cause = ending[1] if ending else None
    # SLURM's warning of the time limit ends ranks that are in preflight, or still starting.
    died_of_the_warning = re.search(r"^srun: error: .*User defined signal 1", log, re.MULTILINE)
    was_warned = status.get("reason") == "SIGUSR1" or died_of_the_warning

    if status.get("state") == "finished":
        last.outcome = "finished"
    elif job.stop_file.exists() or status.get("reason") == "the stop file":
        last.outcome = "cancelled"
        job.stop_file.unlink(missing_ok=True)
    elif state == "CANCELLED" or (ending and cause not in _CAUSES):
        last.outcome = "cancelled"
    elif cause:
        last.outcome = _CAUSES[cause]
        last.error = "a node failed" if last.outcome == "crashed" else None
    elif is_preempted or (is_running and status.get("reason") == "SIGTERM"):
        last.outcome = "preempted"
    elif reason == "TimeLimit" or (is_running and was_warned):
        last.outcome = "time limit"
    elif is_running and Outage.MARK in (error := _first_error(log, status)):
        last.outcome, last.error = "outage", error
    elif not is_running or status.get("state") == "stopped":
        # SLURM is ending it. Requeueing would undo a `scancel`, and is otherwise done already.
        last.outcome = "cancelled"
    else:
        last.outcome = "crashed"
        last.error = _first_error(log, status)
        if status.get("state") == "failed" and status.get("step") is not None:
            return _give_up(job, attempts, "bad steps need a look")

    goes_on = last.outcome not in ("finished", "cancelled")
    if goes_on and (why := _why_give_up(attempts, settings)):
        return _give_up(job, attempts, why)
    _write(job, attempts)
    line = f"Attempt {len(attempts)} ends at step {last.last_step}: {last.outcome}"
    if last.outcome == "outage":
        return LATER, f"{line}. The job tries again in {LATER_MINUTES} minutes."
    if goes_on:
        slurm_requeues_it = cause in ("JOB REQUEUE", "NODE FAILURE")
        verdict = DONE if slurm_requeues_it else REQUEUE
        return verdict, f"{line}. The job goes back into the queue."
    verdict = CANCEL if last.outcome == "cancelled" and is_running else DONE
    return verdict, line


def _why_give_up(attempts: list[Attempt], settings: ClusterSettings) -> str | None:
    """Returns which limit on retries has been passed, if any.

    Only the attempts of the latest SLURM job count, so a new submission starts afresh.
    """
    own = [each for each in attempts if each.slurm_job == attempts[-1].slurm_job]
    crashes = sum(each.outcome == "crashed" for each in own)
    if crashes > settings.max_retries:
        return f"it has crashed {crashes} times (max_retries)"
    if (outages := sum(each.outcome == "outage" for each in own)) > settings.max_retries:
        return f"its storage has been out {outages} times (max_retries)"
    # Until a job has saved, an outage is more likely a node without a network.
    failures = ("crashed", "time limit", *(() if own[-1].last_step else ("outage",)))
    saved_nothing = itertools.takewhile(lambda x: (x.last_step or 0) <= x.first_step, reversed(own))
    count = sum(each.outcome in failures for each in saved_nothing)
    if count > settings.max_retries_without_progress:
        return f"{count} attempts in a row saved nothing (max_retries_without_progress)"
    return None


def _give_up(job: JobFolder, attempts: list[Attempt], why: str) -> tuple[int, str]:
    last = attempts[-1]
    last.error = f"{(last.error or last.outcome).rstrip('.')}. No more attempts: {why}"
    last.outcome = "failed"
    _write(job, attempts)
    return GIVE_UP, f"The job has failed: {last.error}."


def _first_error(log: str, status: dict[str, Any]) -> str:
    """Returns the first error in an attempt's log, as the others most often follow from it."""
    for pattern in (r"^Error: (.+)", r"^srun: error: (.*(?:Killed|fault|Memory|Bus error).*)"):
        if found := re.search(pattern, log, re.MULTILINE):
            return found[1]
    found = re.search(r"^(?:\[rank\d+\]: |srun: )?([\w.]*[eE]rror: .+)", log, re.MULTILINE)
    if found:
        return found[1]
    return status.get("reason") or "the log does not say why"


def _write(job: JobFolder, attempts: list[Attempt]) -> None:
    dumped = [each.model_dump(exclude_none=True) for each in attempts]
    write_stored(job.attempts, FORMAT_VERSION, {"attempts": dumped})
