"""A device that computes wrong numbers is found, and its numbers never reach a checkpoint."""

import math

import numpy as np
import pytest

from maester.job.evidence import read_evidence
from maester.job.folder import JobFolder
from maester.parallel.model import ParallelModel
from maester.training.trainer import Trainer
from tests.support.compare import assert_all_equal
from tests.support.jobs import checkpoint_tensors, layout, metrics_of, repeatable
from tests.support.nodes import FAULTY, run_on_nodes, train_as_a_node
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config

SETTINGS = FAULTY | {
    "train_batch_size": 4,
    "train_num_steps": 12,
    "log_freq": 4,
    "checkpoint_interval": 4,
    "checkpoint_keep_last": 1,
    "model_weights_only": False,
}
REPLICAS = SETTINGS | layout(replicate=2)


@pytest.fixture(scope="module")
def undisturbed(toy, tmp_path_factory):
    config = tiny_config(toy, tmp_path_factory.mktemp("undisturbed"), **REPLICAS)
    assert run_on_nodes(config) == 0
    assert "Warning" not in JobFolder.of(config).log(0).read_text()
    return config


def assert_same_run(config, other):
    assert repeatable(metrics_of(config)) == repeatable(metrics_of(other))
    last = config.train_num_steps
    assert_all_equal(
        *(checkpoint_tensors(JobFolder.of(x).checkpoint(last)) for x in (config, other))
    )


def blamed(config):
    return [(each.kind, each.node) for each in read_evidence(JobFolder.of(config))]


@pytest.mark.parametrize(
    ("fault", "seen", "nodes"),
    [
        ("flip", "number(s) of a matmul wrong", ["node1"]),
        ("nan", "a batch of step 6 added nan to the loss on one device", ["node1"]),
        pytest.param(
            "spike_once", "from the same weights and data", ["node1"], marks=pytest.mark.slow
        ),
        ("weight_once", "differ from a replica's", ["node0", "node1"]),
    ],
)
def test_a_corrupt_node_ends_the_attempt_at_the_last_good_checkpoint(
    tiny, undisturbed, fault, seen, nodes
):
    config = tiny(**REPLICAS)
    job = JobFolder.of(config)
    assert run_on_nodes(config, {1: {"fault": fault, "from_step": 6}}, has_spare_nodes=True) == 1
    assert (job.read_status()["state"], job.saved_steps()) == ("failed", [4])
    assert seen in job.read_status()["reason"]
    assert sorted(blamed(config)) == [("corrupt", node) for node in nodes]
    if fault == "flip":
        assert run_on_nodes(config) == 0
        assert_same_run(config, undisturbed)


@pytest.mark.parametrize(
    ("step", "back"),
    [pytest.param(2, "its start", marks=pytest.mark.slow), (7, "the checkpoint of step 4")],
)
def test_after_a_fault_that_passes_the_job_goes_back_by_itself(tiny, undisturbed, step, back):
    config = tiny(**REPLICAS)
    assert run_on_nodes(config, {0: {"fault": "nan_once", "from_step": step}}) == 0
    assert (
        f"rank 0 on node0. The job goes back to {back}." in JobFolder.of(config).log(0).read_text()
    )
    assert_same_run(config, undisturbed)
    assert not blamed(config)


def test_a_lone_device_that_stays_wrong_fails_the_job_and_its_last_steps_are_not_saved(tiny):
    config = tiny(**SETTINGS | {"train_num_steps": 7, "checkpoint_async": False})
    assert run_on_nodes(config, {0: {"fault": "flip", "from_step": 7}}) == 1
    job = JobFolder.of(config)
    assert job.saved_steps() == [4]
    assert job.log(0).read_text().count("The job goes back") == 2


def test_the_checks_also_come_between_checkpoints_unless_they_are_off(tiny):
    settings = SETTINGS | {"checkpoint_interval": 100, "log_freq": 2}
    flip = {0: {"fault": "flip", "from_step": 3, "to_step": 9}}
    config = tiny(corruption_check_interval=5, **settings)
    assert run_on_nodes(config, flip, has_spare_nodes=True) == 1
    assert [each.step for each in read_evidence(JobFolder.of(config))] == [6]
    unchecked = tiny(job_name="unchecked", **settings).changed(corruption_check_interval=None)
    assert run_on_nodes(unchecked, {0: {"fault": "flip"}}) == 0


def _train_on_bad_data(world, configs, factors):
    """`factors` maps a step to what the loss of its first sequence's microbatch is multiplied by,
    on whichever rank has that sequence."""
    accumulate, cross_entropy = Trainer.accumulate_gradients, ParallelModel.cross_entropy
    sequences, step = {}, [0]

    def note_the_sequence(trainer, batch, *args):
        step[0] = trainer.step
        if trainer.step not in sequences:
            sequences[trainer.step] = world.tree.broadcast(batch["input_ids"][0])
        return accumulate(trainer, batch, *args)

    def faulty(model, microbatch):
        is_bad = np.array_equal(microbatch["input_ids"][0], sequences[step[0]])
        return cross_entropy(model, microbatch) * (factors.get(step[0], 1) if is_bad else 1)

    Trainer.accumulate_gradients, ParallelModel.cross_entropy = note_the_sequence, faulty
    return [train_as_a_node(world, config) for config in configs]


ONE_CYCLE = {
    "scheduler": "torch.optim.lr_scheduler.OneCycleLR",
    "scheduler_cfg": {"max_lr": 0.01, "total_steps": 12},
    "warmup_steps": None,
    "optimizer_groups": [{"opt_class": "torch.optim.AdamW"}],
}


@pytest.mark.parametrize(
    "settings",
    [
        layout(shard=2, expert=2) | {"family": "qwen3_moe"},
        pytest.param(
            layout(shard=2) | {"mixed_precision_param": "float16"}, marks=pytest.mark.slow
        ),
        pytest.param(layout(shard=2) | ONE_CYCLE, marks=pytest.mark.slow),
        pytest.param(layout(pipeline=2) | {"qk_clip_threshold": 0.01}, marks=pytest.mark.slow),
        pytest.param(layout(shard=2) | {"lora": {"dropout": 0.5}}, marks=pytest.mark.slow),
    ],
    ids=["experts", "float16", "scheduled-betas", "pipeline", "dropout"],
)
def test_bad_data_blames_no_device_and_its_replay_changes_nothing(tiny, settings):
    checked = tiny(job_name="checked", **SETTINGS | settings)
    plain = checked.changed(job_name="plain", corruption_check_interval=None)
    factors = {5: 30.0, 7: math.nan, 10: math.inf}
    if checked.mixed_precision_param == "float16":
        factors |= {5: math.nan, 6: 1e6}  # The overflow is not replayed, but is among those held.
    assert run_ranks(2, _train_on_bad_data, [checked, plain], factors) == [[0, 0], [0, 0]]
    log = JobFolder.of(checked).log(0).read_text()
    assert log.count("in a replay too") == 3 and "goes back" not in log
    assert "replay" not in JobFolder.of(plain).log(0).read_text().replace(str(checked.dump_dir), "")
    assert_same_run(checked, plain)


@pytest.mark.slow
def test_healthy_replicas_agree_beside_shards_and_tensor_ranks(tiny):
    muon = {"opt_class": "maester.optimizers.Muon", "min_dim": 2, "opt_cfg": {"normuon_beta": 0.9}}
    groups = [muon, {"opt_class": "torch.optim.AdamW"}]
    sizes = layout(replicate=2, shard=2, tensor=2, expert=2) | {"train_batch_size": 2}
    settings = SETTINGS | sizes | {"optimizer_groups": groups, "train_num_steps": 8}
    config = tiny("qwen3_moe", **settings)
    fault = {6: {"fault": "weight_once", "from_step": 8}}
    assert run_on_nodes(config, fault, has_spare_nodes=True) == 1
    assert JobFolder.of(config).saved_steps() == [4]
    assert sorted(blamed(config)) == [("corrupt", "node2"), ("corrupt", "node6")]
