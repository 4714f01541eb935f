"""Where a job's wall time went. Its goodput is the share of that time in steps that it has kept."""

import math
from itertools import pairwise, zip_longest

from maester.job.attempts_file import Attempt, read_attempts
from maester.job.folder import JobFolder
from maester.monitor.timeline import Mark, read_marks

USES = (
    *("training", "repeated steps", "starting", "saving"),
    *("evaluating", "failing", "ending", "queue", "stopped"),
)


def seconds_by_use(job: JobFolder) -> dict[str, float]:
    """Splits the time from the job's submission or first start to its last sign of life.

    A job that began before it had a timeline is counted from its first start with one, and
    without any the result is empty.
    """
    own = read_marks(job)
    if not own:
        return {}
    since = own[0].time if own[0].step else 0
    of_slurm = [each for each in _marks_of(read_attempts(job)) if each.time >= since]
    marks = sorted([*own, *of_slurm], key=lambda each: each.time)

    seconds = dict.fromkeys(USES, 0.0)
    kept = math.inf  # The job has gone back to this step at some later time.
    for mark, following in reversed(list(pairwise(marks))):
        kept = min(kept, math.inf if following.step is None else following.step)
        length = following.time - mark.time
        if following.is_start and mark.step is not None:  # Nobody saw it being killed.
            seconds["stopped"] += length
        elif mark.activity == "stopped" and following.ends_attempt:
            seconds["ending"] += length
        elif mark.activity != "training":
            seconds[mark.activity] += length
        elif mark.step is None or following.step is None or following.activity == "starting":
            seconds["failing"] += length
        else:
            share = _share_beyond(kept, mark.step, following.step)
            seconds["repeated steps"] += share * length
            seconds["training"] += (1 - share) * length
    return seconds


def _marks_of(attempts: list[Attempt]) -> list[Mark]:
    """Returns the marks of the times before and after the ranks run, which only SLURM sees."""
    marks = []
    for attempt, following in zip_longest(attempts, attempts[1:]):
        if attempt.queued and attempt.queued < attempt.began:
            marks.append(Mark(attempt.queued, "queue"))
        marks.append(Mark(attempt.began, "starting"))
        if attempt.ended:
            is_requeued = following and following.slurm_job == attempt.slurm_job
            activity = "queue" if is_requeued else "stopped"
            marks.append(Mark(attempt.ended, activity, ends_attempt=True))
    return marks


def _share_beyond(kept: float, first: int, last: int) -> float:
    """Returns which share of the steps after `first`, up to `last`, come after the step `kept`."""
    return 0.0 if last <= kept else min(1.0, (last - kept) / max(1, last - first))
