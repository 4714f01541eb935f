"""Jobs that meet bad nodes, on a real SLURM with nodes to spare."""

import json
import shlex
import subprocess
from collections import Counter

import pytest
import torch

from maester.cli import main
from maester.job.attempts_file import read_attempts
from maester.job.folder import JobFolder
from maester.monitor.goodput import seconds_by_use
from maester.slurm import queued
from tests.support.jobs import checkpoint_tensors, layout, metrics_of, repeatable, run_job
from tests.support.live import wait_until, write_config
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

# SLURM gives the job the first two nodes that it does not avoid.
FAULTS = {
    "node1": {"fault": "slow", "from_step": 1, "seconds": 0.5},
    "node3": {"fault": "crash", "from_step": 33},
    "node2": {"fault": "hang", "from_step": 43},
    "node5": {"fault": "flip", "from_step": 53},
}
SETTINGS = {"train_num_steps": 60, "checkpoint_interval": 10, "train_batch_size": 4}
ON_TWO_NODES = {"site": "local", "partition": "roomy", "num_nodes": 2, "enable_preflight": False}


def run_to_its_end(config, folder):
    assert main(["submit", str(write_config(config, folder))]) == 0
    job = JobFolder.of(config)
    wait_until(lambda: not queued(job.root), patience=1800, pause=1)
    return job, read_attempts(job)


def shown_by_slurm(attempt):
    return subprocess.check_output(
        ["scontrol", "show", "job", attempt.slurm_job], text=True
    ).split()


def test_a_job_moves_off_each_bad_node_and_ends_as_an_undisturbed_one(
    slurm, tiny, tmp_path, monkeypatch, capsys
):
    unbroken = tiny(job_name="unbroken", **SETTINGS, **layout(shard=2))
    expected = repeatable(run_job(unbroken))
    heard = tmp_path / "heard.jsonl"
    monkeypatch.setenv("FAULTS", json.dumps(FAULTS))
    config = tiny(
        plugins=[ROOT / "tests/support/faulty_nodes.py"],
        notify_command=f"cat >>{shlex.quote(str(heard))}; exit 1",
        mail_user="owner@localhost",
        slow_node_seconds=1,
        slow_node_ratio=4,  # The test's own machine may be busy.
        train_timeout_seconds=20,
        checkpoint_async=False,
        **SETTINGS | ON_TWO_NODES,
    )
    job, attempts = run_to_its_end(config, tmp_path)

    found = [
        (each.nodes, [(x, each.evidence_against(x).kind) for x in each.blamed], each.excluded)
        for each in attempts
    ]
    assert found == [
        ("node1,node2", [("node1", "slow")], ["node1"]),
        ("node2,node3", [("node3", "crash")], []),
        ("node2,node3", [("node3", "crash")], ["node3"]),
        ("node2,node4", [("node2", "hang")], []),
        ("node2,node4", [("node2", "hang")], ["node2"]),
        ("node4,node5", [("node5", "corrupt")], ["node5"]),
        ("node4,node6", [], []),
    ]
    assert 0 < attempts[0].evidence[0].step <= attempts[0].last_step  # It has saved first.
    assert not any(each.refused_allocations for each in attempts)
    shown = {"JobState=COMPLETED", f"ExcNodeList={','.join(FAULTS)}", "MailUser=owner@localhost"}
    assert shown <= {*shown_by_slurm(attempts[-1])}

    assert repeatable(metrics_of(config)) == expected
    ours, theirs = (checkpoint_tensors(JobFolder.of(x).checkpoint(60)) for x in (config, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    events = [json.loads(line) for line in heard.read_text().splitlines()]
    counts = Counter(each["event"] for each in events if each["event"] != "spike")
    assert counts == {
        **{"start": 7, "slow": 1, "stall": 2, "corrupt": 1},
        **{"failure": 5, "excluded": 4, "end": 1},
    }
    assert [each["node"] for each in events if each["event"] == "excluded"] == list(FAULTS)

    seconds = seconds_by_use(job)
    assert sum(seconds.values()) == pytest.approx(attempts[-1].ended - attempts[0].queued, abs=2)
    assert all(seconds[use] for use in seconds.keys() - {"evaluating", "stopped"})
    assert seconds["failing"] >= 2 * config.train_timeout_seconds
    capsys.readouterr()
    assert main(["status", str(job.root)]) == 0
    assert "node1 (slow), node3 (crash), node2 (hang), node5 (corrupt)" in capsys.readouterr().out


# Whichever node has rank 1 fails on the same batch.
FAULT_OF_THE_DATA = """
import os
from maester import plugins

@plugins.register_objective("picky")
class Picky(plugins.Objective):
    def loss(self, model, microbatch):
        if os.environ.get("SLURM_PROCID") == "1":
            raise RuntimeError("this batch has no answer")
        return model.cross_entropy(microbatch)
"""


def test_a_fault_that_follows_its_rank_leaves_only_the_owners_exclusions(slurm, tiny, tmp_path):
    (plugin := tmp_path / "picky.py").write_text(FAULT_OF_THE_DATA)
    (site := tmp_path / "site.toml").write_text('extends = "local"\nsbatch = ["--exclude=node3"]')
    config = tiny(plugins=[plugin], objective="picky", **SETTINGS | ON_TWO_NODES | {"site": site})
    job, attempts = run_to_its_end(config, tmp_path)
    assert [(each.nodes, each.spare_nodes, each.outcome) for each in attempts] == [
        ("node1,node2", 3, "crashed"),
        ("node1,node2", 3, "crashed"),
        ("node1,node4", 2, "failed"),
    ]
    assert (attempts[-1].blamed, attempts[-1].readmitted) == ([], ["node2"])
    assert job.exclusions.read_text() == "node3"


def test_a_first_node_that_cannot_start_python_is_left(slurm, tiny, tmp_path):
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\necho "$2 on $SLURMD_NODENAME."\n[ "$SLURMD_NODENAME" != node1 ]'
    )
    python.chmod(0o755)
    (site := tmp_path / "site.toml").write_text('extends = "local"\npython = "./python"')
    job, _ = run_to_its_end(tiny(site=site, enable_preflight=False), tmp_path)
    log = next(job.root.glob("logs/slurm-*")).read_text()
    assert log.count("attempt on node1.") == 2 and "train on node2." in log
