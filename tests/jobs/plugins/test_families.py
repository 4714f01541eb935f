"""Families that plug-ins add. Each test loads them in processes of its own."""

import contextlib
import io
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.plan import planned_and_measured
from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import (
    checkpoint_tensors,
    first_step,
    layout,
    loaded_trainer,
    ranks_of,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.live import write_config
from tests.support.oracle import load_hf
from tests.support.paths import ROOT
from tests.support.ranks import run_alone, run_ranks
from tests.support.tiny import SIZES

EXAMPLE = ROOT / "examples" / "short_conv.py"
ASSORTED = ROOT / "tests/support/assorted_plugins.py"
SPLIT = layout(shard=2, tensor=2)


@pytest.fixture
def plugged(tiny):
    def make(name="short_conv", model=None, **settings):
        named = {"plugins": [EXAMPLE if name == "short_conv" else ASSORTED], "model_name": name}
        return tiny(None, model=SIZES | (model or {}), flavor="debugmodel", **named | settings)

    return make


def nonzero(name, shape, part):
    """Biases and adapters start at zero, which would hide one that the ranks add twice."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(name)))[part] * 0.2


@pytest.mark.parametrize(
    ("name", "shared", "settings"),
    [
        ("short_conv", {}, SPLIT),
        ("short_conv", {}, layout(tensor=2) | {"compile": True, "compile_backend": "aot_eager"}),
        ("short_conv", {"lora": {"target_modules": ["in_proj", "out_proj"]}}, layout(tensor=2)),
        ("unsplit", {}, layout(context=2, tensor=2) | {"ac_mode": "selective"}),
    ],
    ids=["tensor2-shard2", "compiled", "lora", "unsplit"],
)
def test_every_gradient_is_that_of_one_process(plugged, name, shared, settings):
    expected = first_step(plugged(name, **shared, train_batch_size=8), adjust=nonzero)
    found = first_step(plugged(name, **shared, **settings, train_batch_size=2), adjust=nonzero)
    assert_all_equal(found["weights"], expected["weights"])
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)


def test_parameters_start_as_they_are_declared(plugged):
    weights = first_step(plugged(model={"options": {"conv_width": 25}}))["weights"]
    taps = weights["layers.0.attention.taps"]
    assert taps.shape == (40, 25) and taps.std().item() == pytest.approx(0.2, rel=0.1)
    assert not weights["layers.0.attention.in_proj.bias"].any()
    scale = first_step(plugged("unsplit"))["weights"]["layers.0.feed_forward.scale"]
    assert (scale.mean().item(), scale.std().item()) == pytest.approx((1, 0.1), abs=0.05)


def test_it_resumes_as_an_unbroken_run(plugged):
    job = partial(plugged, **SPLIT, scheduler="constant", train_batch_size=4)
    run_job(job(train_num_steps=2))
    resumed, unbroken = job(train_num_steps=4), job(train_num_steps=4, job_name="unbroken")
    assert repeatable(run_job(resumed)) == repeatable(run_job(unbroken))
    last = (checkpoint_tensors(JobFolder.of(each).checkpoint(4)) for each in (resumed, unbroken))
    assert_all_equal(*last)
    assert "has no Hugging Face format" in JobFolder.of(resumed).log(0).read_text()


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(list(map(str, words))), output.getvalue()


def test_it_is_planned(plugged, tmp_path):
    config = plugged(model={"dim": 256, "ffn_dim": 512, "n_layers": 6}, seq_len=1024)
    path, flags = write_config(config, tmp_path), ["--gpu=H100", "--gpus=8", "--json"]
    status, output = run_alone(command, "plan", path, *flags, "--model.options.conv_width=4")
    mixers = 4 * (3 * 256 * 256 + 256 * 4 + 2 * 256) + 2 * (2 * 256 * 32 + 2 * 256 * 16)
    count = mixers + 6 * (3 * 256 * 512 + 2 * 256) + 2 * 305 * 256 + 256
    assert status == 0 and json.loads(output)["parameters"] == count
    assert json.loads(output)["recommended"]
    planned, measured = run_ranks(1, planned_and_measured, config.changed(global_batch_size=1))[0]
    assert planned == pytest.approx(measured, rel=0.1)


def _refusal(config):
    with pytest.raises(UserError) as caught:
        spec_of(config, ranks_of(config))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("roleless", {}, "layers.0.feed_forward.mix.weight of Linear has no declared role"),
        ("buffered", {}, "layers.0.feed_forward.table is a buffer"),
        ("misdeclared", {}, "has the shape (40, 1, 3), but a matrix is 2-D"),
        ("halfsplit", layout(tensor=2), "HalfSplit, which has no rowwise parameter"),
        ("fused", layout(tensor=2), "changes the result of Fused"),
        ("biased", layout(tensor=2), "changes the result of Biased"),
        ("shifted", layout(context=2), "Shifted, which mixes tokens"),
        ("shifted", {"document_masking": True}, "Shifted, which mixes tokens"),
        ("subclassed", {"lora": {}}, "as Scaled is no plain Linear"),
        ("short_conv", layout(context=2), "does not work with ShortConv"),
        ("short_conv", {"document_masking": True}, "does not work with ShortConv"),
        ("short_conv", {"model": {"options": {"conv_widht": 2}}}, "Did you mean 'conv_width'?"),
        ("short_conv", {"model": {"options": {"conv_width": "2"}}}, "should be like 3"),
        ("short_conv", {"model_weights_only": True}, "has no Hugging Face format"),
        ("short_conv", {"plugins": []}, "or name the file that adds it in plugins"),
    ],
)
def test_refusals(plugged, name, settings, message):
    assert message in run_alone(_refusal, plugged(name, **settings))


def _warnings(config):
    return spec_of(config).warnings


@pytest.mark.parametrize(("name", "settings"), [("short_conv", {}), ("subclassed", {"context": 2})])
def test_sound_layers_pass_the_layer_checks(plugged, name, settings):
    config = plugged(name, **layout(tensor=4, **settings), model_weights_only=False)
    assert run_alone(_warnings, config) == []


def _logits(world, config, ids):
    return loaded_trainer(world, config).model(ids, torch.arange(40)[None], F.linear).detach()


def test_a_family_with_a_format_exports_what_transformers_computes(plugged, tmp_path):
    config, ids = plugged("my_mistral", train_num_steps=2), torch.arange(40)[None]
    run_job(config)
    checkpoint = JobFolder.of(config).checkpoint(2)
    assert run_alone(command, "export", checkpoint, tmp_path / "out", "--dtype=fp32")[0] == 0
    theirs = load_hf(tmp_path / "out")
    assert type(theirs).__name__ == "MistralForCausalLM"
    assert relative_error(run_ranks(1, _logits, config, ids)[0], theirs(ids).logits) < 1e-5

    (aside := JobFolder.of(config).rolled_back(1)[0]).mkdir()
    checkpoint = checkpoint.rename(aside / checkpoint.name)
    assert run_alone(command, "export", checkpoint, tmp_path / "a")[0] == 0
    alone = checkpoint.rename(tmp_path / "alone")
    assert run_alone(command, "export", alone, tmp_path / "b")[0] == 2
    assert run_alone(command, "export", alone, tmp_path / "b", "--plugins", ASSORTED)[0] == 0
