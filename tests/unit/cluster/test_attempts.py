"""Whether a job gets another attempt, for ends that a test cannot bring about on a real SLURM."""

import pytest

from maester.cluster.attempts import (
    CANCEL,
    DONE,
    GIVE_UP,
    LATER,
    REQUEUE,
    begin,
    end,
    read_attempts,
)
from maester.errors import Outage
from maester.job.folder import JobFolder, slurm_log

RUNNING = "RUNNING|None|N/A|"


@pytest.fixture
def attempt(tiny):
    config = tiny(max_retries=3, max_retries_without_progress=1)
    (job := JobFolder.of(config)).log(0).parent.mkdir(parents=True)

    def run(saves=None, status=None, slurm_says=RUNNING, slurm_job="1", log=""):
        if begin(job, config, slurm_job)[0]:
            return "not begun"
        slurm_log(job.root, slurm_job).write_text(log)
        if saves:
            job.checkpoint(saves).mkdir(parents=True)
        if status:
            job.write_status(*status)
        return slurm_says and (end(job, config, slurm_says)[0], read_attempts(job)[-1].outcome)

    return run


@pytest.mark.parametrize(
    ("status", "slurm_says", "expected"),
    [
        (("stopped", "SIGTERM"), "COMPLETING|None|N/A|", (DONE, "cancelled")),
        (("stopped", "SIGUSR1"), "COMPLETING|None|N/A|", (DONE, "cancelled")),
        (("stopped", "SIGTERM"), "COMPLETING|TimeLimit|N/A|", (REQUEUE, "time limit")),
        (("stopped", "SIGTERM"), f"COMPLETING|None|{2**40}|", (REQUEUE, "preempted")),
        (("stopped", "SIGTERM"), "COMPLETING|None|1000|", (DONE, "cancelled")),
        (("stopped", "SIGTERM"), RUNNING, (REQUEUE, "preempted")),
        (("stopped", "the stop file"), RUNNING, (CANCEL, "cancelled")),
        (("failed", "not finite", 5), RUNNING, (GIVE_UP, "failed")),
        (("running",), RUNNING, (REQUEUE, "crashed")),
    ],
)
def test_ends(attempt, status, slurm_says, expected):
    assert attempt(1, status, slurm_says) == expected


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("", (DONE, "cancelled")),
        ("DUE to SIGNAL Terminated ", (DONE, "cancelled")),
        ("DUE TO PREEMPTION ", (REQUEUE, "preempted")),
        ("DUE TO TIME LIMIT ", (REQUEUE, "time limit")),
        ("DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ", (DONE, "crashed")),
    ],
)
def test_the_log_tells_a_scancel_in_the_grace_time_from_other_ends(attempt, cause, expected):
    log = f"slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 {cause}***"
    assert attempt(1, None, f"COMPLETING|None|{2**40}|", log=log) == expected


def test_an_earlier_attempts_status_does_not_count(attempt):
    assert attempt(1, ("stopped", "SIGUSR1")) == (REQUEUE, "time limit")
    assert attempt() == (REQUEUE, "crashed")


def test_crashes_are_counted_since_the_last_checkpoint_and_the_last_submission(attempt):
    assert {attempt(step)[0] for step in range(1, 26)} == {REQUEUE}
    assert [attempt()[0] for _ in range(2)] == [REQUEUE, GIVE_UP]
    assert attempt(slurm_job="2")[0] == REQUEUE


def test_time_limits_are_bounded_only_without_progress(attempt):
    assert {attempt(step, ("stopped", "SIGUSR1", step))[0] for step in range(1, 9)} == {REQUEUE}
    assert [attempt(None, ("stopped", "SIGUSR1", n))[0] for n in (0, 1)] == [REQUEUE, GIVE_UP]


def test_requeues_by_slurm_itself_are_bounded_too(attempt):
    assert [attempt(slurm_says=None) for _ in range(3)] == [None, None, "not begun"]


def test_the_warning_of_the_time_limit_may_end_a_preflight(attempt):
    log = "srun: error: n1: tasks 0-7: User defined signal 1"
    assert attempt(log=log) == (REQUEUE, "time limit")


def test_outages_are_waited_out_once_the_job_has_saved(attempt):
    log = f"Error: The data for step 2 cannot be had. {Outage.of('s3://a/b', 300, 'no answer')}"
    assert [attempt(log=log)[0] for _ in range(2)] == [LATER, GIVE_UP]
    assert attempt(1, log=log, slurm_job="2") == (LATER, "outage")
    assert [attempt(log=log, slurm_job="2")[0] for _ in range(3)] == [LATER, LATER, GIVE_UP]
