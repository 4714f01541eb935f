"""The disk and the time limit that a submitted job needs."""

import json
import os
import re
import shutil
from functools import partial

import pytest

from maester.cluster.submit import submit
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.resolve.plan import plan_report
from tests.support.commands import printed
from tests.support.jobs import run_job


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins for the commands of a cluster with three partitions."""
    (folder := tmp_path / "bin").mkdir()
    answers = {"sinfo": r"short* 30:00\nlong 2-00:00:00\nfree infinite\n", "sbatch": r"7\n"}
    for name in ("sinfo", "sbatch", "squeue"):
        (folder / name).write_text(f"#!/bin/sh\nprintf '{answers.get(name, '')}'\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, "0-00:30:00"),
        ({"partition": "long"}, "2-00:00:00"),
        ({"partition": "free"}, "1-00:00:00"),
        ({"partition": "long", "time": "5:00"}, "5:00"),
        ({"partition": "long", "gpu": "H100", "mixed_precision_param": "bfloat16"}, "0-02:00:00"),
    ],
)
def test_the_time_limit_follows_the_partition_and_the_run(tiny, settings, limit):
    script, _ = submit(tiny(**settings), True, print, print)
    assert re.search(r"--time=(\S+)", script.read_text())[1] == limit


@pytest.mark.usefixtures("slurm")
def test_a_run_that_cannot_fit_its_disk_is_refused(tiny, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2**22)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    config = partial(tiny, train_num_steps=1000, checkpoint_interval=10)
    with pytest.raises(UserError, match="Keep fewer, with checkpoint_keep_last"):
        submit(config(), False, print, print)
    assert not (JobFolder.of(config()).root / "slurm.sh").exists()
    assert submit(config(checkpoint_keep_last=2), False, print, print)[1] == "7"


@pytest.mark.usefixtures("slurm")
def test_checkpoints_that_retention_will_remove_count_as_free(tiny, monkeypatch):
    run_job(tiny(checkpoint_interval=1))
    config = tiny(train_num_steps=9, checkpoint_interval=1, checkpoint_keep_last=2)
    config = config.changed(checkpoint_keep_every=4)
    free = 1.5 * plan_report(config, 1, 0.4)["checkpoint_gib"] * 2**30
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert submit(config, False, print, print)[1] == "7"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"checkpoint_keep_last": 2},
        {"checkpoint_keep_last": 1, "checkpoint_keep_every": 3},
        {"checkpoint_keep_last": 2, "stages": [{"from_step": 6, "seq_len": 16}]},
    ],
)
def test_the_plan_gives_the_disk_that_a_job_takes(tiny, settings):
    sizes = {"dim": 128, "ffn_dim": 1024}
    config = tiny(model=sizes, train_num_steps=9, checkpoint_interval=2, seq_len=8, **settings)
    plan = plan_report(config, 1, 0.4)
    run_job(config)
    job = JobFolder.of(config)
    taken = sum(x.stat().st_size for x in job.checkpoints.rglob("*") if x.is_file()) / 2**30
    # At its largest it has one more, which is being written.
    assert plan["disk_gib"] - plan["checkpoint_gib"] == pytest.approx(taken, rel=0.05)


def test_the_plan_gives_the_cost_of_a_crash():
    def plan(*words):
        return json.loads(
            printed("plan", "llama3_70b", "--gpu=H100", "--gpus=64", "--json", *words)
        )

    usual, by_steps = plan(), plan("--checkpoint-interval-seconds=none")
    step = usual["gpu_hours"] * 3600 / 64 / 170_000
    assert 1800 <= usual["crash_seconds"] < 1800 + step
    assert by_steps["crash_seconds"] == pytest.approx(1000 * step)
    assert usual["disk_gib"] == pytest.approx(171 * 8 * usual["parameters"] / 2**30, rel=0.05)
