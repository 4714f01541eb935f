"""gpt-oss in each layout and from its published form, with transformers as the judge."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from maester.config.settings import IGNORED
from maester.job.folder import JobFolder
from maester.models.hf_format import architecture_from_hf, architecture_to_hf
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import first_step_on, layout, ranks_of, run_job, spec_of
from tests.support.marks import slow
from tests.support.oracle import by_our_names, hf_config, load_hf, randomized
from tests.support.ranks import run_ranks

TRACED = {"compile": True, "compile_backend": "aot_eager"}
PACKED = {"document_masking": True}


def model_with(**keys):
    config = hf_config("gpt_oss")
    config.update(keys)
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return randomized(transformers.AutoModelForCausalLM.from_config(config, **eager))


def their_gradients(theirs, samples, is_packed, architecture):
    """Gives transformers each document alone, if the job masks documents."""
    theirs.zero_grad()
    ids, labels = (torch.tensor(samples[name]).long() for name in ("input_ids", "labels"))
    logits = []
    for row, positions in zip(ids, samples["position_ids"], strict=True):
        starts = np.flatnonzero(positions == 0)[1:].tolist()
        logits += [theirs(each[None]).logits[0] for each in row.tensor_split(starts)]
    assert (len(logits) > len(ids)) == is_packed
    F.cross_entropy(torch.cat(logits), labels.flatten(), ignore_index=IGNORED).backward()
    return by_our_names(theirs, architecture, lambda parameter: parameter.grad)


def _first_steps(world, configs):
    return [first_step_on(world, each) for each in configs]


TWO_RANKS = [
    layout(shard=2) | PACKED,
    layout(tensor=2) | PACKED,
    layout(shard=2, expert=2) | {"ac_mode": "selective"},
    layout(context=2, expert=2) | PACKED,
    layout(pipeline=2) | {"pipeline_schedule": "1f1b", "ac_mode": "full"},
    layout(pipeline=2) | {"pipeline_schedule": "zbv"} | PACKED,
]
FOUR_RANKS = [
    layout(tensor=4),
    layout(shard=4, expert=2) | {"enable_cpu_offload": True},
    layout(shard=2, expert=2, tensor=2) | PACKED,
    layout(replicate=2, shard=2, expert=2),
    layout(pipeline=2, shard=2, expert=2) | {"pipeline_schedule": "interleaved_1f1b"},
    layout(context=4) | PACKED,
]


@pytest.mark.parametrize(
    "layouts",
    [
        TWO_RANKS,
        slow(FOUR_RANKS),
        slow([layout(shard=4, expert=2, tensor=2)]),
        slow([layout(shard=2, expert=2) | TRACED | PACKED | {"ac_mode": "selective"}]),
        slow([layout(shard=2, expert=2) | {"compile": True, "train_batch_size": 2}]),
    ],
    ids=["2 ranks", "4 ranks", "8 ranks", "traced", "compiled"],
)
def test_every_gradient_in_each_layout_is_transformers(tiny, tmp_path, layouts):
    """No number of ranks splits the 27 features evenly, nor the 3 experts of an expert rank."""
    types = ["sliding_attention", "full_attention"] * 2
    theirs = model_with(intermediate_size=27, num_hidden_layers=4, layer_types=types)
    theirs.save_pretrained(tmp_path / "in")
    configs = [
        tiny(None, forced_load_path=tmp_path / "in", global_batch_size=4, **x) for x in layouts
    ]
    architecture = architecture_from_hf(theirs.config.to_dict())
    steps = run_ranks(ranks_of(configs[0]), _first_steps, configs)[0]
    for config, found in zip(configs, steps, strict=True):
        assert_all_equal(found["weights"], by_our_names(theirs, architecture))
        expected = their_gradients(theirs, found["samples"], config.masks_documents, architecture)
        assert_all_close(found["gradients"], expected, 1e-4)


def test_the_published_form_in_mxfp4_becomes_a_plain_model(tiny, tmp_path):
    model_with(hidden_size=64, intermediate_size=96).bfloat16().save_pretrained(
        source := tmp_path / "in"
    )
    plain = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    weights = dict(plain)
    for key in [key for key in plain if ".experts." in key and key.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
        weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales)
    save_file(weights, source / "model.safetensors")
    published = {"quantization_config": {"quant_method": "mxfp4"}, "router_aux_loss_coef": 0.9}
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | published))

    config = tiny(None, forced_load_path=source, train_num_steps=0, **layout(tensor=2))
    assert spec_of(config).model.architecture.router_aux_loss_coef == 0
    run_job(config)
    assert_all_equal(load_file(JobFolder.of(config).export / "model.safetensors"), plain)
    assert load_hf(JobFolder.of(config).export).config.swiglu_limit == 1


def test_a_fresh_model_trains_and_is_exported_without_yarn(tiny):
    sizes = {"dim": 32, "n_layers": 2, "ffn_dim": 16, "n_experts": 4}
    config = tiny(None, model_name="gpt_oss", flavor="debugmodel", model=sizes, train_num_steps=2)
    run_job(config)
    theirs = load_hf(JobFolder.of(config).export)
    assert theirs.config.rope_parameters == {"rope_type": "default", "rope_theta": 150_000}
    state = json.loads((JobFolder.of(config).checkpoint(2) / "state.json").read_text())
    in_muon = [name for name, kind in state["optimizer_classes"].items() if "Muon" in kind]
    assert in_muon
    assert all(name.endswith(".weight") for name in in_muon)
    assert all(x.any() for name, x in theirs.named_parameters() if "bias" in name or "sink" in name)


def test_the_auxiliary_loss_is_on_where_transformers_has_it_on():
    config = architecture_to_hf(architecture_from_hf(hf_config("gpt_oss").to_dict()))
    config |= {"router_aux_loss_coef": 0.02, "output_router_logits": True}
    assert architecture_from_hf(config).router_aux_loss_coef == 0.02
