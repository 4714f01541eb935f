"""Liger's kernels against our own. Without a GPU they run in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch

from maester.hardware.device import gpu_count
from maester.kernels import liger
from tests.support import jobs
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import first_step, layout, ranks_of, spec_of
from tests.support.ranks import run_ranks

SMALL = {"global_batch_size": 2, "train_batch_size": 2, "seq_len": 16}
TERMS = {"label_smoothing": 0.1, "z_loss_weight": 0.01, "loss_chunk_tokens": 20}
LABELLED = np.random.default_rng(0).random((2, 16)) < 0.7
COMPILED = {"compile": True, "compile_backend": "inductor" if gpu_count() else "aot_eager"}
ALL = {"rms_norm", "swiglu", "cross_entropy"}


def _help_the_interpreter():
    """It has none of a GPU's own math library, and leaves a kernel's floats as Python's."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    liger._module("rms_norm").rsqrt = lambda x: tl.rsqrt(x)
    liger._module("geglu").tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    liger._module("swiglu").float = lambda x: tl.tensor(
        TensorHandle(np.float32([x]), tl.float32), tl.float32
    )


def _step_and_kernels(world, config):
    if world.device.type == "cpu":
        _help_the_interpreter()
    with (
        mock.patch.object(liger, "obstacle", return_value=None),
        mock.patch.object(liger, "_module", wraps=liger._module) as module,
    ):
        step = jobs.first_step_on(world, config, LABELLED)
    return step, {call.args[0] for call in module.call_args_list} - {"utils"}


def with_liger(config):
    pytest.importorskip("liger_kernel")
    if not gpu_count():
        pytest.importorskip("triton", "3.7")  # An earlier one's interpreter fails on these kernels.
    if 0 < gpu_count() < ranks_of(config):
        pytest.skip("Too few GPUs")
    return run_ranks(ranks_of(config), _step_and_kernels, config)[0]


@pytest.mark.parametrize(
    ("family", "settings", "kernels"),
    [
        pytest.param("llama3", {"enable_liger": True}, ALL, marks=pytest.mark.kernel),
        pytest.param(
            "gemma3",
            {"enable_liger": True, "ac_mode": "selective", **COMPILED},
            ALL - {"swiglu"} | {"geglu"},
            marks=pytest.mark.kernel,
        ),
        ("llama3", {"enable_liger": True, **layout(context=2, tensor=2)}, {"rms_norm", "swiglu"}),
        ("llama3", {"norm_type": "fused_rmsnorm"}, {"rms_norm"}),
    ],
    ids=["eager", "compiled", "split", "norm"],
)
def test_loss_and_every_gradient(tiny, family, settings, kernels):
    found, used = with_liger(tiny(family, **SMALL, **TERMS, **settings))
    expected = first_step(tiny(family, **SMALL, **TERMS), LABELLED)
    assert used == kernels
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)


@pytest.mark.kernel
def test_bfloat16_rounds_about_as_much_as_without(tiny):
    if not gpu_count():
        pytest.skip("Triton's interpreter cannot compute in bfloat16")
    narrow = SMALL | {"mixed_precision_param": "bfloat16"}
    exact, own = (first_step(tiny(**each), LABELLED)["gradients"] for each in (SMALL, narrow))
    step, used = with_liger(tiny(**narrow, enable_liger=True))
    assert used == ALL
    for name, found in step["gradients"].items():
        assert relative_error(found, exact[name]) < 2 * relative_error(own[name], exact[name]), name


def test_where_it_cannot_run_the_job_says_so_once_and_goes_on(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for kind in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", "")
    config = tiny(**SMALL, enable_liger=True, norm_type="fused_rmsnorm")
    assert spec_of(config).warnings == [
        "enable_liger stays off: Liger's kernels need a GPU.",
        "norm_type fused_rmsnorm runs as compiled_rmsnorm: Liger's kernels need a GPU.",
    ]
    assert first_step(config)["loss"] == first_step(tiny(**SMALL))["loss"]
    with mock.patch.object(liger, "_module", side_effect=ImportError("No module")):
        assert "pip install 'liger-kernel" in liger.obstacle(torch.device("cuda"))
