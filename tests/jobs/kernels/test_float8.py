"""float8 against torchao's own conversion of transformers' model, and across layouts."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from maester.config import Config
from maester.errors import UserError
from maester.hardware.detection import card_of
from maester.hardware.device import device_type, gpu_count
from maester.job.folder import JobFolder
from maester.kernels.libraries import import_quietly
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec
from maester.models.transforms.float8 import use_float8
from maester.resolve.run import resolve
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    first_step,
    layout,
    loaded_trainer,
    run_job,
    spec_of,
)
from tests.support.oracle import by_our_names, hf_model, load_hf
from tests.support.ranks import run_ranks

if not find_spec("torchao"):
    pytest.skip("torchao is not installed", allow_module_level=True)
if gpu_count() and not card_of(torch.device(device_type())).has_float8:
    pytest.skip("This GPU has no float8", allow_module_level=True)

RECIPES = ["tensorwise", "rowwise"]
SIZES = {"dim": 48, "head_dim": 16, "ffn_dim": 96}


@pytest.fixture
def narrow(tiny):
    def make(family="llama3", **settings):
        given = {"enable_float8": True, "model": SIZES, "seq_len": 64, "train_batch_size": 2}
        return tiny(family, **given | settings)

    return make


def error_of(found, expected):
    joined = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    return relative_error(*joined)


@pytest.mark.parametrize(("family", "recipe"), [("llama3", "tensorwise"), ("gemma3", "rowwise")])
def test_every_gradient_is_that_of_torchaos_layers(tiny, tmp_path, on_the_cpu, family, recipe):
    theirs, library = hf_model(family), import_quietly("torchao.float8")
    theirs.save_pretrained(tmp_path / "start")
    given = {"forced_load_path": tmp_path / "start", "global_batch_size": 1}
    config = tiny(None, **given, enable_float8=True, float8_recipe=recipe)
    found = first_step(config)

    chosen = library.Float8LinearConfig.from_recipe_name(recipe)
    library.convert_to_float8_training(
        theirs.model.layers, config=replace(chosen, emulate=True, round_scales_to_power_of_2=True)
    )
    ids, labels = (torch.from_numpy(found["samples"][name]) for name in ("input_ids", "labels"))
    F.cross_entropy(theirs(ids).logits[0], labels[0]).backward()
    expected = by_our_names(theirs, spec_of(config).model.architecture, lambda weight: weight.grad)
    assert_all_close(found["gradients"], expected, 1e-4)
    assert error_of(first_step(tiny(None, **given))["gradients"], expected) > 0.02


def mx_product(a, b):
    """Each 32 elements of a sum share the power of two that just fits them."""

    def rounded(x):
        blocks = x.unflatten(-1, (-1, 32))
        scales = torch.exp2(
            torch.log2(blocks.abs().amax(-1, keepdim=True) / 448).ceil().clamp(min=-127)
        )
        return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    return rounded(a) @ rounded(b.T).T


class MxLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(weight, x[0])
        return mx_product(x[0], weight.T)[None]

    @staticmethod
    def backward(ctx, grad):
        weight, x = ctx.saved_tensors
        return mx_product(grad[0].T, x), mx_product(grad[0], weight)[None]


def test_mxfp8_gives_the_gradients_of_its_formula(tiny, tmp_path, on_the_cpu):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 320}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    torch.manual_seed(0)
    theirs = LlamaForCausalLM(LlamaConfig(**sizes, **heads))
    theirs.save_pretrained(tmp_path / "start")
    given = {"forced_load_path": tmp_path / "start", "global_batch_size": 1, "seq_len": 64}
    config = tiny(None, **given, enable_float8=True, float8_recipe="mxfp8")
    found = first_step(config)

    for layer in theirs.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(MxLinear.apply, layer.weight)
    ids, labels = (torch.from_numpy(found["samples"][name]) for name in ("input_ids", "labels"))
    F.cross_entropy(theirs(ids).logits[0], labels[0]).backward()
    expected = by_our_names(theirs, spec_of(config).model.architecture, lambda weight: weight.grad)
    assert_all_close(found["gradients"], expected, 1e-4)
    assert error_of(first_step(tiny(None, **given))["gradients"], expected) > 0.02


TRACED = {"compile": True, "compile_backend": "aot_eager", "ac_mode": "selective"}


@pytest.mark.parametrize(
    ("shared", "settings", "share"),
    [
        ({}, layout(shard=2) | TRACED, 0.1),
        ({}, layout(replicate=2, shard=2, tensor=2), 0.1),
        ({"float8_recipe": "rowwise"}, layout(context=2, tensor=2), 0.1),
        ({"family": "qwen3_moe"}, layout(shard=2, expert=2) | TRACED, 0.1),
        # Tensor ranks that share a key head round their shares of its gradient, and not the sum.
        ({"family": "gemma3"}, layout(shard=2, tensor=2), 1),
    ],
    ids=["compiled", "split", "rowwise", "experts", "shared-head"],
)
def test_the_layout_shows_less_than_float8_itself(narrow, on_the_cpu, shared, settings, share):
    alone = first_step(narrow(**shared, train_batch_size=8))["gradients"]
    exact = first_step(narrow(**shared, train_batch_size=8, enable_float8=False))["gradients"]
    for name, found in first_step(narrow(**shared, **settings))["gradients"].items():
        allowed = share * relative_error(alone[name], exact[name])
        assert relative_error(found, alone[name]) < allowed, name


def _traffic(world, config):
    """The bytes that a rank gathers in a step, and its collectives that take a maximum."""
    gathered, maxima = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "allgather" in str(function):
                gathered.append(args[0].nbytes)
            if "all_reduce" in str(function):  # The functional one, as torchao calls it.
                maxima.append(function)
            return function(*args, **kwargs or {})

    trainer = loaded_trainer(world, config)
    reducing = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
    with closing(trainer.batches()) as batches, Watch(), reducing as reduce:
        trainer.accumulate_gradients(next(batches))
    maxima += [call for call in reduce.call_args_list if dist.ReduceOp.MAX in call.args[1:]]
    return sum(gathered), len(maxima)


def test_weights_travel_in_float8_after_one_collective_for_their_scales(narrow):
    settings = layout(shard=2) | {"train_batch_size": 4, "mixed_precision_param": "bfloat16"}
    settings |= {"fsdp_reshard_after_forward": "never"}
    wide, _ = run_ranks(2, _traffic, narrow(**settings, enable_float8_all_gather=False))[0]
    matrices = 2 * 48 * (2 * 64 + 2 * 32 + 3 * 96)
    assert run_ranks(2, _traffic, narrow(**settings))[0] == (wide - matrices, 1)


def test_a_job_learns_resumes_and_exports(narrow, on_the_cpu):
    settings = layout(shard=2) | {"mixed_precision_param": "bfloat16", "train_num_steps": 8}
    settings |= {"scheduler": "constant", "warmup_steps": None, "export_dtype": "float32"}
    plain = run_job(narrow(**settings, job_name="plain", enable_float8=False))
    unbroken, config = narrow(**settings, job_name="unbroken"), narrow(**settings)
    losses = column(run_job(unbroken), "loss")
    assert losses != column(plain, "loss")
    assert losses == pytest.approx(column(plain, "loss"), rel=0.01)

    run_job(narrow(**settings | {"train_num_steps": 3}))
    assert column(run_job(config), "loss") == losses
    saved = [checkpoint_tensors(JobFolder.of(each).checkpoint(8)) for each in (config, unbroken)]
    assert_all_equal(*saved)
    exported = by_our_names(
        load_hf(JobFolder.of(config).export), spec_of(config).model.architecture
    )
    assert_all_equal(exported, {name: saved[0][f"model.{name}"] for name in exported})


@pytest.mark.kernel
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpus_products_are_as_near_as_their_emulation(narrow, monkeypatch, recipe):
    if not gpu_count():
        pytest.skip("Needs a GPU")
    settings = {"float8_recipe": recipe, "mixed_precision_param": "bfloat16"}
    found = first_step(narrow(**settings, compile=True))["gradients"]
    for kind in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", "")
    emulated, exact = (
        first_step(each)["gradients"] for each in (narrow(**settings), narrow(enable_float8=False))
    )
    for name in exact:
        rounding = relative_error(emulated[name], exact[name])
        assert 0.5 * rounding < relative_error(found[name], exact[name]) < 1.5 * rounding, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_block_of_llama_8b_takes_the_gpus_products_on_meta(recipe):
    products = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if set(types) - {torch.Tensor}:  # torchao's tensors go first.
                return NotImplemented
            if str(function) in ("aten.mm.default", "aten._scaled_mm.default"):
                products.append((str(function), args[0].itemsize, args[1].itemsize))
            return function(*args, **kwargs or {})

    config = Config(model_name="llama3", flavor="8B", model={"n_layers": 1})
    model, meta = (
        ModelSpec(resolve_architecture(config, 0)).build().bfloat16(),
        torch.device("meta"),
    )
    use_float8(model, Config(float8_recipe=recipe), meta)
    ids = torch.zeros(1, 8192, dtype=torch.long, device=meta)
    with Watch():
        model(ids, ids).sum().backward()
    assert products == [("aten._scaled_mm.default", 1, 1)] * 3 * 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": "MI250X"}, "MI250X lacks"),
        ({"mixed_precision_param": "float16"}, "bfloat16"),
        ({"float8_recipe": "rowwise"}, "bfloat16"),
        ({"lora": {"load_in_4bit": True}}, "NF4"),
        ({"float8_recipe": "mxfp8", "gpu": "H100"}, "B200 for mxfp8, not H100"),
        (
            {"float8_recipe": "mxfp8", "mixed_precision_param": "bfloat16", "gpu": "B200"},
            "32 divides",
        ),
        ({"seq_len": 40}, "seq_len is 40"),
        (layout(tensor=4), "feed_forward.gate_proj is 24 on a rank"),
    ],
)
def test_what_cannot_be_multiplied_is_refused_on_the_login_node(narrow, settings, message):
    with pytest.raises(UserError, match=f"enable_float8 .*{message}"):
        resolve(narrow(**settings), settings.get("tensor_parallel_degree", 1), None)
