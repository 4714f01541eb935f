"""Qwen3.5 and Qwen3-Next against transformers: packed, in each layout, and as published."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from benchmarks.plan import planned_and_measured
from maester.config import Config
from maester.errors import UserError
from maester.hf.peft import export_adapter
from maester.job.folder import JobFolder
from maester.models.flops import flops_per_token
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec
from maester.optimizers.groups import members_of
from tests.jobs.evaluation.test_generation import PROMPTS, _generate, _their_greedy_tokens
from tests.jobs.hf.test_sources import assert_same_bits, config_in, exported, stored
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import (
    checkpoint_tensors,
    first_step_on,
    layout,
    loaded_trainer,
    nonzero,
    ranks_of,
    repeatable,
    run_job,
    spec_of,
    train_on,
)
from tests.support.marks import slow
from tests.support.oracle import (
    by_key_head,
    by_our_names,
    hf_config,
    hf_model,
    hf_names,
    load_hf,
    randomized,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import SIZES

IDS = torch.randint(20, 300, (2, 70), generator=torch.Generator().manual_seed(0))
TRACED = {"compile": True, "compile_backend": "aot_eager"}
PACKED = {"document_masking": True, "seq_len": 80, "global_batch_size": 4}


@pytest.fixture
def imported(tiny, tmp_path):
    def make(family):
        (theirs := hf_model(family)).save_pretrained(tmp_path / "base")
        return theirs, partial(tiny, None, forced_load_path=tmp_path / "base")

    return make


@pytest.fixture
def fresh(tiny):
    def make(family="qwen3_5", model=None, **settings):
        sizes = SIZES | {"n_layers": 4} | (model or {})
        return tiny(None, model_name=family, flavor="debugmodel", model=sizes, **settings)

    return make


def backward_by_documents(theirs, samples):
    """Runs each document through transformers' model by itself."""
    ids, labels = (torch.tensor(samples[name]).flatten() for name in ("input_ids", "labels"))
    starts = np.flatnonzero(samples["position_ids"] == 0)[1:].tolist()
    assert len(starts) > 2 * len(samples["labels"])
    logits = [theirs(each[None]).logits[0] for each in ids.tensor_split(starts)]
    F.cross_entropy(torch.cat(logits), labels).backward()


def _first_steps(world, configs, adjust=None):
    return [first_step_on(world, each, adjust=adjust) for each in configs]


def _pipelined(schedule, **degrees):
    return layout(pipeline=2, **degrees) | {"pipeline_schedule": schedule}


ON_TWO = [
    layout(shard=2) | {"ac_mode": "full"},
    layout(tensor=2),
    layout(context=2) | {"ac_mode": "selective"},
    _pipelined("1f1b"),
    _pipelined("zbv"),
]
ON_FOUR = [
    layout(tensor=4),
    layout(context=4),
    layout(replicate=2, shard=2) | {"enable_cpu_offload": True},
    layout(context=2, tensor=2) | TRACED | {"ac_mode": "selective"},
    _pipelined("zbv", tensor=2),
    _pipelined("interleaved_1f1b", context=2),
]
WITH_EXPERTS = [
    layout(shard=2, expert=2, tensor=2),
    layout(shard=2, context=2, expert=2) | TRACED,
    _pipelined("zbv", shard=2, expert=2),
    _pipelined("gpipe", context=2, expert=2) | {"ac_mode": "full"},
]
INDUCTOR = {"compile": True, "compile_backend": "inductor"}


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("qwen3_5_moe", [layout(context=2, expert=2), _pipelined("zbv")]),
        slow("qwen3_5_moe", ON_TWO),
        slow("qwen3_5", [layout(), layout() | INDUCTOR]),
        slow("qwen3_5", ON_TWO),
        slow("qwen3_5", ON_FOUR),
        slow("qwen3_5_moe", WITH_EXPERTS),
        slow("qwen3_next", ON_FOUR + WITH_EXPERTS),
    ],
    ids=lambda each: each if isinstance(each, str) else str(len(each)),
)
def test_packed_documents_get_transformers_gradients_in_each_layout(imported, family, layouts):
    theirs, job = imported(family)
    shared = PACKED | ({} if family == "qwen3_5" else {"model": {"router_aux_loss_coef": 0}})
    configs = [job(**shared | each) for each in layouts]
    steps = run_ranks(ranks_of(configs[0]), _first_steps, configs)[0]
    backward_by_documents(theirs, steps[0]["samples"])
    expected = by_our_names(theirs, spec_of(configs[0]).model.architecture, lambda x: x.grad)
    for found in steps:
        assert_all_close(found["gradients"], expected, 1e-4)


@pytest.mark.parametrize("family", [slow("qwen3_5"), slow("qwen3_next")])
def test_loras_gradients_on_tensor_ranks_are_pefts(imported, family):
    import peft  # Each rank imports this module, and this would take seconds there.

    theirs, job = imported(family)
    config = job(**PACKED, **layout(tensor=2), lora={"r": 2, "alpha": 6, "dropout": 0.0})
    found = run_ranks(2, _first_steps, [config], nonzero)[0][0]
    spec = spec_of(config).model
    targets = spec.lora.target_modules
    assert {"out_proj", "o_proj"} < {*targets} and any("qkv" in each for each in targets)
    pattern = rf".*\.({'|'.join(targets)})"  # A list would take in the routed experts.
    adapted = peft.get_peft_model(
        theirs, peft.LoraConfig(r=2, lora_alpha=6, target_modules=pattern)
    )
    places = {}
    for ours, name in hf_names(spec).items():
        if "lora_" in ours:
            weight = theirs.get_parameter(name.replace(".weight", ".default.weight"))
            rows = torch.arange(len(weight))
            rows = by_key_head(rows, theirs.config) if "in_proj_qkv.lora_B" in ours else rows
            weight.data[rows] = found["weights"][ours]
            places[ours] = weight, rows
    backward_by_documents(adapted, found["samples"])
    assert_all_close(found["gradients"], {x: y.grad[at] for x, (y, at) in places.items()}, 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        slow(layout(context=2, tensor=2, expert=2)),
        layout(pipeline=2),
        slow(layout(pipeline=2, tensor=2)),
    ],
)
def test_greedy_generation_in_a_layout_is_transformers(imported, settings):
    theirs, job = imported("qwen3_5_moe")
    config = job(evaluation={"prompts": ["the"]}, **settings)
    expected = [_their_greedy_tokens(theirs.eval(), prompt) for prompt in PROMPTS]
    assert run_ranks(ranks_of(config), _generate, config, PROMPTS)[0] == expected


def as_published(family, folder):
    """Saves a multimodal model with a head for more tokens, and a few tensors in float32."""
    kind = "Qwen3_5Moe" if family == "qwen3_5_moe" else "Qwen3_5"
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 4}
    text = hf_config(family)
    text.mtp_num_hidden_layers = 1
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=vision, image_token_id=7, video_token_id=8
    )
    model = randomized(getattr(transformers, f"{kind}ForConditionalGeneration")(config))
    model.save_pretrained(folder)
    is_wide = ("A_log", "linear_attn.norm.weight")
    weights = {x: y if x.endswith(is_wide) else y.bfloat16() for x, y in model.state_dict().items()}
    save_file(
        weights | {"mtp.fc.weight": torch.randn(48, 96).bfloat16()}, folder / "model.safetensors"
    )
    return type(model)


def load_whole(kind, folder):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_moe", 1), slow("qwen3_5", 3)])
def test_a_published_folder_keeps_its_names_and_bits(tiny, tmp_path, family, ranks):
    kind = as_published(family, source := tmp_path / "in")
    export = exported(tiny, source, global_batch_size=3, **layout(shard=ranks))
    assert_same_bits(stored(export), stored(source))
    assert any(key.endswith("experts.gate_up_proj") for key in stored(export)) == ("moe" in family)
    assert config_in(export)["text_config"]["mtp_num_hidden_layers"] == 1
    ids = torch.cat([IDS[:1, :3], torch.full((1, 4), 7), IDS[:1]], 1)
    image = {"pixel_values": torch.rand(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (ids == 7).int()
    before, after = (load_whole(kind, each)(ids, **image).logits for each in (source, export))
    assert torch.equal(before, after)
    assert torch.equal(*(load_hf(each)(IDS).logits for each in (source, export)))


@pytest.mark.slow
def test_an_adapter_for_a_published_folder_loads_in_peft(tiny, tmp_path):
    import peft

    kind = as_published("qwen3_5", source := tmp_path / "in")
    settings = {"train_num_steps": 1, "warmup_steps": 0, "lr": 0.05, "export_dtype": "float32"}
    run_job(config := tiny(None, forced_load_path=source, lora={"r": 2}, **settings))
    job = JobFolder.of(config)
    export_adapter(job.checkpoint(1), tmp_path / "adapter", "float32")
    merged = load_whole(kind, job.export)(IDS).logits
    assert relative_error(load_whole(kind, source)(IDS).logits, merged) > 3e-3
    adapted = peft.PeftModel.from_pretrained(load_whole(kind, source), tmp_path / "adapter")
    assert relative_error(adapted(IDS).logits, merged) < 1e-4


def _logits(world, config):
    return (
        loaded_trainer(world, config).model(IDS, torch.arange(70).expand(2, -1), F.linear).detach()
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_fresh_one_with_mup_learns_resumes_and_exports(fresh, family):
    mup = {"enable_mup": True, "base_model_width": 40, "model_width": 80, "base_head_dim": 4}
    job = partial(fresh, family, **mup, **PACKED, scheduler="constant", export_dtype="float32")
    split = layout(shard=2, tensor=2)
    run_job(job(train_num_steps=3, **split))
    resumed, unbroken = (job(train_num_steps=8, job_name=x, **split) for x in (None, "unbroken"))
    lines = repeatable(run_job(resumed))
    assert lines == repeatable(run_job(unbroken)) and lines[-1]["loss"] < lines[0]["loss"]
    last = (checkpoint_tensors(JobFolder.of(each).checkpoint(8)) for each in (resumed, unbroken))
    assert_all_equal(*last)
    theirs = load_hf(JobFolder.of(resumed).export)
    assert (theirs.config.linear_num_key_heads, theirs.config.linear_num_value_heads) == (8, 16)
    ours = run_ranks(1, _logits, job(train_num_steps=8))[0]
    assert relative_error(ours, theirs(IDS).logits) < 1e-4


def _losses(world, configs):
    return [first_step_on(world, each)["loss"] for each in configs], train_on(world, configs[-1])


@pytest.mark.slow
def test_narrower_numbers_change_the_loss_only_slightly(fresh):
    sizes = {"dim": 64, "ffn_dim": 64, "head_dim": 16, "vocab_size": 320, "n_layers": 2}
    sizes["options"] = {"full_attention_interval": 2}
    job = partial(fresh, model=sizes, train_num_steps=1, **PACKED)
    narrow = [{"mixed_precision_param": "float16"}, {"enable_float8": True}]
    narrow += [{"lora": {"load_in_4bit": True}}, {"mixed_precision_param": "bfloat16"}]
    (exact, *losses), status = run_ranks(1, _losses, [job(**x) for x in ({}, *narrow)])[0]
    assert status == 0 and exact not in losses
    assert losses == pytest.approx([exact] * 4, rel=0.01)
    assert "the delta_rule kernel" not in JobFolder.of(job()).log(0).read_text()


def published(name, flavor):
    return ModelSpec(resolve_architecture(Config(model_name=name, flavor=flavor), 1)).build()


def test_muon_gets_the_matrices_and_adamw_the_taps_and_rates():
    parameters = dict(published("qwen3_5", "debugmodel").named_parameters())
    groups = Config().optimizer_groups
    by_class = {
        name.removeprefix("layers.0.attention."): group.opt_class.rpartition(".")[2]
        for group, names in zip(groups, members_of(parameters, groups), strict=True)
        for name in names
        if name.startswith("layers.0.attention.")
    }
    matrices = [
        f"{x}.weight" for x in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
    ]
    vectors = ["conv_taps", "A_log", "dt_bias", "norm.weight"]
    assert by_class == dict.fromkeys(matrices, "Muon") | dict.fromkeys(vectors, "AdamW")


def test_only_every_fourth_blocks_flops_grow_with_the_length():
    model = published("qwen3_5", "9B")
    delta_net = 4096 * (8192 + 4096 + 2 * 32 + 4096) + 4 * 8192 + 3 * 32 * 128 * 128
    attention = 4096 * (8192 + 2 * 1024 + 4096)
    fixed = 24 * delta_net + 8 * attention + 32 * 3 * 4096 * 12_288 + 4096 * 248_320
    for length in 4096, 65_536:
        assert flops_per_token(model, length) == 6 * fixed + 8 * 6 * 4096 * (length + 1)


@pytest.mark.parametrize("ac_mode", ["none", slow("selective"), slow("full")])
def test_its_memory_on_a_cpu_is_as_planned(fresh, ac_mode):
    sizes = {"dim": 128, "ffn_dim": 256, "head_dim": 32, "n_layers": 9}
    sizes["options"] = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    config = fresh(model=sizes, seq_len=1024, global_batch_size=1, ac_mode=ac_mode)
    planned, measured = run_ranks(1, planned_and_measured, config)[0]
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(context=8), r"does not divide the heads of DeltaRule on a tensor rank \(4\)"),
        (layout(context=4, tensor=2), "Use one of 1 and 2|Use one of 1, 2"),
        (layout(tensor=8) | {"model": {"n_heads": 8}}, r"the heads of DeltaRule \(4\)"),
        ({"model": {"options": {"linear_num_value_heads": 6}}}, "must divide linear_num_value"),
        ({"model": {"options": {"full_attention_interval": 0}}}, "must be at least 1"),
        ({"model": {"partial_rotary_factor": 0.4}}, "must be even"),
        ({"qk_clip_threshold": 100}, "does not apply to qwen3_5"),
        ({"family": "qwen3_5_moe", "model": {"norm_topk_prob": False}}, "does not apply"),
    ],
)
def test_refusals(fresh, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(fresh(**settings))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer_types": ["full_attention", "linear_attention", "linear_attention"]}, "order"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"linear_num_value_heads": 4}, "has the shape"),
        ({"linear_num_key_heads": "four"}, "linear_num_key_heads"),
    ],
)
def test_a_config_that_the_family_cannot_follow_is_refused(imported, tmp_path, keys, message):
    job, path = imported("qwen3_next")[1], tmp_path / "base/config.json"
    path.write_text(json.dumps(config_in(path.parent) | keys))
    with pytest.raises(UserError, match=message):
        spec_of(job())


def test_starting_weights_keep_their_heads(imported):
    """Half as many key heads of twice the width give all parameters the same shapes."""
    options = {"linear_num_key_heads": 2, "linear_key_head_dim": 12}
    with pytest.raises(UserError, match="options"):
        spec_of(imported("qwen3_5")[1](model={"options": options}))
