"""The large recipes, on one rank of a fake process group and with tensors that have no memory."""

import resource
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # In torch 2.10 they are not there by default.
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from maester.config import load_config
from maester.distributed.tree import Tree
from maester.distributed.world import World
from maester.parallel.shards import local
from maester.resolve.run import resolve
from maester.training import trainer as trainer_module
from tests.support.live import before_call
from tests.support.marks import slow
from tests.support.ranks import run_alone


def _trace_a_step(config, ranks):
    dist.init_process_group("fake", rank=ranks // 3, world_size=ranks, store=FakeStore())
    world = World(dist.get_rank(), ranks, torch.device("cpu"), Tree())
    # The mesh needs real tensors, so not earlier.
    before_call(
        "maester.models.decoder:Decoder.to_empty",
        1,
        FakeTensorMode(allow_non_fake_inputs=True).__enter__,
    )
    with mock.patch.object(trainer_module, "connect"):  # The fake group's sums are all wrong.
        trainer = trainer_module.Trainer(resolve(config, ranks, world.device), world)
    counting = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
    with closing(trainer.batches()) as batches, counting as exchanges:
        trainer.train_step(next(batches))
    return {
        "held": sum(local(p).numel() for p in trainer.parameters.values()),
        "total": sum(p.numel() for p in trainer.parameters.values()),
        "stepped": all(trainer.optimizers.states().values()),
        "exchanges": exchanges.call_count,
        "gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


@pytest.mark.parametrize(("recipe", "ranks"), [slow("llama3_8b", 256), ("llama3_70b", 1024)])
def test_a_step_is_traced_in_little_host_memory(toy, tmp_path, recipe, ranks):
    here = {"dump_dir": tmp_path, "tokenizer_name": toy / "tokenizer", "compile": False}
    data = {"dataset.data_dirs": [toy / "animals"], "dataset.num_data_workers": 0}
    found = run_alone(_trace_a_step, load_config(recipe, here | data), ranks)
    print(found)
    assert found["gib"] < 4
    assert found["held"] == pytest.approx(found["total"] / ranks, rel=0.01)
    assert found["stepped"]
    assert 0 < found["exchanges"] <= 4
