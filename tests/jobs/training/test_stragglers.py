"""A slow rank is named in every layout, and only a node that stays slow ends an attempt."""

import json
import time

import pytest
import torch

from maester.job.evidence import read_evidence
from maester.job.folder import JobFolder
from maester.models.layers.feed_forward import FeedForward
from tests.support.jobs import layout, metrics_of, repeatable, run_job
from tests.support.nodes import FAULTY, run_on_nodes, train_as_a_node
from tests.support.ranks import run_ranks

SHORT = FAULTY | {"train_batch_size": 4, "enable_checkpoint": False, "model_weights_only": False}
PAUSE = 0.5
"""A pause in each block is far longer than the tiny model's step, even on a busy machine."""


def _run_each(world, jobs):
    return [train_as_a_node(world, config, faults) for config, faults in jobs]


def _assert_named(config, rank, part="compute"):
    line = metrics_of(config)[-1]
    assert (line["slowest_rank"], line["slowest_node"]) == (rank, f"node{rank}"), config.job_name
    # If the others' waiting counted as their own time, the ratio would be near 1.
    assert line["slowest_rank_ratio"] > 2, (config.job_name, line)
    other = "data" if part == "compute" else "compute"
    assert line[f"slowest_rank_{part}_seconds"] >= PAUSE
    assert line[f"slowest_rank_{part}_seconds"] > 2 * line[f"slowest_rank_{other}_seconds"]
    assert f"slowest rank {rank} on node{rank}" in JobFolder.of(config).log(0).read_text()


def test_a_slow_rank_is_named_in_each_kind_of_parallelism(tiny):
    settings = SHORT | {"train_num_steps": 2}
    cases = {
        "fsdp": (layout(shard=2), 1),
        "tensor": (layout(tensor=2), 1),
        "context": (layout(context=2), 0),
        "expert": (layout(shard=2, expert=2) | {"family": "qwen3_moe"}, 1),
        "first-stage": (layout(pipeline=2), 0),
        "last-stage": (layout(pipeline=2), 1),
    }
    jobs = [
        (tiny(job_name=name, **settings, **more), {rank: {"fault": "slow", "seconds": PAUSE}})
        for name, (more, rank) in cases.items()
    ]
    hungry = tiny(job_name="data", **settings, **layout(shard=2))
    slow_data = {1: {"fault": "slow_data", "seconds": 2 * PAUSE}}
    run_ranks(2, _run_each, [*jobs, (hungry, slow_data)])
    for config, (rank,) in jobs:
        _assert_named(config, rank)
    _assert_named(hungry, 1, "data")


@pytest.mark.slow
def test_a_slow_rank_is_named_where_all_kinds_meet(tiny):
    sizes = layout(shard=2, tensor=2, expert=2, pipeline=2) | {"train_batch_size": 2}
    config = tiny("qwen3_moe", train_num_steps=3, log_freq=3, **SHORT | sizes)
    run_on_nodes(config, {5: {"fault": "slow", "seconds": 3 * PAUSE}})
    _assert_named(config, 5)


def _train_with_slow_kernels(world, config):
    """Slows rank 1 inside the compiled blocks, between their collectives."""

    @torch.library.custom_op("tests::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        time.sleep(PAUSE * world.rank)
        return x.clone()

    pause.register_fake(torch.empty_like)
    pause.register_autograd(lambda _, grad: grad)
    forward = FeedForward.forward
    FeedForward.forward = lambda self, x: forward(self, pause(x))
    return train_as_a_node(world, config)


@pytest.mark.slow
def test_waiting_inside_compiled_blocks_is_not_a_ranks_own_time(tiny):
    settings = SHORT | layout(tensor=2) | {"compile": True, "plugins": []}
    config = tiny(train_num_steps=3, **settings)
    run_ranks(2, _train_with_slow_kernels, config)
    _assert_named(config, 1)


def test_a_node_that_stays_slow_ends_the_attempt_only_if_there_is_another(tiny, tmp_path):
    events = tmp_path / "events.jsonl"
    settings = FAULTY | layout(shard=2) | {"train_batch_size": 4, "train_num_steps": 12}
    watchful = settings | {"slow_node_seconds": 0, "notify_command": f"cat >> {events}"}
    slow = {1: {"fault": "slow", "seconds": PAUSE / 4}}

    config = tiny(job_name="submitted", **watchful)
    job = JobFolder.of(config)
    assert run_on_nodes(config, slow, has_spare_nodes=True) == 0
    status = job.read_status()
    assert (status["state"], status["reason"], job.saved_steps()) == ("stopped", "a slow node", [7])
    assert [(x.kind, x.node, x.rank) for x in read_evidence(job)] == [("slow", "node1", 1)]

    alone = tiny(job_name="alone", **watchful)
    assert run_on_nodes(alone, slow) == 0
    assert JobFolder.of(alone).log(0).read_text().count("A node is slow: rank 1 on node1") == 1
    assert not read_evidence(JobFolder.of(alone))
    told = [json.loads(line) for line in events.read_text().splitlines()]
    assert [(x["job"], x["node"]) for x in told if x["event"] == "slow"] == [
        ("submitted", "node1"),
        ("alone", "node1"),
    ]
    resumed = run_job(tiny(job_name="submitted", **settings))
    assert repeatable(resumed) == repeatable(metrics_of(alone))
