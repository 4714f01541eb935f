"""Each time that SLURM runs a job is an attempt. This decides whether there is another, and on
which nodes."""

import re
import time
from typing import Any

from maester.cluster.allocation import Allocation
from maester.cluster.blame import first_at_fault, verdicts_among
from maester.cluster.exclusions import decide_exclusions, excluded_nodes, room_for_exclusions
from maester.config import Config
from maester.errors import Outage
from maester.files import tail, write_text
from maester.job.attempts_file import (
    Attempt,
    Outcome,
    of_the_latest_submission,
    read_attempts,
    write_attempts,
)
from maester.job.events import notify
from maester.job.evidence import read_evidence, start_afresh
from maester.job.folder import JobFolder, slurm_log

DONE, REQUEUE, CANCEL, GIVE_UP, LATER = 0, 75, 76, 77, 78
"""These exit statuses tell `slurm.sh` what to do."""
LATER_MINUTES = 15
_MOST_REFUSED_ALLOCATIONS = 2

_CAUSES: dict[str | None, Outcome] = {
    "TIME LIMIT": "time limit",
    "PREEMPTION": "preempted",
    "JOB REQUEUE": "preempted",
    "NODE FAILURE": "crashed",
}
_NO_ALLOCATION = Allocation()


def begin(
    job: JobFolder, config: Config, slurm_job: str, allocation: Allocation = _NO_ALLOCATION
) -> tuple[int, str]:
    """Records a new attempt, unless the job gives up or has been given a node that it excludes.

    Returns an exit status, and the lines for the log.
    """
    attempts = read_attempts(job)
    step = max(job.saved_steps(), default=0)
    earlier = [each for each in attempts if each.slurm_job == slurm_job]
    lines: list[str] = []
    if earlier:
        last = earlier[-1]
        last.last_step = step  # The ranks may have saved after `end`.
        last.earlier_status = None
        if last.outcome == "failed":
            return GIVE_UP, "The job has failed. To go on, submit it again."
        if last.outcome == "running":
            last.outcome = "crashed"
            last.error = "it ended without a word, as when a node fails"
            _blame(job, last, _log_of(job, last))
            has_given_up, lines = _conclude(job, config, attempts)
            if has_given_up:
                return GIVE_UP, "\n".join(lines)

    excluded = excluded_nodes(earlier)
    ever_excluded = {node for each in earlier for node in each.excluded}
    owners = [node for node in allocation.avoided if node not in ever_excluded]
    _write_exclusions(job, earlier, owners)
    if unwanted := [node for node in allocation.nodes if node in excluded]:
        last = earlier[-1]
        last.refused_allocations += 1
        problem = f"SLURM has given it {', '.join(unwanted)} again"
        if last.refused_allocations <= _MOST_REFUSED_ALLOCATIONS:
            write_attempts(job, attempts)
            return REQUEUE, "\n".join([*lines, f"The job goes back into the queue: {problem}."])
        if any(excluded[node].kind == "corrupt" for node in unwanted):
            return GIVE_UP, "\n".join([*lines, _give_up(job, config, attempts, problem)])

    attempt = Attempt(
        slurm_job=slurm_job,
        queued=allocation.queued,
        began=int(time.time()),
        first_step=step,
        nodes=",".join(allocation.nodes),
        ranks_per_node=allocation.ranks_per_node,
        spare_nodes=allocation.spare_nodes,
        avoided_by_owner=owners,
        earlier_status=job.read_status(),
    )
    room = room_for_exclusions(earlier, attempt, config.max_excluded_nodes)
    start_afresh(job, can_replace_a_node=room > 0 and not unwanted)
    write_attempts(job, [*attempts, attempt])
    lines.append(f"Attempt {len(attempts) + 1} begins after step {step}, as SLURM job {slurm_job}")
    return DONE, "\n".join(lines)


def end(job: JobFolder, config: Config, slurm_says: str) -> tuple[int, str]:
    """Records how the attempt has ended. Returns an exit status, and the lines for the log.

    `slurm_says` has the SLURM job's state, its reason and when it was preempted, between bars.
    It is called again if SLURM begins to end the job meanwhile.
    """
    attempts = read_attempts(job)
    last = attempts[-1]
    outcome_before = last.outcome
    last.last_step = max(job.saved_steps(), default=0)
    last.ended = round(time.time())
    status = job.read_status() or {}
    if status == last.earlier_status:
        status = {}
    log = _log_of(job, last)
    # Only in the log does SLURM say why it is ending a job that the queue shows as COMPLETING.
    ending = re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+\w))?", log)
    last.outcome, last.error = _outcome(job, last, status, slurm_says, log, ending)
    if last.outcome == "cancelled":
        job.stop_file.unlink(missing_ok=True)
    _blame(job, last, log)

    had_bad_steps = status.get("state") == "failed" and status.get("step") is not None
    obstacle = "bad steps need a look" if had_bad_steps and last.outcome == "crashed" else None
    is_news = outcome_before not in (last.outcome, "failed")
    has_given_up, lines = _conclude(job, config if is_news else _muted(config), attempts, obstacle)
    if has_given_up:
        return GIVE_UP, "\n".join(lines)

    line = f"Attempt {len(attempts)} ends at step {last.last_step}: {last.outcome}"
    if last.outcome == "outage":
        verdict, line = LATER, f"{line}. The job tries again in {LATER_MINUTES} minutes."
    elif last.outcome == "finished":
        verdict = DONE
    elif last.outcome == "cancelled":
        verdict = CANCEL if slurm_says.startswith("RUNNING") else DONE
    else:
        slurm_requeues_it = ending and ending[1] in ("JOB REQUEUE", "NODE FAILURE")
        verdict = DONE if slurm_requeues_it else REQUEUE
        line = f"{line}. The job goes back into the queue."
    return verdict, "\n".join([*lines, line])


def _outcome(
    job: JobFolder,
    attempt: Attempt,
    status: dict[str, Any],
    slurm_says: str,
    log: str,
    ending: re.Match[str] | None,
) -> tuple[Outcome, str | None]:
    """Returns how the attempt has ended, and any error. `ending` is SLURM's line about that."""
    state, reason, preempted_at, *_ = [*slurm_says.split("|"), "", ""]
    is_preempted = preempted_at.isdecimal() and int(preempted_at) >= attempt.began
    is_running = state == "RUNNING"
    cause = ending[1] if ending else None
    # SLURM's warning of the time limit ends ranks that are in preflight, or still starting.
    died_of_the_warning = re.search(r"^srun: error: .*User defined signal 1", log, re.MULTILINE)
    was_warned = status.get("reason") == "SIGUSR1" or died_of_the_warning
    has_stopped = status.get("state") == "stopped"
    verdicts = verdicts_among(read_evidence(job)).evidence

    if status.get("state") == "finished":
        return "finished", None
    if job.stop_file.exists() or status.get("reason") == "the stop file":
        return "cancelled", None
    if state == "CANCELLED" or (ending and cause not in _CAUSES):
        return "cancelled", None
    if cause:
        return _CAUSES[cause], "a node failed" if _CAUSES[cause] == "crashed" else None
    if is_preempted or (is_running and status.get("reason") == "SIGTERM"):
        return "preempted", None
    if reason == "TimeLimit" or (is_running and was_warned):
        return "time limit", None
    if is_running and verdicts and (has_stopped or verdicts[0].kind == "corrupt"):
        return "bad node", f"{verdicts[0].node} is {verdicts[0].kind}: {verdicts[0].detail}"
    if is_running and Outage.MARK in (error := _first_error(log, status)):
        return "outage", error
    if not is_running or has_stopped:
        # SLURM is ending it. Requeueing would undo a `scancel`, and is otherwise done already.
        return "cancelled", None
    return "crashed", _first_error(log, status)


def _blame(job: JobFolder, attempt: Attempt, log: str) -> None:
    """Records in the attempt which nodes were at fault, and the evidence."""
    evidence = read_evidence(job)
    blame = verdicts_among(evidence)
    if attempt.outcome == "crashed" and not any(each.kind == "corrupt" for each in evidence):
        nodes = attempt.nodes.split(",") if attempt.nodes else []
        blame = first_at_fault(evidence, log, nodes, attempt.ranks_per_node)
    attempt.blamed, attempt.evidence = blame


def _conclude(
    job: JobFolder, config: Config, attempts: list[Attempt], obstacle: str | None = None
) -> tuple[bool, list[str]]:
    """Draws the consequences of the last attempt's end, stores them, and tells the job's owner.

    Returns whether the job gives up, which it does for any `obstacle`, and lines for the log.
    """
    own = of_the_latest_submission(attempts)
    last = own[-1]
    if last.outcome in ("finished", "cancelled"):
        last.excluded, last.readmitted = [], []
        write_attempts(job, attempts)
        line = f"The job {'has finished' if last.outcome == 'finished' else 'was cancelled'}."
        notify(job, config, "end", line, step=last.last_step)
        return False, []

    decide_exclusions(own, config.max_excluded_nodes)
    _write_exclusions(job, own, last.avoided_by_owner)
    write_attempts(job, attempts)
    faults = list(map(last.evidence_against, last.blamed))
    lines = [f"At fault: {each}." for each in faults]
    if last.error and not (faults and faults[0].kind == "slow"):
        message = " ".join(
            [f"Attempt {len(attempts)} has failed: {last.error.rstrip('.')}.", *lines]
        )
        node, rank = (faults[0].node, faults[0].rank) if faults else (None, None)
        notify(job, config, "failure", message, step=last.last_step, node=node, rank=rank)
    lines += [f"The job may use {node} again." for node in last.readmitted]
    for each in map(last.evidence_against, last.excluded):
        lines.append(f"The job does without {each.node} from now on.")
        message = f"The job has excluded {each}."
        notify(
            job, config, "excluded", message, step=last.last_step, node=each.node, rank=each.rank
        )
    if why := obstacle or _why_give_up(own, config):
        return True, [*lines, _give_up(job, config, attempts, why)]
    return False, lines


def _why_give_up(own: list[Attempt], config: Config) -> str | None:
    """Returns why a submission with these attempts is to have no more, if there is a reason."""
    last, excluded = own[-1], excluded_nodes(own)
    for node in last.blamed:
        if last.evidence_against(node).kind == "corrupt" and node not in excluded:
            has_spares = last.spare_nodes is None or last.spare_nodes >= len(last.blamed)
            limit = "max_excluded_nodes is reached" if has_spares else "there is no other node"
            return f"{node} cannot be excluded, as {limit}"

    progress = max((n for n, each in enumerate(own) if each.has_progressed), default=0)
    since = own[progress:]  # An attempt that has saved and then crashed counts too.
    if (crashes := sum(each.outcome == "crashed" for each in since)) > config.max_retries:
        return f"it has crashed {crashes} times since its last checkpoint (max_retries)"
    if (outages := sum(each.outcome == "outage" for each in since)) > config.max_retries:
        return f"its storage has been out {outages} times (max_retries)"
    # Until a job has saved, an outage is more likely a node without a network.
    failures = ("crashed", "bad node", "time limit", *(() if last.last_step else ("outage",)))
    count = 0
    for each in since:
        starts_anew = each.has_progressed or any(node in excluded for node in each.excluded)
        count = 0 if starts_anew else count + (each.outcome in failures)
    if count > config.max_retries_without_progress:
        return f"{count} attempts in a row saved nothing (max_retries_without_progress)"
    return None


def _give_up(job: JobFolder, config: Config, attempts: list[Attempt], why: str) -> str:
    last = attempts[-1]
    last.error = f"{(last.error or last.outcome).rstrip('.')}. No more attempts: {why}"
    last.outcome = "failed"
    write_attempts(job, attempts)
    line = f"The job has failed: {last.error}."
    notify(job, config, "end", line, step=last.last_step)
    return line


def _muted(config: Config) -> Config:
    return config.changed(notify_command=None)


def _write_exclusions(job: JobFolder, own: list[Attempt], avoided_by_owner: list[str]) -> None:
    """Writes the list that is to replace SLURM's own, once the job has excluded any node."""
    if any(each.excluded for each in own):
        write_text(job.exclusions, ",".join([*avoided_by_owner, *excluded_nodes(own)]))


def _log_of(job: JobFolder, attempt: Attempt) -> str:
    return tail(slurm_log(job.root, attempt.slurm_job)).rpartition(" begins after step ")[2]


def _first_error(log: str, status: dict[str, Any]) -> str:
    """Returns the first error in an attempt's log, as the others most often follow from it."""
    for pattern in (r"^Error: (.+)", r"^srun: error: (.*(?:Killed|fault|Memory|Bus error).*)"):
        if found := re.search(pattern, log, re.MULTILINE):
            return found[1]
    found = re.search(r"^(?:\[rank\d+\]: |srun: )?([\w.]*[eE]rror: .+)", log, re.MULTILINE)
    if found:
        return found[1]
    return status.get("reason") or "the log does not say why"
