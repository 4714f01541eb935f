"""An export has all that its source had, under the same names, also once the source is gone."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from maester.checkpoint.store import damage_of
from maester.errors import UserError
from maester.hf.export import export_checkpoint
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_equal, relative_error
from tests.support.jobs import layout, run_job, spec_of, train_on
from tests.support.live import before_call
from tests.support.oracle import hf_config, hf_model, load_hf, multimodal_gemma, randomized
from tests.support.paths import FIXTURES
from tests.support.ranks import run_ranks

IDS = torch.randint(20, 300, (2, 30), generator=torch.Generator().manual_seed(0))


def stored(folder):
    files = folder.glob("model*.safetensors")
    return {key: x.clone() for path in files for key, x in load_file(path).items()}


def assert_same_bits(ours, theirs):
    assert {key: x.dtype for key, x in ours.items()} == {key: x.dtype for key, x in theirs.items()}
    assert_all_equal(ours, theirs)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, **keys):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | keys))


def exported(tiny, source, **settings):
    run_job(config := tiny(None, forced_load_path=source, train_num_steps=0, **settings))
    return JobFolder.of(config).export


def test_a_vision_tower_outlasts_training_the_source_and_the_job(tiny, tmp_path):
    theirs = multimodal_gemma(hf_config("gemma3")).bfloat16()
    theirs.config.image_token_index = 7
    theirs.save_pretrained(source := tmp_path / "in")
    (source / "preprocessor_config.json").write_text('{"size": 28}')
    before = stored(source)
    ids = torch.cat([torch.full((1, 4), 7), IDS[:1]], 1)
    inputs = {"input_ids": ids, "pixel_values": torch.rand(1, 3, 28, 28)}
    expected = load_hf(source)(**inputs).logits

    export = exported(tiny, source, **layout(shard=2))
    assert_same_bits(stored(export), before)
    assert torch.equal(load_hf(export)(**inputs).logits, expected)

    shutil.rmtree(source)
    job = JobFolder.of(first := tiny(None, forced_load_path=source, train_num_steps=1))
    run_job(first := first.changed(checkpoint_keep_last=1, checkpoint_mirror=str(tmp_path / "m")))
    assert not job.source.exists()
    shutil.rmtree(job.root)
    run_job(first.changed(train_num_steps=2))
    run_job(fork := tiny(None, forced_load_path=job.root, job_name="fork", train_num_steps=1))
    shutil.rmtree(job.root)
    checkpoint = shutil.move(JobFolder.of(fork).checkpoint(1), tmp_path / "alone")
    export_checkpoint(checkpoint, out := tmp_path / "out", "bfloat16", shard_bytes=30_000)
    after = stored(out)
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed
    assert all("language_model" in key for key in changed)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 28}'
    assert type(load_hf(out)) is transformers.Gemma3ForConditionalGeneration

    assert damage_of(checkpoint) is None
    _flip_a_bit(checkpoint / "source")
    assert damage_of(checkpoint, tensors=False) is None
    assert "source/00000.safetensors has a wrong checksum" in damage_of(checkpoint)


def _flip_a_bit(folder):
    content = bytearray((path := folder / "00000.safetensors").read_bytes())
    content[-1] ^= 1
    path.unlink()
    path.write_bytes(content)


def _train_with_a_damaged_copy(world, config):
    damage = partial(_flip_a_bit, JobFolder.of(config).source)
    before_call("maester.training.startup:run_stage", 0, damage)
    return train_on(world, config)


def test_a_stored_source_is_exported_and_its_damage_is_not_handed_on(tiny, tmp_path):
    """The fixture has an untrained multimodal Gemma, as the first format of `source/` keeps it."""
    fixture = shutil.copytree(FIXTURES / "source-1", tmp_path / "fixture")
    export_checkpoint(fixture / "step-0", tmp_path / "out", "bfloat16")
    assert_same_bits(stored(tmp_path / "out"), stored(fixture))
    assert type(load_hf(tmp_path / "out")) is transformers.Gemma3ForConditionalGeneration

    config = tiny(None, forced_load_path=fixture / "step-0", train_num_steps=1)
    with pytest.raises(UserError, match=r"was not saved.*00000\.safetensors has a wrong"):
        run_ranks(1, _train_with_a_damaged_copy, config)
    assert not JobFolder.of(config).saved_steps()


def test_the_text_model_of_a_type_that_no_family_lists(tiny, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    both = transformers.Mistral3Config(
        text_config=hf_config("mistral"), vision_config=vision, tie_word_embeddings=False
    )
    both.text_config.tie_word_embeddings = False
    theirs = randomized(transformers.Mistral3ForConditionalGeneration(both))
    theirs.save_pretrained(source := tmp_path / "in")
    export = exported(tiny, source, export_dtype="float32", model={"rope_theta": 50})
    assert_same_bits(stored(export), stored(source))
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(export)
    assert loaded.config.text_config.rope_parameters["rope_theta"] == 50
    assert loaded.config.vision_config.patch_size == 14

    rewrite(source, model_type="mine")
    with pytest.raises(UserError, match="model_type is 'mine'"):
        spec_of(tiny(None, forced_load_path=source, job_name="other"))


def test_blocks_for_more_tokens_keep_their_keys_their_types_and_their_code(tiny, tmp_path):
    hf_model("deepseek_v3").bfloat16().save_pretrained(source := tmp_path / "in")
    weights = stored(source)
    weights["model.norm.weight"] = weights["model.norm.weight"].float() + 1e-4
    weights["model.layers.3.eh_proj.weight"] = torch.randn(5, 3).half()
    weights["mtp.steps"] = torch.tensor(3)
    save_file(weights, source / "model.safetensors")
    (source / "modeling_mine.py").write_text("raise SystemExit(9)")
    rope = config_in(source)["rope_parameters"]
    rope["type"] = rope.pop("rope_type")
    keys = {"num_nextn_predict_layers": 1, "auto_map": {"AutoModel": "modeling_mine.Mine"}}
    rewrite(source, **keys, rope_parameters=None, rope_scaling=rope | {"mrope_section": [2, 2]})

    export = exported(tiny, source)
    assert_same_bits(stored(export), weights)
    written = config_in(export)
    assert keys.items() <= written.items()
    assert {"type": "yarn", "mrope_section": [2, 2]}.items() <= written["rope_scaling"].items()
    assert (export / "modeling_mine.py").read_text() == "raise SystemExit(9)"


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_moe"])
def test_experts_may_be_stored_in_the_form_that_is_not_their_familys(tiny, tmp_path, family):
    (theirs := hf_model(family)).save_pretrained(source := tmp_path / "in")
    usual = stored(source)
    in_memory = theirs.state_dict() if family == "qwen3_moe" else usual
    weights = {key: x.clone() for key, x in in_memory.items()}
    if family == "gemma4_moe":
        for key in [key for key in weights if ".experts." in key]:
            stem, _, kind = key.rpartition(".")
            names = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
            for number, expert in enumerate(weights.pop(key)):
                for name, matrix in zip(names, expert.chunk(len(names)), strict=True):
                    weights[f"{stem}.{number}.{name}_proj.weight"] = matrix.clone()
    assert weights.keys() != usual.keys()
    save_file(weights, source / "model.safetensors")
    export = exported(tiny, source, export_dtype="float32")
    assert_same_bits(stored(export), weights)

    # Without the record of its source, the same checkpoint is exported in the family's form.
    shutil.rmtree((checkpoint := export.parent / "checkpoints/step-0") / "source")
    export_checkpoint(checkpoint, tmp_path / "usual", "float32")
    assert_same_bits(stored(tmp_path / "usual"), usual)


@pytest.mark.parametrize("how", ["both", "save_model", "without a head", "untied"])
def test_tied_weights_keep_the_names_that_they_had(tiny, tmp_path, how):
    (theirs := hf_model("mistral")).save_pretrained(source := tmp_path / "in")
    both = {key: x.clone() for key, x in theirs.state_dict().items()}
    if how == "both":
        save_file(both, source / "model.safetensors")
    elif how == "save_model":
        save_model(theirs, source / "model.safetensors")
    else:
        theirs.model.save_pretrained(source)
    model = {"tie_embeddings": how != "untied"}
    export = exported(tiny, source, export_dtype="float32", model=model)
    assert_same_bits(stored(export), both if how == "untied" else stored(source))
    assert relative_error(load_hf(export)(IDS).logits, theirs(IDS).logits) < 1e-6
