"""fla-core's kernels for the gated delta rule. Without a GPU they run in Triton's interpreter."""

import importlib
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from maester.hardware.device import gpu_count
from maester.kernels import fla
from maester.training.guards.kernel_check import checked_step
from tests.support.compare import assert_all_close
from tests.support.delta_rule import by_tokens, random_inputs, results_and_gradients, untuned_triton
from tests.support.interpreter import skip_without_triton
from tests.support.jobs import first_step_on, spec_of
from tests.support.ranks import run_ranks
from tests.support.tiny import SIZES

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="Needs fla-core")

HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


class _Counter(int):
    """In the interpreter a loop counts in Python's integers, which fla-core's kernels cast."""

    def to(self, dtype):
        return self


@contextmanager
def fla_anywhere():
    with ExitStack() as patches:
        if not gpu_count():
            patches.enter_context(untuned_triton())
            patches.enter_context(mock.patch.object(fla, "obstacle", return_value=None))
            fla._module()
            name = "fla.ops.common.chunk_delta_h.range"
            patches.enter_context(mock.patch(name, lambda *x: map(_Counter, range(*x))))
        yield


@pytest.fixture
def hybrid(tiny):
    skip_without_triton()

    def make(**settings):
        named = {"model_name": "qwen3_5", "flavor": "debugmodel", "document_masking": True}
        model = SIZES | {"n_layers": 1, "options": HEADS}
        return tiny(None, model=model, global_batch_size=1, **named | settings)

    return make


def _against_the_formula(world):
    dtype, limit = (torch.bfloat16, 4 * 2**-8) if gpu_count() else (torch.float32, 2e-5)
    inputs = [each[:1].to(world.device) for each in random_inputs(100, [1, 37, 64])]
    inputs[:3] = (each.to(dtype) for each in inputs[:3])
    expected = results_and_gradients(by_tokens, [each.double() for each in inputs])
    with fla_anywhere():
        found = results_and_gradients(fla.delta_rule, inputs)
        finite = [each.clamp(min=-30).requires_grad_() for each in inputs]
        operator = torch.ops.maester.fla_delta_rule
        torch.library.opcheck(operator, [x[:, :20] for x in finite], test_utils="test_faketensor")
    assert_all_close({name: each.double() for name, each in found.items()}, expected, limit)


@pytest.mark.kernel
def test_results_and_every_gradient_of_packed_documents():
    skip_without_triton()
    run_ranks(1, _against_the_formula)


def _with_and_without(world, config):
    with fla_anywhere(), mock.patch.object(fla, "_module", wraps=fla._module) as module:
        plain = first_step_on(world, config.changed(plain_kernels=["delta_rule"]))
        assert not module.called
        fast = first_step_on(world, config)
        assert module.call_count == 2  # Selective checkpointing does not run it again.
    assert_all_close(fast["gradients"], plain["gradients"], 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(bool(gpu_count()), reason="A GPU takes them only in 16 bits")
def test_a_compiled_step_has_the_gradients_of_the_plain_form(hybrid):
    config = hybrid(compile=True, compile_backend="aot_eager", ac_mode="selective", seq_len=80)
    run_ranks(1, _with_and_without, config)


def _checked(world, config):
    def leaking(q, k, v, log_decay, beta):
        return sound(q, k, v, log_decay.nan_to_num(neginf=0.0), beta)

    sound, said = fla.delta_rule, []
    with fla_anywhere():
        assert not checked_step(spec_of(config), world, said.append).plain_kernels
        with mock.patch.object(fla, "delta_rule", leaking):
            return checked_step(spec_of(config), world, said.append).plain_kernels, said


@pytest.mark.skipif(bool(gpu_count()), reason="A GPU takes them only in 16 bits")
def test_the_kernel_check_passes_them_and_replaces_one_that_leaks_between_documents(hybrid):
    plain, said = run_ranks(1, _checked, hybrid())[0]
    assert plain == ["delta_rule"]
    assert "delta_rule" in said[0] and "the delta_rule kernel fails on rank 0" in said[1]


def test_what_keeps_them_from_running_is_named():
    gpu = torch.device("cuda")
    assert "need Triton" in fla.obstacle(torch.device("cpu"), torch.bfloat16, 128)
    with mock.patch.object(fla, "has_triton", return_value=True):
        assert "16-bit" in fla.obstacle(gpu, torch.float32, 128)
        assert "at most 256" in fla.obstacle(gpu, torch.bfloat16, 512)
        with mock.patch.object(fla, "_module", side_effect=ImportError("No module")):
            assert "pip install 'fla-core" in fla.obstacle(gpu, torch.bfloat16, 128)
