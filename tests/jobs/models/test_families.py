"""Each family from its import to its export, with its awkward options on."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from maester.config import Config
from maester.data.toy import train_tokenizer
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.models.registry import resolve_architecture
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import checkpoint_tensors, first_step, layout, run_job, spec_of
from tests.support.oracle import AWKWARD, by_our_names, hf_model, load_hf

IDS = torch.randint(300, (1, 70), generator=torch.Generator().manual_seed(0))
TRACED = {"compile": True, "compile_backend": "aot_eager"}
MORE = {
    "olmo2": TRACED | {"ac_mode": "selective"},
    "deepseek_v3": {"expert_parallel_degree": 2, "ac_mode": "selective"},
    "deepseek_v3_wide_values": {"enable_loss_parallel": False},
    "glm4_moe": {"expert_parallel_degree": 2, "enable_cpu_offload": True},
    "gemma4": {"ac_mode": "full"},
    "gemma4_moe": {"expert_parallel_degree": 2, "enable_cut_cross_entropy": False},
}


@pytest.fixture
def imported(tiny, tmp_path):
    def make(family, **settings):
        (theirs := hf_model(family)).save_pretrained(tmp_path / "base")
        own = {"forced_load_path": tmp_path / "base", "global_batch_size": 2}
        return theirs, tiny(None, **own | {"export_dtype": "fp32"} | settings)

    return make


def their_gradients(theirs, samples, architecture):
    ids, labels = (torch.tensor(samples[name]).long() for name in ("input_ids", "labels"))
    F.cross_entropy(theirs(ids).logits.flatten(0, 1), labels.flatten()).backward()
    return by_our_names(theirs, architecture, lambda parameter: parameter.grad)


@pytest.mark.parametrize("family", AWKWARD)
def test_every_gradient_on_a_mesh_is_transformers(imported, family):
    theirs, config = imported(family, **layout(context=2, tensor=2) | MORE.get(family, {}))
    found = first_step(config)
    expected = their_gradients(theirs, found["samples"], spec_of(config).model.architecture)
    assert_all_close(found["gradients"], expected, 1e-4)


@pytest.mark.parametrize("family", AWKWARD)
def test_its_export_is_the_model_that_it_imported(imported, tmp_path, family):
    theirs, config = imported(family, train_num_steps=0)
    run_job(config)
    folders = JobFolder.of(config).export, tmp_path / "base"
    assert_all_equal(*(load_file(each / "model.safetensors") for each in folders))
    assert torch.equal(load_hf(folders[0])(IDS).logits, load_hf(folders[1])(IDS).logits)
    assert relative_error(load_hf(folders[0])(IDS).logits, theirs(IDS).logits) < 1e-6


def test_a_routers_bias_moves_resumes_and_is_exported_in_float32(imported):
    settings = {"model": {"router_bias_rate": 0.001}, "export_dtype": "bf16", "train_num_steps": 2}
    theirs, config = imported("glm4_moe", **settings, **layout(shard=2, expert=2))
    run_job(config)
    run_job(config.changed(train_num_steps=3, **layout()))
    name, job = "model.layers.1.mlp.gate.e_score_correction_bias", JobFolder.of(config)
    found = load_file(job.export / "model.safetensors")[name]
    assert torch.equal(
        found, checkpoint_tensors(job.checkpoint(3))["model.layers.1.moe.router.bias"]
    )
    assert (found - theirs.get_buffer(name)).abs().max().item() == pytest.approx(0.003, abs=1e-6)


@pytest.mark.parametrize(
    ("family", "spare", "foreign"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight", "model.layers.4.eh_proj.weight"),
        ("gemma4", "model.layers.4.self_attn.k_proj.weight", "model.layers.1.mlp.extra.weight"),
    ],
)
def test_the_published_files_spare_tensors_are_let_in(imported, tmp_path, family, spare, foreign):
    config, path = imported(family)[1], tmp_path / "base/model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    save_file(weights | {spare: torch.ones(2)}, path)
    assert spec_of(config).start.hf_weights
    save_file(weights | {foreign: torch.ones(2)}, path)
    with pytest.raises(UserError, match=f"no place for {foreign}"):
        spec_of(config)


def test_gemma_4s_text_model_is_taken_from_a_multimodal_one(imported, tmp_path):
    theirs, config = imported("gemma4_moe", train_num_steps=0)
    path = tmp_path / "base/model.safetensors"
    weights = {
        x.replace("model.", "model.language_model."): y.clone() for x, y in load_file(path).items()
    }
    others = ["vision_tower.a", "audio_tower.a", "embed_vision.a", "embed_audio.a"]
    save_file(weights | {f"model.{name}": torch.ones(2) for name in others}, path)
    text = json.loads(path.with_name("config.json").read_text())
    del text["per_layer_config"]  # As it was published.
    text |= {"pad_token_id": 0, "global_head_dim": 32, "num_global_key_value_heads": 1}
    path.with_name("config.json").write_text(
        json.dumps({"model_type": "gemma4", "text_config": text})
    )
    run_job(config)
    export = JobFolder.of(config).export
    assert_all_equal(load_file(export / "model.safetensors"), load_file(path))
    loaded = transformers.Gemma4ForConditionalGeneration.from_pretrained(export)
    assert relative_error(loaded(IDS).logits, theirs(IDS).logits) < 1e-5


def test_yarn_from_a_later_stage_on_is_declared_by_the_export(tiny, toy):
    longer = {"seq_len": 96, "model": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}}
    sizes = {"max_position_embeddings": 48, "rope_theta": 100}
    stages, held_out = [{"from_step": 3, **longer}], {"eval_dirs": [toy / "held-out"]}
    config = tiny(model=sizes, stages=stages, dataset=held_out, export_dtype="fp32")
    last, job = run_job(config)[-1], JobFolder.of(config)
    theirs = load_hf(job.export)
    rope = theirs.config.rope_parameters
    assert (rope["rope_type"], rope["original_max_position_embeddings"]) == ("yarn", 48)
    assert theirs.config.max_position_embeddings == 192
    ids = torch.tensor(spec_of(config).held_out[0].tokens).long()
    pairs = zip(ids[:-1].split(96), ids[1:].split(96), strict=True)
    nats = sum(F.cross_entropy(theirs(x[None]).logits[0], y, reduction="sum") for x, y in pairs)
    assert last["eval/held-out/loss"] == pytest.approx(nats.item() / (len(ids) - 1), rel=1e-5)


def test_a_larger_factor_keeps_the_rest_of_a_models_yarn():
    def scaling(model_name, flavor, **own):
        model = {"rope_scaling": {"rope_type": "yarn", **own}} if own else {}
        config = Config(model_name=model_name, flavor=flavor, model=model)
        return resolve_architecture(config, 1).rope_scaling

    for model in ("olmo3", "7B"), ("deepseek_v3", "671B"):
        assert scaling(*model, factor=64) == scaling(*model).changed(factor=64)
    assert scaling("olmo3", "7B", factor=2, beta_fast=8).beta_fast == 8


@pytest.mark.parametrize("kind", ["type", "rope_type"])
def test_two_tables_of_rope_are_refused_if_they_disagree(tiny, tmp_path, kind):
    hf_model("qwen2").save_pretrained(tmp_path)
    table = json.loads((path := tmp_path / "config.json").read_text())
    table["rope_parameters"] = {"rope_type": "linear", "factor": 3, "rope_theta": 100}
    path.write_text(json.dumps(table | {"rope_scaling": {kind: "linear", "factor": 3}}))
    assert spec_of(tiny(None, forced_load_path=tmp_path)).model.architecture.rope_theta == 100
    path.write_text(json.dumps(table | {"rope_scaling": {kind: "yarn", "factor": 3}}))
    with pytest.raises(UserError, match="rope_parameters and its rope_scaling disagree"):
        spec_of(tiny(None, forced_load_path=tmp_path))


def test_a_tokenizer_that_transformers_would_change_for_qwen2_gets_a_warning(tiny, tmp_path):
    def warnings(**settings):
        return spec_of(tiny(None, model_name="qwen2", flavor="debugmodel", **settings)).warnings

    train_tokenizer(["12,345.6 the cat"] * 9, 290, tmp_path / "digits")
    assert any("not AutoTokenizer" in x for x in warnings(tokenizer_name=tmp_path / "digits"))
    transformers.Qwen2Tokenizer.from_pretrained(tmp_path / "digits").save_pretrained(
        tmp_path / "own"
    )
    assert not warnings(tokenizer_name=tmp_path / "own")
