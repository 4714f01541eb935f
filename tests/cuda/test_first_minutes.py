"""What only a cluster shows at a job's start: NCCL's buffers, pinned memory and slow compiles."""

import contextlib
import io
import math
import os
import time
from functools import partial
from unittest import mock

import pytest
import torch

from maester.cli import main
from maester.config import load_config
from maester.planning.memory import host_gib
from maester.resolve.plan import planned_estimate, planned_model
from tests.cuda import alone
from tests.support.jobs import layout
from tests.support.live import before_call
from tests.support.marks import slow
from tests.support.ranks import run_processes

SMALL = {"compile": False, "kernel_check": False, "seq_len": 512, "train_batch_size": 1}
SMALL |= {"model.n_layers": 4, "model.vocab_size": 4096, "global_batch_size": 64}
NORMUON = {"optimizer_groups.0.opt_cfg.normuon_beta": 0.95}


def planned(recipe, settings, ranks):
    config = load_config(recipe, settings | {"gpu": "H100"})
    return planned_estimate(config, planned_model(config)[0], ranks, None)


def ranks_in(degrees):
    return math.prod(degrees.values()) // degrees["expert_parallel_degree"]


LAYOUTS = {
    "one node": ("llama3_8b", layout(shard=8), {}),
    "replicas and NorMuon": ("llama3_8b", layout(replicate=2, shard=4, tensor=2), NORMUON),
    "windows over context ranks": (
        "gemma3_1b",
        layout(shard=4, context=4),
        {
            "model.sliding_window_pattern": 2,
            "model.sliding_window": 64,
            "plain_kernels": "attention",
        },
    ),
    "experts": ("qwen3_30b_a3b", layout(shard=16, expert=8), {}),
    "few experts": (
        "qwen3_30b_a3b",
        layout(replicate=2, shard=8, tensor=2, expert=2),
        {"model.n_experts": 4, "model.n_active_experts": 2},
    ),
    "a tied pipeline in float8": (
        "gemma3_1b",
        layout(shard=2, pipeline=4),
        {"model.sliding_window": 0, "enable_float8": True, "evaluation.prompts": ["a"]},
    ),
    "offload": ("llama3_8b", layout(shard=8), {"enable_cpu_offload": True, "model.ffn_dim": 64}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_nccl_takes_what_is_planned_and_all_of_it_before_the_model(train, name):
    recipe, degrees, settings = LAYOUTS[name]
    settings, ranks = SMALL | degrees | settings, ranks_in(degrees)
    outcome = train(recipe, settings | {"train_num_steps": 2}, ranks)
    assert outcome.status == 0, outcome.output
    assert outcome.nccl_gib_after_model == 0
    assert outcome.nccl_gib <= planned(recipe, settings, ranks).nccl_gib <= 1.25 * outcome.nccl_gib


def _connect_at_first_use():
    mock.patch("maester.training.trainer.connect").start()


def test_a_late_connection_would_show(train):
    outcome = train("llama3_8b", SMALL | {"train_num_steps": 1}, 8, setup=_connect_at_first_use)
    assert outcome.nccl_gib_in_steps > 2


def _round_as_torch_2_10_does():
    mock.patch("maester.hardware.pinned.rounds_pinned_memory", return_value=True).start()


def _with_allocator_settings_of_ones_own():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "garbage_collection_threshold:0.8"


def _write_no_checkpoint(setup):
    setup()
    mock.patch("maester.training.saver.Saver._write").start()


@pytest.mark.parametrize(
    "setup", [int, _with_allocator_settings_of_ones_own, _round_as_torch_2_10_does]
)
def test_an_async_save_pins_what_is_planned(train, monkeypatch, setup):
    """Qwen3-14B's widths are far from powers of two."""
    settings = SMALL | {"model_name": "qwen3", "flavor": "14B", "model.n_layers": 1}
    settings |= {"enable_checkpoint": True, "checkpoint_interval": 1, "global_batch_size": 64}
    outcome = train("llama3_8b", settings, 64, setup=partial(_write_no_checkpoint, setup))
    rounds = setup is _round_as_torch_2_10_does
    monkeypatch.setattr("maester.planning.fit.rounds_pinned_memory", lambda: rounds)
    assert outcome.status == 0, outcome.output
    assert outcome.pinned_gib == pytest.approx(
        host_gib(planned("llama3_8b", settings, 64)), rel=0.05
    )


def _compile_the_first_stage_slowly():
    def slow_backend(graph, inputs):
        time.sleep(12)
        return graph

    if os.environ["RANK"] == "0":
        compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
        before_call("maester.models.decoder:Decoder.run_blocks", 1, lambda: compiled(torch.ones(1)))


def test_a_first_stage_may_compile_for_longer_than_the_init_timeout(train):
    """Both ranks run, and so NCCL's communicators are really set up through the store."""
    settings = {"pipeline_parallel_degree": 2, "init_timeout_seconds": 6, "compile": False}
    settings |= {"enable_checkpoint": False, "model_weights_only": False, "evaluation": {}}
    settings |= {"dataset.eval_dirs": [], "dataset.dataset_weights": None, "train_batch_size": 1}
    outcome = train("demo", settings, 2, setup=_compile_the_first_stage_slowly, saves=True)
    assert outcome.status == 0 and "step 3/3" in outcome.output, outcome.output


def _preflight(words):
    alone.compile_quickly()
    alone.do_without_the_other_ranks()
    mock.patch("maester.cluster.preflight.reference.draw_weights").start()
    mock.patch("maester.checkpoint.tensors.StoredTensors._fill").start()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["preflight", *words]), output.getvalue()


@pytest.mark.parametrize(
    ("recipe", "ranks"), [("gemma3_1b", 8), slow("qwen3_30b_a3b", 16), slow("llama3_70b", 512)]
)
def test_preflight_takes_a_recipes_miniature_through_the_cuda_path(tmp_path, recipe, ranks):
    """The stand-in's results are all zeros, so this shows only that all of it runs."""
    environment = os.environ | {"WORLD_SIZE": str(ranks), "RANK": "0", "LOCAL_RANK": "0"}
    environment |= {"LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    miniature = {"seq_len": 384} | ({"model.n_active_experts": 2} if "qwen" in recipe else {})
    environment |= alone.even_routing(load_config(recipe, miniature))
    ((status, output),) = run_processes(
        [(_preflight, [recipe, f"--dump-dir={tmp_path}"])], environment
    )
    assert status == 0 and "Proved the step" in output and "H100" in output, output
