"""What a job outside SLURM tells its owner, and what it notes in its timeline."""

import json
import shlex
from itertools import groupby
from unittest import mock

import pytest

from maester.job.events import finish_notifying
from maester.job.folder import JobFolder
from maester.monitor.goodput import seconds_by_use
from maester.monitor.sinks import open_sinks
from maester.monitor.timeline import read_marks
from maester.training.trainer import Trainer
from tests.support.jobs import train_on
from tests.support.ranks import run_ranks


@pytest.fixture
def owner(tmp_path):
    """Gives the setting by which a job tells its owner, and a function for what that has heard."""
    path = tmp_path / "heard.jsonl"
    path.touch()

    def heard():
        events = sorted(map(json.loads, path.read_text().splitlines()), key=lambda x: x["time"])
        return [(each["event"], each["step"], each["message"]) for each in events]

    return {"notify_command": f"cat >>{shlex.quote(str(path))}"}, heard


def train_and_notify(world, config):
    try:
        return train_on(world, config)
    finally:
        finish_notifying()


def test_only_rank_0_tells_of_the_start_and_the_end_and_notes_the_time(tiny, toy, owner):
    setting, heard = owner
    config = tiny(
        dataset={"eval_dirs": [toy / "held-out"]},
        data_parallel_shard_degree=2,
        train_batch_size=4,
        log_freq=2,
        checkpoint_interval=2,
        eval_interval=3,
        eval_num_batches=1,
        train_num_steps=4,
        **setting,
    )
    assert run_ranks(2, train_and_notify, config) == [0, 0]
    assert heard() == [
        ("start", 0, "The job has started after step 0, on 2 rank(s)."),
        ("end", 4, "The job has finished."),
    ]
    marks = read_marks(job := JobFolder.of(config))
    changes = [(name, next(same).step) for name, same in groupby(marks, lambda x: x.activity)]
    assert [each for each in changes if each[0] != "training"] == [
        *(("starting", 0), ("saving", 2), ("evaluating", 3), ("evaluating", 4)),
        *(("saving", 4), ("saving", 4), ("stopped", None)),
    ]
    assert [each.step for each in marks if each.is_logged] == [1, 2, 3, 4]
    used = {use for use, seconds in seconds_by_use(job).items() if seconds}
    assert used == {"starting", "training", "saving", "evaluating"}


def crash_and_notify(world, config):
    crashing = mock.patch.object(Trainer, "update", side_effect=OSError("The card is gone."))
    with crashing, pytest.raises(OSError, match="The card"):
        train_and_notify(world, config)


def test_a_failure_is_told_with_its_reason(tiny, owner):
    setting, heard = owner
    run_ranks(1, crash_and_notify, tiny(**setting))
    message = "The job has failed: The card is gone."
    assert sorted(heard()[1:]) == [("end", None, message), ("failure", None, message)]


def test_a_spike_is_told_once_at_its_first_step(tiny, owner):
    setting, heard = owner
    (job := JobFolder.of(config := tiny(**setting))).root.mkdir(parents=True)
    sinks = open_sinks(config, 0, pytest.fail)
    for step, loss in enumerate([3.0, 2.9, 2.95, 2.8, 2.85, 2.8, 6.0, 7.0, 2.8, 2.7], start=1):
        for sink in sinks:
            sink.write(step, {"loss": loss})
    finish_notifying()
    assert heard() == [("spike", 7, "The loss has spiked to 6.0000 at step 7.")]
    assert not job.notify_log.read_text()
