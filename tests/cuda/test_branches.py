"""Each branch that only a GPU takes, in two blocks of a real model's width."""

import contextlib
import io
import json
import os
import pickle
from unittest import mock

import pytest
import torch

from maester.cli import main
from maester.config import load_config
from maester.job.folder import JobFolder
from tests.cuda.ahead_of_time import AMD, SHARED_BYTES, assert_all_fit
from tests.cuda.jobs import TRACED, traced_operators
from tests.support.jobs import exported
from tests.support.live import before_call
from tests.support.marks import slow
from tests.support.ranks import run_alone

SHORT = {"model.n_layers": 2, "train_batch_size": 1, "global_batch_size": 8}
EAGER = SHORT | {"compile": False}
EXPERTS = EAGER | {"expert_parallel_degree": 1}
FLASH = "aten::_scaled_dot_product_flash_attention_backward"


def flex_kernels(outcome):
    return [kernel for kernel in outcome.kernels if kernel.is_flex]


@pytest.mark.parametrize("card", [80, 89, 90, 100])
def test_flash_attention_and_pinned_inputs_on_each_card(train, tmp_path, card):
    outcome = train("llama3_8b", EAGER | TRACED, ranks=8, card=card)
    outcome.assert_clean()
    assert {FLASH, "aten::_pin_memory"} <= traced_operators(tmp_path)
    assert " MFU " in outcome.output


@pytest.mark.parametrize("card", [slow(80), 89, slow(100)])  # The recipes run on 90.
def test_gemmas_windows_and_wide_heads_on_each_card(train, card):
    outcome = train("gemma3_1b", SHORT, ranks=8, card=card)
    outcome.assert_clean()
    assert flex_kernels(outcome)


@pytest.mark.parametrize(
    ("seq_len", "settings"),
    [
        (48, {"model.sliding_window": 20}),
        (1001, {"compile": False, "mixed_precision_param": "fp16"}),
    ],
    ids=["48", "1001-eager-float16"],
)
def test_short_and_odd_lengths_with_windows_and_documents(train, seq_len, settings):
    masked = {"seq_len": seq_len, "document_masking": True, "attention_backend": "flex"}
    outcome = train("gemma3_1b", SHORT | settings | masked)
    outcome.assert_clean()
    assert flex_kernels(outcome)


@pytest.mark.parametrize("recipe", ["llama3_8b", "gemma3_1b"])
def test_liger(train, recipe):
    settings = SHORT | {"enable_liger": True, "model.sliding_window": 0}
    outcome = train(recipe, settings, ranks=8)
    outcome.assert_clean()
    gate = "_swiglu_backward_kernel" if recipe == "llama3_8b" else "_geglu_tanh_backward_kernel"
    assert {"liger_cross_entropy_kernel", "_rms_norm_backward_kernel", gate} <= kernel_names(
        outcome
    )


@pytest.mark.parametrize(("recipe", "card"), [("tensorwise", 89), ("rowwise", 90)])
def test_float8(train, tmp_path, recipe, card):
    settings = SHORT | TRACED | {"enable_float8": True, "float8_recipe": recipe}
    train("llama3_8b", settings, ranks=8, card=card).assert_clean()
    assert "aten::_scaled_mm" in traced_operators(tmp_path)


def test_float8_is_refused_on_a_card_without_it(train):
    outcome = train("llama3_8b", SHORT | {"enable_float8": True}, ranks=8, card=80)
    assert outcome.status == 2 and "which NVIDIA A100-SXM4-80GB lacks" in outcome.output


@pytest.mark.parametrize("card", [90, 100])
def test_experts_are_multiplied_in_one_kernel(train, tmp_path, card):
    train("qwen3_30b_a3b", EXPERTS | TRACED, 8, card).assert_clean()
    assert "aten::_grouped_mm" in traced_operators(tmp_path)


def kernel_names(outcome):
    return {kernel.name for kernel in outcome.kernels}


def own_kernels(outcome):
    return [kernel for kernel in outcome.kernels if not kernel.name.startswith("triton_")]


def test_an_a100_takes_tritons_grouped_matmul_which_also_fits_amds_cards(train):
    settings = EAGER | {"model.n_layers": 1, "expert_parallel_degree": 8}
    outcome = train("qwen3_30b_a3b", settings, ranks=8, card=80)
    outcome.assert_clean(host_waits=1)  # That is for the numbers of tokens that will arrive.
    assert kernel_names(outcome) == {
        "_grouped_matmul",
        "_grouped_gradient",
        "_copy_to_rows",
        "_sum_of_rows",
    }
    assert "router, grouped_matmul, expert_dispatch" in outcome.output
    assert_all_fit(outcome.kernels, ["sm_80", "sm_89", *AMD])


def test_without_triton_an_a100_loops_over_the_experts_and_says_so(train):
    outcome = train("qwen3_30b_a3b", EXPERTS, ranks=8, card=80, setup=lose_the_c_compiler)
    (warning,) = outcome.warnings
    assert outcome.status == 0 and "one by one while the host waits" in warning
    assert outcome.steps[1].host_waits > 0


@pytest.mark.parametrize(
    ("card", "recipe", "operator"),
    [
        (90, "tensorwise", "aten::_scaled_grouped_mm"),
        (100, "mxfp8", "maester::triton_grouped_matmul"),
    ],
)
@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_experts_in_float8(train, tmp_path, card, recipe, operator, compiles):
    settings = (
        SHORT | TRACED | {"model.n_layers": 1, "enable_float8": True, "float8_recipe": recipe}
    )
    outcome = train("qwen3_30b_a3b", settings | {"compile": compiles}, ranks=8, card=card)
    outcome.output = outcome.output.replace("Warning: Without compile, float8", "")
    outcome.assert_clean(host_waits=1)
    assert {operator, "aten::_scaled_mm"} <= traced_operators(tmp_path)


def test_a_narrow_models_gate_and_capped_loss_take_tritons_kernels_on_every_card(train):
    sizes = {"n_layers": 1, "sliding_window_pattern": 1, "options": {"num_kv_shared_layers": 0}}
    settings = {"model_name": "gemma4", "flavor": "E2B", "model": sizes, "z_loss_weight": 1e-4}
    outcome = train(
        "gemma3_1b", settings | {"train_batch_size": 1, "global_batch_size": 8}, ranks=8
    )
    outcome.output = outcome.output.replace("Warning: transformers 5 opens", "")
    outcome.assert_clean()
    assert {each.name for each in own_kernels(outcome)} == {"_gate_gradient", "_cross_entropy"}
    assert_all_fit(own_kernels(outcome), SHARED_BYTES)


def test_symmetric_memory_stays_off_across_nodes(train):
    outcome = train(
        "llama3_8b", EAGER | {"enable_symmetric_memory": True, "global_batch_size": 16}, 16
    )
    (warning,) = outcome.warnings
    assert (
        outcome.status == 0
        and "enable_symmetric_memory stays off: the GPUs of ranks 0 to 15" in warning
    )


def test_tensor_and_context_parallelism_with_replicas(train):
    degrees = ["tensor_parallel", "context_parallel", "data_parallel_replicate"]
    outcome = train("llama3_8b", SHORT | {f"{name}_degree": 2 for name in degrees}, ranks=16)
    outcome.assert_clean()
    assert flex_kernels(outcome)


def test_offload_leaves_the_card_to_the_step(train):
    settings = EAGER | {"model.sliding_window": 0, "seq_len": 128}
    resident = train("gemma3_1b", settings | {"job_name": "resident"}, ranks=8)
    offloaded = train("gemma3_1b", settings | {"enable_cpu_offload": True}, ranks=8)
    # Here the host judges a step, by a flag that it reads from the card as zero.
    assert all("was not finite" in each for each in offloaded.warnings)
    assert offloaded.status == 0 and offloaded.peak_gib < resident.peak_gib - 0.3


def test_two_ranks_save_and_validate_and_one_resumes_and_exports(train, corpus, tmp_path):
    settings = SHORT | {"flavor": "debugmodel", "seq_len": 256, "global_batch_size": 2}
    settings |= {"checkpoint_interval": 3, "train_num_steps": 4, "ac_mode": "none"}
    settings |= {"dataset.eval_dirs": [corpus / "held-out"], "eval_num_batches": 2}
    settings |= {"enable_memory_snapshot": True, "profile_freq": 4}
    train("llama3_8b", settings, ranks=2, saves=True).assert_clean()
    resumed = train("llama3_8b", settings | {"train_num_steps": 9, "compile": False}, saves=True)
    resumed.assert_clean(step=2)
    job = JobFolder.of(load_config(tmp_path / "jobs/llama3_8b"))
    assert job.saved_steps() == [3, 4, 6, 9] and "Resuming from" in resumed.output
    assert "eval/held-out/loss" in json.loads(job.metrics.read_text().splitlines()[-1])
    assert exported(job) == (9, "bfloat16")
    assert pickle.loads(job.snapshot(4, 1).read_bytes())["segments"]


def _score_between_steps():
    """lm-eval runs on the host, so its requests are made up here."""
    pairs = [("loglikelihood", ("def f(x):" * 200 * n, f" return {n}")) for n in range(1, 9)]
    harness = mock.Mock()
    answers = {"requests": pairs, "names": ["made-up"]}
    scores = {"eval/made-up/acc": 1.0}  # The absent ranks have most of the answers.
    mock.patch("maester.evaluation.evaluator.Evaluator._score", lambda *_: scores).start()
    harness.call = lambda method, *_: answers.get(method, [])
    for module in ("spec", "evaluator"):
        mock.patch(f"maester.evaluation.{module}.HarnessProcess", return_value=harness).start()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("gemma3_1b", {}), ("llama3_8b", {"tensor_parallel_degree": 2, "enable_float8": True})],
)
def test_scoring_and_sampling_take_fused_attention(train, recipe, settings):
    evaluation = {"tasks": ["made-up"], "prompts": ["def"], "max_new_tokens": 3, "temperature": 1}
    settings = EAGER | settings | {"evaluation": evaluation | {"interval": 1}, "seq_len": 1024}

    outcome = train(recipe, settings | {"model.sliding_window": 0}, 8, setup=_without_slow_sdpa)
    assert outcome.status == 0 and outcome.output.count("eval/made-up  acc") == 3, outcome.output
    assert all("Without compile" in each for each in outcome.warnings)


def _without_slow_sdpa():
    _score_between_steps()
    torch.backends.cuda.enable_math_sdp(False)


@pytest.mark.parametrize("settings", [{"train_batch_size": 64}, {"vram_fraction": 0.1}], ids=str)
def test_running_out_of_memory_says_what_to_change(train, settings):
    plain = {"model.n_layers": 2, "compile": False, "global_batch_size": 512, "ac_mode": "none"}
    outcome = train("llama3_8b", plain | settings, ranks=8)
    assert outcome.status == 2 and "Traceback" not in outcome.output
    assert "ran out of memory" in outcome.output and " saves " in outcome.output


def test_vram_fraction_caps_what_the_allocator_gives_out(train):
    settings = EAGER | {"model.sliding_window": 0, "seq_len": 2048}
    free = train("gemma3_1b", settings, ranks=8)
    share = free.peak_gib / 79.6  # Of an H100.
    capped = train("gemma3_1b", settings | {"vram_fraction": share / 2, "job_name": "b"}, ranks=8)
    assert free.status == 0 and capped.status == 2 and capped.peak_gib <= free.peak_gib / 2


def test_the_kernel_check_needs_no_more_memory_than_the_job(train):
    small = {"flavor": "270M", "model.sliding_window": 0, "seq_len": 2048, "global_batch_size": 1}
    tuned = {"lora.r": 8, "forced_load_path": "none", "vram_fraction": 0.055}
    assert train("gemma3_1b", SHORT | small | tuned).status == 0


def read_a_value_in_each_step():
    before_call(
        "maester.training.trainer:unscale_and_clip", 0, lambda: torch.ones((), device="cuda").item()
    )


def test_a_wait_in_the_step_is_noticed(train):
    outcome = train("llama3_8b", EAGER, 8, setup=read_a_value_in_each_step)
    outcome.assert_clean(host_waits=1)


def take_torchs_own_tiles():
    mock.patch("maester.kernels.flex_tiles.tiles_for", return_value=None).start()


def test_a_kernel_that_does_not_fit_the_card_gives_way_to_its_plain_form(train):
    outcome = train("gemma3_1b", SHORT | {"seq_len": 2048}, 8, 89, setup=take_torchs_own_tiles)
    (warning,) = outcome.warnings
    assert "attention kernel fails" in warning and "Required: 114688" in warning
    assert outcome.status == 0 and outcome.steps[1].host_waits == 0


def lose_the_c_compiler():
    os.environ["CC"] = "no-such-compiler"


def test_without_a_c_compiler_the_job_says_so_and_needs_no_triton(train):
    outcome = train("gemma3_1b", SHORT | {"enable_liger": True}, 8, setup=lose_the_c_compiler)
    assert outcome.status == 0 and not outcome.kernels
    assert len(outcome.warnings) == 3
    assert all("no C compiler for Triton" in each for each in outcome.warnings)


def _preflight(plant):
    plant()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["preflight"]), output.getvalue()


def lose_pythons_headers():
    mock.patch("sysconfig.get_path", return_value="/no/such/folder").start()


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (int, "All ranks are sound"),
        (lose_the_c_compiler, "no C compiler for Triton. Install gcc"),
        (lose_pythons_headers, "has no Python.h"),
    ],
)
def test_preflight_names_what_triton_lacks(plant, message):
    status, output = run_alone(_preflight, plant)
    assert status == 0 and "H100" in output and message in output
