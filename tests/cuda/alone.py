"""Runs `train.py` under the null GPU as rank 0 of WORLD_SIZE, and answers for the other ranks.

WORLD_SIZE=64 python -m tests.cuda.null_gpu python tests/cuda/alone.py CONFIG [--SETTING VALUE ...]

NCCL's process group is the real one. On the host, the absent ranks echo this one.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.config
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # It registers the back end "fake".
from torch.distributed import distributed_c10d

from tests.support.delta_rule import untuned_triton

SCRIPT = Path(__file__).resolve().parents[2] / "train.py"
CARDS_IN_NODE = int(os.environ.get("NULL_GPU_COUNT", 8))


def compile_quickly():
    """Leaves out the compilers' work for speed, since no kernel runs and none can be timed."""
    torch._inductor.config.triton.autotune_pointwise = False
    os.environ |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    untuned_triton().start()


def fake_process_groups():
    """Lets any trainer start torch's process groups as rank 0 of WORLD_SIZE, without the others."""
    ranks = int(os.environ.setdefault("WORLD_SIZE", "1"))
    place = {"RANK": 0, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": min(ranks, CARDS_IN_NODE)}
    for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}).items():
        os.environ.setdefault(name, str(value))
    start, new_group = dist.init_process_group, dist.new_group
    can_split = _answer_splits()

    def without_gloo(backend):
        return backend and backend.replace("gloo", "fake")

    def start_alone(backend=None, **options):
        options |= {"rank": 0, "world_size": ranks, "store": dist.HashStore()}
        start(without_gloo(backend), **options)
        if not can_split:  # Then torch creates each group's communicator from nothing.
            dist.group.WORLD.bound_device_id = None

    def new_group_alone(*args, backend=None, **options):
        return new_group(*args, backend=without_gloo(backend), **options)

    mock.patch.multiple(dist, init_process_group=start_alone, new_group=new_group_alone).start()
    mock.patch("torch.distributed.device_mesh.new_group", new_group_alone).start()


def _answer_splits():
    """Tells the stand-in each new group's members, which NCCL would learn from the other ranks.

    Returns false under a stand-in that cannot split communicators.
    """
    library = ctypes.CDLL(None)
    if not hasattr(library, "null_gpu_announce_group"):
        return False
    split, create = dist.ProcessGroup.split_group, distributed_c10d._new_process_group_helper

    def announce(ranks):
        library.null_gpu_announce_group((ctypes.c_int * len(ranks))(*ranks), len(ranks))

    def announced_split(parent, ranks, **options):
        announce(ranks)
        return split(parent, ranks, **options)

    def announced_create(size, rank, ranks, *args, **options):
        announce(ranks)
        return create(size, rank, ranks, *args, **options)

    mock.patch.object(dist.ProcessGroup, "split_group", announced_split).start()
    mock.patch.object(distributed_c10d, "_new_process_group_helper", announced_create).start()
    return True


def do_without_the_other_ranks():
    """Fakes torch's process groups, and all that Maester's ranks tell each other on the host."""
    from maester.distributed.tree import Tree
    from maester.distributed.world import World

    fake_process_groups()
    alone = dist.HashStore(), Tree()
    mock.patch("maester.distributed.world.meet_other_ranks", return_value=alone).start()
    # An echo of this rank's card would look like a card that two ranks share.
    mock.patch("maester.distributed.world.device_identity", return_value=None).start()
    mock.patch.multiple(
        World,
        gather_on_rank0=lambda world, value: [value] * world.size,
        scatter=lambda world, values: values[0],
    ).start()
    # Drawing a large model's weights would take a third of the time.
    mock.patch("maester.training.loading.initial_weights", _zeros).start()


def _zeros(seed, name, spec, part):
    return torch.zeros(()).expand([each.stop - each.start for each in part])


def even_routing(config):
    """Returns the variables by which the host reads that all expert ranks send it equal shares.

    Each token is taken to choose its experts at random. The host reads pairs of counts: of the
    tokens that go from one rank to another, and of their choices there.
    """
    from maester.models.layers.moe import chance_of_a_rank
    from maester.models.registry import resolve_architecture

    if (ranks := config.expert_parallel_degree) == 1:
        return {}
    chunks, model = config.expert_parallel_chunks or 2, resolve_architecture(config, 1)
    tokens = config.microbatch_size * config.seq_len // config.context_parallel_degree // chunks
    sent = round(tokens * chance_of_a_rank(model.n_experts, model.n_active_experts, ranks))
    return {
        "NULL_GPU_LIST_LENGTH": str(4 * ranks * chunks),
        "NULL_GPU_LIST_EVEN": str(sent),
        "NULL_GPU_LIST_ODD": str(tokens * model.n_active_experts // ranks),
    }


def _route_evenly():
    """Sets those variables once the job has read its settings, unless the caller has set them."""
    from maester.training import startup

    run_job = startup.run_job

    def run_with_even_routing(config, *args):
        if "NULL_GPU_LIST_LENGTH" not in os.environ:
            os.environ |= even_routing(config)
        return run_job(config, *args)

    mock.patch.object(startup, "run_job", run_with_even_routing).start()


def run_train_script(words):
    sys.argv = [str(SCRIPT), *words]
    runpy.run_path(str(SCRIPT), run_name="__main__")


if __name__ == "__main__":
    sys.path[0] = str(SCRIPT.parent)  # The job runs this clone's code, as `python train.py` does.
    compile_quickly()
    do_without_the_other_ranks()
    _route_evenly()
    run_train_script(sys.argv[1:])
