"""Weights in and out, with transformers as the judge."""

import json
import os
from contextlib import closing
from pydoc_data.topics import topics
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from maester.checkpoint.state import StoredWeights
from maester.config import Config
from maester.data.text.stream import BatchStream
from maester.errors import UserError
from maester.hf import export as hf_export
from maester.hf.weights import HfWeights
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_equal, relative_error
from tests.support.jobs import (
    column,
    layout,
    loaded_trainer,
    run_job,
    spec_of,
    whole,
)
from tests.support.oracle import (
    SMOLLM2,
    by_our_names,
    downloaded,
    hf_config,
    hf_model,
    load_hf,
    multimodal_gemma,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import SIZES

every_family = pytest.mark.parametrize("family", ["llama3", "gemma3"])
IDS = torch.randint(300, (2, 90), generator=torch.Generator().manual_seed(0))


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@every_family
def test_import_then_export_changes_no_bit(tiny, tmp_path, family):
    hf_model(family).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="40KB")
    config = tiny(
        None, forced_load_path=tmp_path / "in", train_num_steps=0, **layout(shard=2, tensor=2)
    )
    run_job(config)
    job = JobFolder.of(config)
    hf_export.export_checkpoint(job.checkpoint(0), tmp_path / "out", "bfloat16", shard_bytes=40_000)

    assert len(list((tmp_path / "out").glob("model-0000?-of-0000?.safetensors"))) > 2
    for folder in (job.export, tmp_path / "out"):
        assert_all_equal(stored(folder), stored(tmp_path / "in"))
        assert torch.equal(load_hf(folder)(IDS).logits, load_hf(tmp_path / "in")(IDS).logits)


def _logits(world, config):
    positions = torch.arange(IDS.size(1)).expand_as(IDS)
    model = loaded_trainer(world, config).model
    return model(IDS.to(world.device), positions.to(world.device), F.linear).detach().cpu()


@every_family
def test_transformers_gets_the_trained_models_logits_and_tokens(tiny, family):
    scaling = {"rope_type": "linear", "factor": 4}
    config = tiny(family, model={"rope_scaling": scaling, "rope_theta": 300}, export_dtype="fp32")
    run_job(config)
    export = JobFolder.of(config).export
    assert relative_error(load_hf(export)(IDS).logits, run_ranks(1, _logits, config)[0]) < 1e-5

    # transformers 4 reads only these keys, and would ignore `rope_parameters`.
    written = json.loads((export / "config.json").read_text())
    assert (written["rope_theta"], written["rope_scaling"]) == (300, scaling)
    assert "rope_parameters" not in written

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    generation = transformers.GenerationConfig.from_pretrained(export)
    expected = spec_of(config).data.tokenizer.encode(["the cat sees"])[0].tolist()
    assert [*tokenizer("the cat sees").input_ids, generation.eos_token_id] == expected


def test_a_flavor_does_not_change_what_the_starting_weights_compute(tiny, tmp_path):
    (theirs := hf_model("llama3")).save_pretrained(tmp_path / "in")
    alone = spec_of(tiny(None, forced_load_path=tmp_path / "in")).model.architecture
    shapes = alone.model_dump(include=set(SIZES) | {"n_kv_heads"})
    config = tiny("llama3", model=shapes, forced_load_path=tmp_path / "in")
    assert spec_of(tiny("llama3")).model.architecture.rope_scaling != alone.rope_scaling
    assert relative_error(run_ranks(1, _logits, config)[0], theirs(IDS).logits) < 1e-4


def test_a_trained_head_is_not_lost_to_a_config_that_ties_it(tiny, tmp_path):
    (theirs := hf_model("llama3")).save_pretrained(tmp_path / "in")
    path = tmp_path / "in" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(UserError, match="tie_embeddings = false"):
        spec_of(tiny(None, forced_load_path=tmp_path / "in"))
    config = tiny(None, model={"tie_embeddings": False}, forced_load_path=tmp_path / "in")
    assert relative_error(run_ranks(1, _logits, config)[0], theirs(IDS).logits) < 1e-4


def _weights_and_elements_read(world, config):
    with mock.patch.object(HfWeights, "read", autospec=True, side_effect=HfWeights.read) as read:
        trainer = loaded_trainer(world, config)
    parts = [HfWeights.read(*call.args) for call in read.call_args_list]
    return whole(world, trainer.parameters), sum(part.numel() for part in parts)


@pytest.mark.parametrize("names", ["saved", "in memory"])
def test_the_text_model_of_a_multimodal_gemma(tiny, tmp_path, names):
    theirs = multimodal_gemma(hf_config("gemma3"))
    theirs.save_pretrained(tmp_path / "in")
    if names == "in memory":
        save_file(
            {k: v.clone() for k, v in theirs.state_dict().items()},
            tmp_path / "in" / "model.safetensors",
        )
    config = tiny(None, forced_load_path=tmp_path / "in")
    assert relative_error(run_ranks(1, _logits, config)[0], theirs(IDS).logits) < 1e-4


def test_each_rank_reads_only_its_part(tiny, tmp_path):
    theirs = hf_model("llama3")
    theirs.save_pretrained(tmp_path / "in")
    config = tiny(None, forced_load_path=tmp_path / "in", **layout(shard=4))
    weights, counts = zip(*run_ranks(4, _weights_and_elements_read, config), strict=True)
    assert_all_equal(weights[0], by_our_names(theirs, spec_of(config).model.architecture))
    assert sum(counts) == theirs.num_parameters()
    assert max(counts) < 0.26 * theirs.num_parameters()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "has no tensor model.norm.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), r"shape \(3,\)"),
        (lambda weights: weights.update({"model.norm.bias": torch.ones(3)}), "no place for"),
    ],
)
def test_weights_that_do_not_fit_their_config(tiny, tmp_path, damage, message):
    hf_model("llama3").save_pretrained(tmp_path / "in")
    weights = stored(tmp_path / "in")
    damage(weights)
    save_file({k: v.clone() for k, v in weights.items()}, tmp_path / "in" / "model.safetensors")
    with pytest.raises(UserError, match=message):
        spec_of(tiny(None, forced_load_path=tmp_path / "in"))


def test_starting_weights_allow_another_rope_but_not_another_shape(tiny, tmp_path):
    hf_model("llama3").save_pretrained(tmp_path / "in")
    longer = spec_of(tiny(None, forced_load_path=tmp_path / "in", model={"rope_theta": 1e6}))
    assert (longer.model.architecture.rope_theta, longer.model.architecture.dim) == (1e6, 48)
    with pytest.raises(UserError, match="dim is 40 here and 48 there"):
        spec_of(tiny("llama3", forced_load_path=tmp_path / "in"))


def test_an_export_holds_one_shard_and_destroys_nothing(tiny, tmp_path):
    theirs = hf_model("llama3")
    theirs.model.norm.weight.data[0] = 1e6
    theirs.save_pretrained(tmp_path / "in")
    config = tiny(None, forced_load_path=tmp_path / "in", train_num_steps=0)
    run_job(config)
    checkpoint = JobFolder.of(config).checkpoint(0)

    with mock.patch.object(
        StoredWeights, "load", autospec=True, side_effect=StoredWeights.load
    ) as load:
        hf_export.export_checkpoint(checkpoint, tmp_path / "out", "bfloat16", shard_bytes=40_000)
    assert (
        max(sum(t.nbytes for t in call.args[1].values()) for call in load.call_args_list) <= 40_000
    )
    with pytest.raises(UserError, match="not an empty folder"):
        hf_export.export_checkpoint(checkpoint, tmp_path / "out", "bfloat16")
    with pytest.raises(UserError, match=r"norm.weight .* not finite in torch.float16"):
        hf_export.export_checkpoint(checkpoint, tmp_path / "out", "float16", replace=True)
    assert sorted(os.listdir(tmp_path)) == ["in", "jobs", "out"]  # noqa: PTH208
    assert load_hf(tmp_path / "out", "auto").dtype == torch.bfloat16


def test_smollm2_by_name(tmp_path):
    original = downloaded(SMOLLM2)
    pq.write_table(
        pa.table({"text": [text[:2000] for text in topics.values()]}), tmp_path / "a.parquet"
    )
    settings = {
        "dump_dir": tmp_path,
        "forced_load_path": SMOLLM2,
        "dataset": {"data_dirs": [tmp_path / "a.parquet"]},
        "seq_len": 128,
        "train_batch_size": 1,
        "global_batch_size": 2,
        "log_freq": 1,
        "compile": False,
        "mixed_precision_param": "float32",
        **layout(shard=2),
    }
    untrained = Config(job_name="untrained", train_num_steps=0, **settings)
    run_job(untrained)
    assert_all_equal(stored(JobFolder.of(untrained).export), stored(original))

    adamw = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 5e-5, "fused": True}}]
    config = Config(job_name="trained", train_num_steps=3, optimizer_groups=adamw, **settings)
    spec = spec_of(config)
    with closing(BatchStream(spec.data.corpus, spec.position, 2, False)) as stream:
        batch = next(stream)

    def their_loss(folder):
        logits = load_hf(folder)(torch.from_numpy(batch["input_ids"])).logits
        return F.cross_entropy(
            logits.flatten(0, 1), torch.from_numpy(batch["labels"]).flatten()
        ).item()

    losses = column(run_job(config), "loss")
    assert losses[0] == pytest.approx(their_loss(original), rel=1e-5)
    assert max(losses) < 5
    assert their_loss(JobFolder.of(config).export) < losses[0] - 0.01

    text = topics["assert"]
    theirs = transformers.AutoTokenizer.from_pretrained(JobFolder.of(config).export)
    assert spec.data.tokenizer.encode([text])[0].tolist() == [*theirs(text).input_ids, 0]
