import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.errors import SharedError, UserError
from maester.hardware.device import gpu_count
from maester.launcher import Launch
from maester.parallel.context import shard_sequence
from tests.support.ranks import run_ranks

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({}, Launch()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, Launch()),  # A batch script.
        (MASTER | SRUN, Launch(9, 16, 1, is_one_node=False)),
        (MASTER | SRUN | TORCHRUN, Launch(3, 4, 3, is_one_node=True)),
    ],
)
def test_launchers(environment, launch):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert Launch.from_environment() == launch


def test_srun_without_a_master():
    with (
        mock.patch.dict(os.environ, SRUN, clear=True),
        pytest.raises(UserError, match="MASTER_ADDR"),
    ):
        Launch.from_environment()


def _agree(world):
    with pytest.raises(SharedError, match="only on rank 1"), world.agreeing():
        if world.rank == 1:
            raise UserError("only on rank 1")
    return world.from_rank0(lambda: world.rank), world.all_reduce_max(world.rank, -world.rank)


def test_ranks_share_results_and_errors():
    assert run_ranks(3, _agree) == [(0, [2, 0])] * 3


def _claim_a_gpu(world):
    with mock.patch("maester.distributed.world.device_identity", return_value=world.rank % 2):
        world.require_a_device_each()


def test_two_ranks_on_one_gpu_are_refused():
    run_ranks(2, _claim_a_gpu)
    with pytest.raises(SharedError, match="Ranks 0 and 2 would share a GPU"):
        run_ranks(3, _claim_a_gpu)


def _causal_work(world):
    mesh = Mesh.build(ParallelDims(cp=4), world.device)
    return shard_sequence(torch.arange(64)[None], mesh.context)[0].tolist()


def test_context_ranks_have_equal_shares_of_a_causal_mask():
    places = run_ranks(4, _causal_work)
    assert sorted(place for own in places for place in own) == list(range(64))
    assert len({sum(own) for own in places}) == 1


def _wait_for_a_late_rank(world):
    mesh = Mesh.build(ParallelDims(dp_shard=2, tp=2), world.device)
    mesh.set_timeout(1)
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=mesh.tensor.get_group())
    else:
        time.sleep(0.1)
    return True


@pytest.mark.skipif(gpu_count() > 0, reason="NCCL ends the process on a timeout.")
def test_the_timeout_reaches_the_meshs_groups():
    assert all(run_ranks(4, _wait_for_a_late_rank))


@pytest.mark.parametrize(("users", "threads"), [({}, "4"), ({"OMP_NUM_THREADS": "1"}, "None")])
def test_ranks_share_the_cores_unless_the_user_has_set_the_threads(users, threads):
    """The parent stands in for torchrun, which sets one thread where nothing is set."""
    rank = "import maester.launcher as x; x.usable_cores = lambda: 8; print(x.threads_to_use())"
    given = {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "0", "LOCAL_WORLD_SIZE": "2"}
    parent = f"import os, subprocess as s, sys; os.environ |= {given}; s.run(sys.argv[1:])"
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | users
    command = [sys.executable, "-c", parent, sys.executable, "-c", rank]
    assert subprocess.check_output(command, env=environment, text=True).strip() == threads
