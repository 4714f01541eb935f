"""Jobs across hosts that disagree, and with other jobs on their network."""

import shutil
import sys
import time
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from maester.job.folder import JobFolder
from tests.support.jobs import column, layout, metrics_of, repeatable, run_job
from tests.support.live import write_config
from tests.support.network import PORT, Network, ended
from tests.support.paths import ROOT

TWO_RANKS = layout(shard=2) | {"train_batch_size": 4}
DIES_ONCE = """
import os, pathlib
from maester import plugins

@plugins.register_sink("dies once")
class Dies:
    def __init__(self, config, steps_done): ...
    def close(self, failed): ...
    def write(self, step, metrics):
        if step == 3 and not (mark := pathlib.Path(__file__).with_name("died")).exists():
            mark.touch()
            os._exit(1)
"""


@pytest.fixture
def network(tmp_path):
    with closing(Network(2, tmp_path)) as hosts:
        yield hosts


def train(network, config, folder):
    path = write_config(config, folder)
    return ended(*(network.start_rank(n, n, "train", path) for n in range(2)))


def change_one_weight(path):
    weights = load_file(path)
    weights["model.embed_tokens.weight"][200, 7] += 1
    save_file(weights, path)


@pytest.mark.parametrize("kind", ["weights", "teacher", "checkpoint"])
def test_a_hosts_stale_copy_of_weights_is_refused(network, tiny, tmp_path, kind):
    run_job(base := tiny(job_name="base", train_num_steps=1))
    run_job(other := tiny(job_name="other", train_num_steps=1, seed=1))
    if kind == "checkpoint":
        start, stale = (JobFolder.of(each).checkpoint(1) for each in (base, other))
    else:
        stale = shutil.copytree(start := JobFolder.of(base).export, tmp_path / "stale")
        change_one_weight(stale / "model.safetensors")
    network.mount(1, stale, start)
    named = (
        {"distillation": {"teacher": start}} if kind == "teacher" else {"forced_load_path": start}
    )
    statuses, output = train(network, config := tiny(**TWO_RANKS, **named), tmp_path)
    assert statuses == [2, 2] and not JobFolder.of(config).last_step()
    assert f"{start}/" in output and "is not the same on node1 (rank 1)" in output


def test_true_copies_and_names_on_loopback_give_the_same_run(network, tiny, tmp_path):
    """Debian maps each host's own name to 127.0.1.1."""
    run_job(base := tiny(job_name="base", train_num_steps=1))
    start = JobFolder.of(base).export
    network.mount(1, shutil.copytree(start, tmp_path / "copy"), start)
    network.set_names(0, {"node0": "127.0.1.1"})
    network.set_names(1, {"node0": "10.9.0.1", "node1": "127.0.1.1"})
    statuses, output = train(network, config := tiny(forced_load_path=start, **TWO_RANKS), tmp_path)
    assert statuses == [0, 0], output
    expected = run_job(config.changed(job_name="on one host"))
    assert repeatable(metrics_of(config)) == repeatable(expected)


@pytest.mark.parametrize("kind", ["maester", "plug-in"])
def test_a_host_with_other_code_is_refused(network, tiny, tmp_path, kind):
    (plugin := tmp_path / "mine.py").write_text("")
    original = plugin if kind == "plug-in" else ROOT / "maester/seeds.py"
    (changed := tmp_path / "changed.py").write_text(original.read_text() + "# Another version.\n")
    network.mount(1, changed, original)
    statuses, output = train(network, tiny(plugins=[plugin], **TWO_RANKS), tmp_path)
    assert statuses == [2, 2] and f"{original.name} is not the same on node1" in output


@pytest.mark.parametrize("unshared", ["jobs", "scratch"])
def test_a_host_that_does_not_share_the_folder_is_refused(network, tiny, tmp_path, unshared):
    job = JobFolder.of(config := tiny(**TWO_RANKS))
    for folder in (job.root, tmp_path / "scratch", tmp_path / "own disk"):
        folder.mkdir(parents=True)
    job.checkpoints.symlink_to(tmp_path / "scratch")
    network.mount(1, tmp_path / "own disk", tmp_path / unshared)
    statuses, output = train(network, config, tmp_path)
    assert statuses == [2, 2] and [*job.root.iterdir()] == [job.checkpoints]
    assert f"Rank 1 on node1 does not see what node0 writes to {tmp_path / unshared}" in output


def test_another_jobs_rank_neither_joins_nor_delays_it(network, tiny, tmp_path):
    stages = [{"from_tokens": 3 * 8 * 48, "seq_len": 32}]
    ours = write_config(config := tiny(stages=stages, **TWO_RANKS), tmp_path)
    (tmp_path / "other").mkdir()
    theirs = write_config(tiny(job_name="other", **TWO_RANKS), tmp_path / "other")
    leader = network.start_rank(0, 0, "train", ours)
    statuses, output = ended(network.start_rank(1, 1, "train", theirs))
    assert statuses == [2] and f"Port {PORT} of node0 belongs to another job" in output

    late = [
        network.start_rank(1, 1, "train", x, "--init-timeout-seconds=9") for x in (ours, theirs)
    ]
    statuses, output = ended(leader, *late)
    assert statuses == [0, 0, 2], output
    assert column(metrics_of(config), "step") == [1, 2, 3, 4, 5, 6]


def test_a_master_that_resolves_to_loopback_is_named_in_time(network, tiny, tmp_path):
    network.set_names(1, {"node0": "127.0.1.1"})
    began = time.monotonic()
    statuses, output = train(network, tiny(init_timeout_seconds=3, **TWO_RANKS), tmp_path)
    assert statuses == [2, 2] and "Traceback" not in output and time.monotonic() - began < 60
    assert "node1 cannot reach rank 0 at node0" in output and "stands for 127.0.1.1" in output
    assert "The rank(s) 1 did not join" in output


def test_torchrun_restarts_a_job_across_hosts(network, tiny, tmp_path):
    (plugin := tmp_path / "dies.py").write_text(DIES_ONCE)
    saves = {"checkpoint_interval": 2, "checkpoint_async": False}
    path = write_config(config := tiny(plugins=[plugin], **saves, **TWO_RANKS), tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    torchrun += ["--master-addr=node0", f"--master-port={PORT}"]
    agents = [
        network.start(n, [*torchrun, f"--node-rank={n}", ROOT / "train.py", path]) for n in range(2)
    ]
    statuses, output = ended(*agents)
    assert statuses == [0, 0] and JobFolder.of(config).read_status()["starts"] == [0, 2], output
    expected = run_job(tiny(job_name="unbroken", **TWO_RANKS))
    assert repeatable(metrics_of(config)) == repeatable(expected)
