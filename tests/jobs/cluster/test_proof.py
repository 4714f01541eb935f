"""Preflight's proof of the step passes what is sound, and names what is planted."""

import contextlib
import io
import os
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from maester.checkpoint.tensors import HostCopy, parts_of
from maester.cluster import preflight
from maester.cluster.preflight import miniature, proof
from maester.cluster.preflight.miniature import miniature_of
from maester.config import Config, load_config
from maester.job.folder import JobFolder
from maester.models import decoder
from maester.models.layers import attention
from maester.models.layers.moe import Router
from maester.models.registry import BUILT_IN, FAMILIES
from maester.models.spec import ModelSpec
from maester.optimizers import muon
from maester.parallel.layouts import check_layout
from maester.resolve.plan import planned_estimate, planned_model
from maester.training.trainer import Trainer
from tests.support.jobs import layout, ranks_of, run_job
from tests.support.live import before_call
from tests.support.marks import slow
from tests.support.ranks import run_ranks

BFLOAT16 = {"mixed_precision_param": "bfloat16"}


def _prove(world, config, plant):
    os.environ["SLURMD_NODENAME"] = f"node{world.rank}"
    mock.patch.object(preflight, "check_nodes", return_value=[]).start()
    if plant:
        plant(world)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return preflight.run_preflight(config, world), output.getvalue()


def prove(config, plant=None):
    """Returns the exit status, which all ranks must share, and what rank 0 has printed."""
    results = run_ranks(ranks_of(config), _prove, config, plant)
    assert len({status for status, _ in results}) == 1
    return results[0]


def assert_sound(config):
    status, output = prove(config)
    assert status == 0 and "Proved the step" in output and "All ranks are sound" in output, output
    return output


def pipeline(schedule, **degrees):
    return layout(pipeline=2, **degrees) | {"pipeline_schedule": schedule}


SOUND = {
    "one rank, LoRA": ("llama3", {"lora": {}, "ac_mode": "selective"}),
    "replicas": ("llama3", layout(replicate=2, shard=2) | {"mixed_precision_reduce": "bfloat16"}),
    "tensor and context": ("gemma3", layout(context=2, tensor=2) | {"document_masking": True}),
    "experts": ("qwen3_moe", layout(shard=2, tensor=2, expert=2) | {"ac_mode": "full"}),
    "pipeline": ("gemma3", pipeline("zbv", shard=2)),
    "float16": ("llama3", layout(shard=2) | {"mixed_precision_param": "float16"}),
}
ALSO_SOUND = {
    "empty shards": ("llama3", layout(shard=8) | {"lora": {"r": 4}, "global_batch_size": 16}),
    "three kinds": ("gemma3", layout(shard=2, context=2, tensor=2)),
    "context over four": ("gemma3", layout(context=4)),
    "tensor over four": ("llama3", layout(tensor=4) | {"enable_loss_parallel": False}),
    "experts and context": ("qwen3_moe", layout(replicate=2, context=2, expert=2)),
    "interleaved experts": ("qwen3_moe", pipeline("interleaved_1f1b", shard=2, expert=2)),
    "gpipe": ("llama3", pipeline("gpipe", tensor=2) | {"z_loss_weight": 0.1}),
    "1f1b": ("llama3", pipeline("1f1b", context=2) | {"label_smoothing": 0.1}),
    "offload": ("llama3", layout(shard=2) | {"enable_cpu_offload": True}),
    "QLoRA": ("llama3", {"lora": {"load_in_4bit": True}, "model": {"dim": 64, "ffn_dim": 64}}),
    "muP": ("gemma3", {"enable_mup": True, "model_width": 80, "base_model_width": 40}),
    "float8": (
        "llama3",
        layout(shard=2) | {"enable_float8": True, "model": {"dim": 64, "ffn_dim": 64}},
    ),
    "Inductor": ("gemma3", layout(shard=2) | {"compile": True}),
}


@pytest.mark.parametrize("name", [*SOUND, *map(slow, ALSO_SOUND)])
def test_a_sound_layout_passes_in_16_bits(tiny, tmp_path, name):
    family, settings = (SOUND | ALSO_SOUND)[name]
    assert_sound(tiny(family, **BFLOAT16 | settings))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "family", [x if x in ("gemma4", "deepseek_v3") else slow(x) for x in sorted(BUILT_IN)]
)
def test_each_family_passes_at_a_published_size_without_its_data(tmp_path, family):
    flavor = next(name for name in FAMILIES[family].flavors if name != "debugmodel")
    settings = {"seq_len": 64, "compile": False, "kernel_check": False, "dump_dir": tmp_path}
    assert_sound(Config(model_name=family, flavor=flavor, **settings))


def _with_a_large_batch(world):
    """It has 30 times the reference's sequences, each with the loss scale of a batch of 8,192."""
    mock.patch.object(miniature, "usable_microbatches", return_value=105).start()
    mock.patch.object(proof, "_MOST_LOSS_SCALE", 2 * 210).start()


def test_float16_may_underflow_as_it_does_on_one_device(tiny):
    config = tiny(mixed_precision_param="float16", train_batch_size=2)
    status, output = prove(config, _with_a_large_batch)
    assert status == 0, output


def _take_seconds_for_each_microbatch(world):
    before_call("maester.parallel.microbatches:backward", 0, lambda: time.sleep(1.5))


def test_the_timeout_is_for_a_lack_of_progress(tiny):
    assert prove(tiny(slow_timeout_seconds=4), _take_seconds_for_each_microbatch)[0] == 0


def test_a_teacher_is_part_of_the_proof(tiny):
    run_job(teacher := tiny(job_name="teacher", train_num_steps=1))
    table = {"teacher": f"{teacher.dump_dir}/teacher", "weight": 0.7, "temperature": 2}
    config = tiny("gemma3", distillation=table, **BFLOAT16)
    assert_sound(config)
    assert prove(config, _forget_the_temperature)[0] == 1


def _forget_the_temperature(world):
    from maester.objectives.distillation import Teacher

    changed = lambda *fields: Teacher(*fields)._replace(temperature=1.0)  # noqa: E731
    mock.patch("maester.objectives.distillation.Teacher", changed).start()


def test_each_stage_with_another_step_is_proved_and_no_scratch_folder_stays(tiny):
    root = JobFolder.of(tiny()).root
    (root / ".preflight-killed/tokenizer").mkdir(parents=True)
    stages = [{"from_step": 3, "log_freq": 2}, {"from_step": 5, **layout(context=2)}]
    output = assert_sound(tiny(stages=stages, **layout(shard=2)))
    assert output.count("Proved") == 2 and "stage 2 (from_step = 5)" in output
    assert not list(root.iterdir())


def test_groups_and_targets_may_name_blocks_that_the_miniature_lacks(tiny):
    groups = [
        {"opt_class": "torch.optim.SGD", "opt_cfg": {"lr": 0.1}, "include_names": ["layers.5."]},
        {"opt_class": "frozen"},
    ]
    lora = {"target_modules": ["layers.5.self_attn.q_proj"]}
    assert_sound(tiny(model={"n_layers": 6}, optimizer_groups=groups, lora=lora))


def test_a_config_for_other_ranks_is_not_called_sound(tiny):
    ((status, output),) = run_ranks(1, _prove, tiny(**layout(tensor=2)), None)
    assert status == 0 and "Warning: the step cannot be proved here. The degrees" in output
    assert "sound" not in output


def _break_rope_when_compiled(world):
    rotate = attention.rotate

    def faulty(x, cos, sin):
        return rotate(x, cos, -sin if torch.compiler.is_compiling() else sin)

    attention.rotate = faulty


def _break_fsdps_sum_on_rank_1(world):
    reduce_scatter = DefaultReduceScatter.__call__

    def faulty(self, output_tensor, **arguments):
        work = reduce_scatter(self, output_tensor, **arguments)
        output_tensor.mul_(1.2 if world.rank == 1 else 1)
        return work

    DefaultReduceScatter.__call__ = faulty


def _break_the_all_to_all_on_rank_1(world):
    all_to_all = dist.all_to_all_single

    def faulty(received, *args, **options):
        all_to_all(received, *args, **options)
        received.copy_(received.flip(0) if world.rank == 1 else received)

    dist.all_to_all_single = faulty


def _let_context_ranks_see_one_token_ahead(world):
    make_mask = decoder.make_mask

    def faulty(*args, places=None, **options):
        ahead = None if places is None else (places + 1).clamp(max=options["keys"] - 1)
        return make_mask(*args, places=ahead, **options)

    decoder.make_mask = faulty


def _swap_two_experts_when_they_are_spread(world):
    forward = Router.forward

    def faulty(router, x):
        weights, routing = forward(router, x)
        is_spread = hasattr(router, "is_spread")
        return weights, routing._replace(chosen=routing.chosen ^ is_spread)

    def mark(trainer, load=Trainer.load):
        for module in trainer.model.modules() if trainer.spec.dims.ep > 1 else []:
            module.is_spread = True
        load(trainer)

    Router.forward, Trainer.load = faulty, mark


def _break_muon_for_sharded_matrices(world):
    map_unsharded = muon.map_unsharded

    def by_shards(function, matrices, parts):
        is_sharded = hasattr(matrices[0].tensor, "device_mesh")
        return function(parts) if is_sharded else map_unsharded(function, matrices, parts)

    muon.map_unsharded = by_shards


def _keep_the_gradients_of_the_last_step(world):
    mock.patch.object(torch.optim.AdamW, "zero_grad").start()


def _save_the_live_tensors_late(world):
    """The async save gets no copy, and so writes what training has made of the tensors."""
    from maester.training import saver

    def wait_and_write(self, *args, write=saver.Saver._write, **options):
        self._gate.wait()
        write(self, *args, **options)

    def open_and_wait(self, wait=saver.Saver.wait):
        if self._thread:
            self._gate.set()
        wait(self)

    HostCopy.take = lambda self, tensors: parts_of(tensors)
    saver.Saver._gate = saver.threading.Event()
    saver.Saver._write, saver.Saver.wait = wait_and_write, open_and_wait


PLANTED = {
    "only in a compiled block": (
        _break_rope_when_compiled,
        "llama3",
        {"compile": True, "compile_backend": "aot_eager"},
        r"the gradient of layers\.\d\.attention\.[qk]_proj.* is in the compiled code: it goes "
        "away with compile = false",
    ),
    "a reduce-scatter on one rank": (
        _break_fsdps_sum_on_rank_1,
        "llama3",
        layout(shard=4),
        r"the gradient of \S+ is off by \S+ on rank 1 \(node1\), and",
    ),
    "an all-to-all on one rank": (
        _break_the_all_to_all_on_rank_1,
        "qwen3_moe",
        layout(shard=2, expert=2),
        r"all-to-all of the \w+ group gives a wrong result on rank 1 \(node1\)\. ",
    ),
    "a mask under context parallelism": (
        _let_context_ranks_see_one_token_ahead,
        "llama3",
        layout(context=2) | {"seq_len": 768, "global_batch_size": 1},
        "The fault is in context parallelism: it goes away with context_parallel_degree = 1",
    ),
    "the wrong experts": (
        _swap_two_experts_when_they_are_spread,
        "qwen3_moe",
        layout(shard=2, expert=2),
        "The fault is in expert parallelism",
    ),
    "Muon": (_break_muon_for_sharded_matrices, "llama3", layout(shard=2), "the update of layers"),
    "a second step": (_keep_the_gradients_of_the_last_step, "llama3", {}, "the gradient of "),
    "a save": (_save_the_live_tensors_late, "llama3", {}, "differs after a save and a load"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught_and_named(tiny, tmp_path, name):
    plant, family, settings, message = PLANTED[name]
    status, output = prove(tiny(family, **BFLOAT16 | settings), plant)
    (error,) = (line for line in output.splitlines() if line.startswith("Error"))
    assert status == 1 and re.search(message, error), error
    assert "sound" not in output and not list(tmp_path.iterdir())


def _flavors():
    for family in sorted(BUILT_IN):
        for flavor in FAMILIES[family].flavors:
            yield Config(model_name=family, flavor=flavor, gpu="H100"), 8
    yield load_config("llama3_405b", {"gpu": "H100"}), 1024
    yield load_config("llama3_70b", {"gpu": "H100"}), 512
    yield load_config("qwen3_30b_a3b", {"gpu": "H100"}), 64


def test_every_published_size_has_a_small_miniature_with_each_kind_of_block():
    def kinds(model):
        return {
            (*map(type, x.modules()), bool(x.window), bool(x.reads), x.rope.head_dim)
            for x in model.blocks
        }

    for config, ranks in _flavors():
        spec, _ = planned_model(config)
        job = planned_estimate(config, spec, ranks, None)
        small_spec, _ = planned_model(miniature_of(config, spec, job, Path()).config)
        small = ModelSpec(small_spec.architecture).build()
        check_layout(job.dims, small, 384 * job.dims.cp)
        assert small.architecture.head_dim == spec.architecture.head_dim
        assert kinds(small) == kinds(job.model), config.flavor
        assert sum(x.numel() for x in small.parameters()) < 20e6 * job.dims.pp
