"""Kernels with planted faults are caught at the start, and the job then trains rightly."""

import json
import math
from typing import get_args
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from maester.cli import main
from maester.config.settings import Kernel
from maester.errors import SharedError, UserError
from maester.job.folder import JobFolder
from maester.kernels import attention, liger, log_probs, loss
from maester.kernels.float8 import Float8Matmul
from maester.planning.estimate import Estimate
from maester.planning.fit import machine_for
from maester.planning.memory import estimate_memory
from maester.resolve.run import resolve
from maester.training import stage
from maester.training.guards.kernel_check import with_sound_kernels
from tests.support.compare import assert_all_close
from tests.support.jobs import (
    checkpoint_tensors,
    estimate_for,
    first_step,
    first_step_on,
    layout,
    ranks_of,
    train_on,
)
from tests.support.live import write_config
from tests.support.pairs import write_pairs
from tests.support.ranks import run_alone, run_ranks
from tests.support.tiny import tiny_config

pytestmark = pytest.mark.usefixtures("on_the_cpu")
EVERY_KERNEL = list(get_args(Kernel))
# SGD, so that the weights show every gradient as it was.
BRIEF = {
    "train_num_steps": 2,
    "model_weights_only": False,
    "optimizer_groups": [{"opt_class": "torch.optim.SGD", "opt_cfg": {"lr": 1, "momentum": 0.5}}],
}
ALIGNED = {"dim": 48, "ffn_dim": 64}


def _steeper(x):
    """The right value with a gradient that is 10% too large."""
    return x + 0.1 * (x - x.detach())


def _broken(*_, **__):
    raise RuntimeError("out of resource: shared memory\nand a long report")


def window_one_key_too_wide():
    right = attention.tiled_attention
    attention.tiled_attention = lambda q, k, v, first, *rest: right(
        q, k, v, (first - 1).clamp(min=0), *rest
    )


def mask_is_ignored():
    right = attention.tiled_attention
    attention.tiled_attention = lambda q, k, v, first, *rest: right(q, k, v, 0 * first, *rest)


def keys_gradient_is_wrong():
    right = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, v, **kw: right(q, _steeper(k), v, **kw)


def attention_gives_nan():
    F.scaled_dot_product_attention = lambda q, k, v, **_: (q + k.sum() + v.sum()) * math.nan


def attention_raises():
    attention.tiled_attention = _broken


def an_expert_is_a_row_off():
    right = torch._grouped_mm
    torch._grouped_mm = lambda a, b, ends: right(a, b, ends - (ends < ends[-1]) * (ends > 0).int())


def grouped_matmul_raises():
    torch._grouped_mm = _broken


def fused_norm_is_wrong():
    right = F.rms_norm
    F.rms_norm = lambda *args: _steeper(right(*args))


def _miscompile(operator):
    """Graphs that have this operator come out wrong."""

    def backend(graph, _):
        is_hit = any(operator in str(node.target) for node in graph.graph.nodes)
        return lambda *inputs: [x * 1.1 if is_hit else x for x in graph(*inputs)]

    right = torch.compile
    torch.compile = lambda function, **options: right(function, **options | {"backend": backend})


def loss_is_miscompiled():
    _miscompile("amax")


def norm_is_miscompiled():
    _miscompile("rsqrt")


def float8_raises():
    right = Float8Matmul.__init__

    def start(self, recipe, device, plain=False):
        right(self, recipe, device, plain)
        self._function = self._function if plain else mock.Mock(apply=_broken)

    Float8Matmul.__init__ = start


def _train(world, config, plant, on_rank):
    if plant and world.rank == on_rank:
        plant()
    try:
        return train_on(world, config)
    except SharedError:
        world.barrier()  # As the command does, so that rank 0 is not killed too soon.
        raise


def train(config, plant=None, on_rank=0):
    """The warnings, and each parameter's momentum."""
    assert not any(run_ranks(ranks_of(config), _train, config, plant, on_rank))
    job = JobFolder.of(config)
    tensors = checkpoint_tensors(job.checkpoint(2))
    warnings = [line for line in job.log(0).read_text().splitlines() if "Warning: the " in line]
    return warnings, {name: x for name, x in tensors.items() if name.startswith("optimizer.")}


@pytest.fixture(scope="module")
def sound_momenta(toy, tmp_path_factory):
    """Trains a job without a fault, uncompiled, once for each family and settings."""
    known = {}

    def momenta(family, settings):
        settings = {name: x for name, x in settings.items() if name not in COMPILED}
        key = family, repr(settings)
        if key not in known:
            config = tiny_config(toy, tmp_path_factory.mktemp("sound"), family, **BRIEF, **settings)
            warnings, known[key] = train(config)
            assert not warnings
        return known[key]

    return momenta


COMPILED = {"compile": True, "compile_backend": "eager"}


@pytest.mark.parametrize(
    ("plant", "family", "settings", "kernel", "symptom"),
    [
        (window_one_key_too_wide, "gemma3", {}, "attention", "its result is off"),
        (mask_is_ignored, "llama3", {"document_masking": True}, "attention", "its result is off"),
        (keys_gradient_is_wrong, "llama3", {}, "attention", "a gradient is off by 10.0%"),
        (attention_gives_nan, "gemma3", {}, "attention", "off by nan"),
        (attention_raises, "llama3", layout(context=2), "attention", "shared memory. All ranks"),
        (an_expert_is_a_row_off, "qwen3_moe", {"model": ALIGNED}, "grouped_matmul", "is off"),
        (grouped_matmul_raises, "qwen3_moe", {"model": ALIGNED}, "grouped_matmul", "shared memory"),
        (fused_norm_is_wrong, "llama3", {"norm_type": "rmsnorm"}, "norm", "a gradient is off"),
        (
            loss_is_miscompiled,
            "llama3",
            COMPILED | layout(tensor=2),
            "loss",
            "take its plain form.",
        ),
        (norm_is_miscompiled, "llama3", COMPILED, "norm", "and compile stays off"),
        (
            float8_raises,
            "llama3",
            {"enable_float8": True, "model": ALIGNED},
            "float8_matmul",
            "mem",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_gives_one_warning_and_every_gradient_is_right(
    tiny, sound_momenta, plant, family, settings, kernel, symptom
):
    config = tiny(family, **BRIEF, **settings)
    last = ranks_of(config) - 1
    (warning,), found = train(config, plant, on_rank=last)
    assert f"the {kernel} kernel fails on rank {last} (" in warning and symptom in warning
    assert_all_close(found, sound_momenta(family, settings), 1e-4)
    assert JobFolder.of(config).saved_config().plain_kernels == []  # A restart tries again.


def test_without_the_check_the_fault_gets_through(tiny, sound_momenta):
    config = tiny("gemma3", **BRIEF, kernel_check=False)
    warnings, found = train(config, window_one_key_too_wide)
    expected = sound_momenta("gemma3", {})
    assert not warnings
    with pytest.raises(AssertionError):
        assert_all_close(found, expected, 1e-2)


def test_a_kernel_that_is_named_as_plain_is_never_called(tiny):
    assert not train(tiny("gemma3", **BRIEF, plain_kernels="attention"), attention_raises)[0]


def _check(world, config, plant=lambda: None):
    plant()
    spec, said = resolve(config, 1, world.device), []
    checked = with_sound_kernels(spec.step, spec.model, spec.dims, world, said.append)
    return checked.plain_kernels, said


def liger_is_wrong():
    liger.obstacle = lambda device: None
    liger.rms_norm = lambda x, gain, eps: x * gain
    liger.gated = lambda gate, up, is_silu: F.gelu(gate) * up
    liger.loss_and_gradient = _broken


def test_each_of_ligers_kernels_is_checked(tiny):
    plain, said = run_ranks(1, _check, tiny(enable_liger=True), liger_is_wrong)[0]
    assert plain == ["gate", "loss", "norm"] and len(said) == 4


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("family", "flavor", "settings"),
    [
        ("gemma3", "1B", {"seq_len": 8192, "document_masking": True, "z_loss_weight": 1e-4}),
        ("qwen3_moe", "30B-A3B", {"seq_len": 1001, "norm_type": "np_layernorm"}),
    ],
)
def test_sound_kernels_pass_at_real_widths(tiny, family, flavor, settings, precision):
    sizes = {"model_name": family, "flavor": flavor, "model": {"n_layers": 6}}
    config = tiny(None, **sizes, **settings, mixed_precision_param=precision, loss_chunk_tokens=64)
    plain, said = run_ranks(1, _check, config)[0]
    assert not plain, said
    of_experts = "router, grouped_matmul, " if family == "qwen3_moe" else ""
    assert said[0].endswith(f"norm, attention, {of_experts}loss")


def earlier_chunks_are_lost():
    right = loss.add_matmul
    loss.add_matmul = lambda total, a, b, plain: right(total if plain else None, a, b, plain)


@pytest.mark.parametrize(
    ("plant", "kernel"),
    [
        (window_one_key_too_wide, "attention"),
        (mask_is_ignored, "attention"),
        (earlier_chunks_are_lost, "loss"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_faults_show_in_bfloat16_at_real_widths(tiny, plant, kernel):
    sizes = {"model_name": "gemma3", "flavor": "1B", "model": {"n_layers": 1, "vocab_size": 305}}
    config = tiny(None, **sizes, seq_len=8192, mixed_precision_param="bf16", loss_chunk_tokens=64)
    assert run_ranks(1, _check, config, plant)[0][0] == [kernel]


def log_probs_lose_earlier_chunks():
    right = log_probs.add_matmul
    log_probs.add_matmul = lambda total, a, b, plain: right(total if plain else None, a, b, plain)


def test_the_log_probabilities_of_dpo_are_checked(chatty, tmp_path):
    data = {"data_dirs": [write_pairs(tmp_path / "pairs.jsonl", 8)]}
    settings = {"seq_len": 256, "mixed_precision_param": "bf16", "loss_chunk_tokens": 64}
    config = chatty("llama3", data, objective="dpo", **settings)
    assert run_ranks(1, _check, config)[0][0] == []
    assert run_ranks(1, _check, config, log_probs_lose_earlier_chunks)[0][0] == ["loss"]


def everything_raises():
    torch.einsum = F.scaled_dot_product_attention = _broken


def test_if_the_plain_form_fails_too_the_job_stops(tiny):
    with pytest.raises(
        UserError, match=r"attention kernel fails on rank 1 .* plain form fails on rank 1"
    ):
        train(config := tiny(**layout(shard=2)), everything_raises, on_rank=1)
    assert JobFolder.of(config).read_status()["state"] == "failed"


def _without_compiling(world, config):
    spec = resolve(config, 1, None)
    planned = Estimate.of(
        spec.config, spec.step, spec.model.build(), spec.dims, machine_for(config, None)
    )
    with mock.patch.object(
        stage, "checked_step", lambda spec, *_: spec.step.changed(compile=False)
    ):
        return spec.step, stage._with_checked_kernels(spec, planned, world, mock.Mock()).step


def test_a_job_that_no_longer_fits_stops_or_takes_a_smaller_microbatch(tiny):
    def without_compiling(size):
        settings = {"seq_len": 4096, "global_batch_size": 1200, "dataset": {"num_lanes": 2}}
        config = tiny(**settings, gpu="T4", compile=True, train_batch_size=size)
        return run_ranks(1, _without_compiling, config)[0]

    before, after = without_compiling("auto")
    assert after.train_batch_size < before.train_batch_size
    assert after.train_batch_size * after.gradient_accumulation_steps == 1200
    with pytest.raises(UserError, match=r"(?s)does not fit.* 1\. train_batch_size"):
        without_compiling(before.train_batch_size)


@pytest.mark.parametrize("kernel", ["attention", "loss"])
def test_the_plan_counts_a_plain_kernels_memory(tiny, kernel):
    fast, plain = (tiny(seq_len=4096, compile=True, plain_kernels=x) for x in ([], [kernel]))
    fast, plain = (estimate_for(each).changed(loss_chunk_tokens=4096) for each in (fast, plain))
    assert estimate_memory(plain).peak > estimate_memory(fast).peak


def _evaluate(path):
    window_one_key_too_wide()
    with mock.patch("builtins.print") as printing:
        assert main(["eval", str(path)]) == 0
    return [call.args[0] for call in printing.call_args_list]


def test_eval_checks_its_kernels_too(tiny, toy, tmp_path):
    config = tiny("gemma3", **BRIEF, dataset={"eval_dirs": [toy / "held-out"]})
    train(config)
    *said, result = run_alone(_evaluate, write_config(config, tmp_path))
    logged = JobFolder.of(config).metrics.read_text().splitlines()[-1]
    assert any("attention kernel fails" in line for line in said)
    losses = [json.loads(line)["eval/held-out/loss"] for line in (result, logged)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def _first_step_without_fast_kernels(world, config):
    attention_raises()
    grouped_matmul_raises()
    return first_step_on(world, config)


@pytest.mark.parametrize(
    "settings",
    [
        {"ac_mode": "selective"},
        {"ac_mode": "selective", "compile": True, "compile_backend": "aot_eager"},
        layout(context=2, tensor=2),
    ],
    ids=["recomputed", "compiled", "split"],
)
def test_the_plain_forms_give_the_fast_ones_gradients(tiny, settings):
    common = {"document_masking": True, "model": ALIGNED}
    config = tiny("qwen3_moe", **common, **settings, plain_kernels=EVERY_KERNEL)
    found = run_ranks(ranks_of(config), _first_step_without_fast_kernels, config)[0]
    assert_all_close(found["gradients"], first_step(tiny("qwen3_moe", **common))["gradients"], 1e-4)
