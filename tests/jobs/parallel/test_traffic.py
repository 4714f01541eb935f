"""What a step multiplies and sends, as operators on a CPU."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maester.hardware import device
from maester.kernels import fused_matmul
from maester.resolve.run import resolve
from maester.training.trainer import Trainer
from tests.support.compare import assert_all_close
from tests.support.jobs import first_step, first_step_on, layout, loaded_trainer, ranks_of, whole
from tests.support.ranks import run_ranks

SYNCS = {"gradient_accumulation_sync_each_step": True}


def _second_step(world, config, decided):
    """Its operators with the sizes of their first arguments, and the first step's gradients."""
    calls = []

    class Note(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            first = args[0] if args else None
            calls.append((str(function), first.numel() if type(first) is torch.Tensor else 0))
            return function(*args, **kwargs or {})

    spec = resolve(config, world.size, world.device)
    trainer = Trainer(replace(spec, step=spec.step.changed(**decided)), world)
    trainer.load()
    with closing(trainer.batches()) as batches:
        trainer.accumulate_gradients(next(batches))
        gradients = whole(world, {name: x.grad for name, x in trainer.parameters.items()})
        as_one, views = fused_matmul.as_one_matrix, []

        def noted(weights):
            views.append((matrix := as_one(weights)).data_ptr() == weights[0].data_ptr())
            return matrix

        fused_matmul.as_one_matrix = noted
        with Note():
            trainer.accumulate_gradients(next(batches))
    return calls, gradients, views


def second_step(config, **decided):
    return run_ranks(ranks_of(config), _second_step, config, decided)[0]


def count(calls, word):
    return sum(word in name for name, _ in calls)


@pytest.mark.parametrize("settings", [layout(shard=2), layout(shard=2, tensor=2)], ids=["2", "4"])
def test_joined_projections_are_multiplied_where_fsdp_has_gathered_them(tiny, settings):
    sizes = {"model": {"ffn_dim": 56}, "train_batch_size": 4}
    calls, gradients, views = second_step(tiny(**sizes, **settings))
    assert views == [True] * 2 * 2 * 2  # Two in each of two blocks, forward and backward.
    apart, *_ = second_step(tiny(**sizes, **settings), ac_mode="auto", ac_level=2)
    assert count(calls, "joint_matmul") == 8 and not count(apart, "joint_matmul")
    assert_all_close(gradients, first_step(tiny(**sizes))["gradients"], 1e-4)


@pytest.mark.parametrize("settings", [layout(shard=2, tensor=2), {}], ids=["gathered", "cast"])
def test_joined_projections_compile_in_bfloat16(tiny, settings):
    shared = {"model": {"ffn_dim": 56, "n_layers": 1}, "train_batch_size": 4}
    narrow = {"mixed_precision_param": "bfloat16", "compile": True, "compile_backend": "aot_eager"}
    config = tiny(**shared, **narrow, **settings)
    found = run_ranks(ranks_of(config), _first_step_as_with_bfloat16_hardware, config)[0]
    assert_all_close(found, first_step(tiny(**shared))["gradients"], 0.03)


def _first_step_as_with_bfloat16_hardware(world, config):
    device._CPU_MULTIPLIES[torch.bfloat16] = True
    layers = loaded_trainer(world, config).model.blocks[0].sublayers
    assert [len(each.fused) for each in layers] == [3, 2]
    return first_step_on(world, config)["gradients"]


def _gradient_types(world, config):
    """Return the type in which autograd keeps each of the first block's gathered gradients."""
    device._CPU_MULTIPLIES[torch.bfloat16] = True
    block = loaded_trainer(world, config).model.blocks[0]
    assert [len(each.fused) for each in block.sublayers] == [3, 2]
    block.unshard()
    return {name: weight.grad_dtype for name, weight in block.named_parameters()}


def test_joined_weights_accumulate_their_gradients_in_the_type_of_the_others(tiny):
    config = tiny(model={"ffn_dim": 56}, mixed_precision_param="bfloat16", **layout(shard=2))
    types = run_ranks(2, _gradient_types, config)[0]
    assert len(types) == 9 and len(set(types.values())) == 1, types


def test_weights_that_lie_apart_are_copied():
    block = torch.arange(24.0).view(6, 4)
    assert fused_matmul.as_one_matrix(list(block.split([1, 5]))).data_ptr() == block.data_ptr()
    for weights in ([block[3:], block[:3]], [block[:2], block[3:]], [block[:2], block[2:].clone()]):
        assert torch.equal(fused_matmul.as_one_matrix(weights), torch.cat(weights))


@pytest.mark.parametrize(("units", "gathers"), [(0, 4 * 8), (1, 3 + 4 * 5), (3, 5 + 4), (4, 6)])
def test_auto_keeps_the_last_blocks_gathered_and_checkpoints_the_first(tiny, units, gathers):
    auto = {"ac_mode": "auto", "fsdp_reshard_after_forward": "auto"}
    config = tiny(model={"n_layers": 3}, **layout(shard=2), **auto, **SYNCS)
    calls, gradients, _ = second_step(config, gathered_units=units, ac_level=units + 1)
    assert count(calls, "allgather") == gathers
    assert_all_close(gradients, first_step(tiny(model={"n_layers": 3}))["gradients"], 1e-4)


def test_replicas_sum_their_gradients_once_in_a_step(tiny):
    calls, *_ = second_step(tiny(**layout(replicate=2, shard=2), **SYNCS))
    assert count(calls, "reduce_scatter") == 2 * 5  # Two microbatches of five units.
    assert count(calls, "allreduce") == 5 + 1  # And the labels' count.


def test_a_windowed_layer_fetches_only_the_keys_that_it_sees(tiny):
    sizes = {"sliding_window": 4, "n_layers": 1}
    config = tiny("gemma3", model=sizes, train_batch_size=8, **layout(context=2))
    calls, *_ = second_step(config)
    sent = Counter(size for name, size in calls if "all_to_all" in name)
    # Three keys and values of width 8 for each of 8 sequences, forward and backward.
    assert sent == {3 * 2 * 8 * 8: 2} and not count(calls, "all_gather_into")
