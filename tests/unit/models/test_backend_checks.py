"""What the checks on a tiny copy find in real models, and in ones with a planted fault."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.phi3 import modeling_phi3 as phi3

from benchmarks.model_types import default_config
from maester.config.settings import StepSettings
from maester.errors import UserError
from maester.models.backend.decoder import Form
from maester.models.backend.family import architecture_from_config
from maester.models.backend.forms import findings_of
from maester.models.backend.padding import PASSES, padded_passes
from maester.models.layers.base import parameter_specs
from maester.models.spec import ModelSpec
from maester.resolve.backend import backend_settings
from tests.support.backend import tiny_keys

FASTEST = Form("maester", "eager", packs=True, caches=True)
_numbers = itertools.count()


def phi3_keys():
    """Each call has a key of its own, as a process checks a config only once."""
    return tiny_keys("phi3", number=next(_numbers))


def after(kind, change):
    """Makes a class's forward pass return `change(result, *args)`."""
    forward = kind.forward

    def changed(self, *args, **kwargs):
        return change(forward(self, *args, **kwargs), *args)

    return mock.patch.object(kind, "forward", changed)


def specs_of(config):
    specs = parameter_specs(ModelSpec(architecture_from_config(config)).build())
    return {spec.hf_name: spec for spec in specs.values()}


def test_a_published_size_has_transformers_parameters_and_the_fastest_form():
    config = default_config("phi3", num_hidden_layers=2)
    specs = specs_of(config)
    assert findings_of(config).form == FASTEST
    block = 4 * 3072**2 + 3 * 3072 * 8192 + 2 * 3072
    assert sum(np.prod(x.shape) for x in specs.values()) == 2 * (block + 32_064 * 3072) + 3072


def test_the_roles_follow_from_what_the_parameters_do():
    specs = specs_of(tiny_keys("jamba"))
    assert {name.removeprefix("model.layers."): x.role for name, x in specs.items()}.items() >= {
        "model.embed_tokens.weight": "embedding",
        "lm_head.weight": "lm_head",
        "0.mamba.in_proj.weight": "projection",
        "0.mamba.A_log": "vector",  # It has two dimensions, and the filters have three.
        "0.mamba.conv1d.weight": "vector",
        "0.input_layernorm.weight": "gain",
        "1.feed_forward.router.weight": "matrix",
        "1.feed_forward.experts.down_proj": "stack",
    }.items()
    specs = specs_of(tiny_keys("gpt2"))
    assert specs["transformer.wpe.weight"].role == "embedding"
    assert specs["transformer.h.0.attn.c_attn.weight"].shape == (3 * 128, 128)


def test_a_scale_and_a_cap_after_the_lm_head_are_found():
    assert findings_of(tiny_keys("granite", logits_scaling=8.0)).anatomy.logits == (1 / 8, 0)
    findings = findings_of(tiny_keys("gemma2"))
    assert findings.anatomy.logits == (1, 30)
    assert findings.form.attention == "eager"  # A fused kernel would drop the cap on its scores.


def test_a_leak_far_below_rounding_keeps_documents_apart():
    with after(phi3.Phi3MLP, lambda result, x: result + 1e-9 * x.cumsum(1)):
        assert findings_of(phi3_keys()).form == Form("sdpa")


def test_a_weight_that_is_read_from_outside_its_layer_gets_no_adapter():
    def forward(self, x):
        return self.gate_up_proj(x).chunk(2, -1)[0] @ self.down_proj.weight.T

    with mock.patch.object(phi3.Phi3MLP, "forward", forward):
        specs = specs_of(phi3_keys())
    assert specs["model.layers.0.mlp.down_proj.weight"].role == "matrix"
    assert specs["model.layers.0.mlp.gate_up_proj.weight"].role == "projection"


def _with(output, **changes):
    for key, change in changes.items():
        if output.get(key) is not None:
            output[key] = change(output[key])
    return output


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("MLP", lambda result, x: result + 0.01 * x.flip(1), "see later ones"),
        ("MLP", lambda result, x: result + 0.01 * x.mean(0), "other rows of its batch"),
        ("MLP", lambda result, x: result + 0.01 * torch.rand_like(x), "give other logits"),
        ("ForCausalLM", lambda x: _with(x, loss=lambda y: y + 1e-3), "not the cross-entropy"),
        ("ForCausalLM", lambda x: _with(x, logits=lambda y: y + 1), "scaled or capped"),
        # A factor that is no number of the config may follow from a size that has shrunk.
        ("ForCausalLM", lambda x: _with(x, logits=lambda y: y * 1.0003), "cross-entropy|scaled"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(kind, change, reason):
    with after(getattr(phi3, f"Phi3{kind}"), change), pytest.raises(UserError, match=reason):
        findings_of(phi3_keys())


def test_a_model_that_cannot_be_traced_or_run_twice_does_without_that():
    calls = {}

    def first_time_only(result, x):
        """A checkpointed block gets its input again, and then takes another way."""
        key = x.sum().item()
        calls[key] = calls.get(key, 0) + 1
        return result.sin() if calls[key] == 1 else result.exp()

    model = ModelSpec(architecture_from_config(phi3_keys())).build()
    step = StepSettings(seq_len=64, compile=True, mixed_precision_param="float32")
    with after(phi3.Phi3MLP, first_time_only):
        step, warnings = backend_settings(step, model)
    assert (step.compile, step.ac_mode) == (False, "none")
    assert [each.split()[0] for each in warnings] == ["compile", "ac_mode"]


def test_no_code_is_taken_from_a_folder_or_the_hub():
    code = {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}
    kernels = {"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}
    model = ModelSpec(architecture_from_config(phi3_keys() | code | kernels)).build()
    assert isinstance(model.module, phi3.Phi3ForCausalLM) and model.form == FASTEST
    assert "auto_map" in json.loads(model.architecture.config)  # An export keeps it.
    with pytest.raises(UserError, match="runs no code from a model's folder"):
        architecture_from_config({"model_type": "mine"} | code)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40))
def test_padded_passes_have_each_token_once_and_each_sequence_in_a_row(lengths):
    passes = list(padded_passes(np.array(lengths)))
    rows = [row[real].tolist() for each in passes for row, real in zip(*each, strict=True)]
    expected = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    assert len(passes) == PASSES
    assert sorted(filter(None, rows)) == [each.tolist() for each in expected]


def test_one_long_sequence_does_not_pad_the_short_ones():
    passes = padded_passes(np.array([100] * 20 + [4000] + [100] * 20))
    assert sum(indices.size for indices, _ in passes) < 8010
