"""What a source brings besides its weights, and what an export gives transformers and PEFT."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file, save_model

from maester.checkpoint import tensors
from maester.checkpoint.state import read_state
from maester.config.evaluation import EvaluationSettings
from maester.errors import UserError
from maester.hf.export import export_checkpoint
from maester.hf.peft import export_adapter
from maester.job.folder import JobFolder
from maester.resolve.weights import resolve_weights
from tests.support.chats import INPUTS, with_template
from tests.support.compare import relative_error
from tests.support.jobs import loaded_trainer, run_job, spec_of
from tests.support.oracle import hf_config, hf_model, load_hf, multimodal_gemma
from tests.support.ranks import run_ranks

IDS = torch.randint(300, (2, 30), generator=torch.Generator().manual_seed(0))
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01}}]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _logits(world, config):
    positions = torch.arange(IDS.size(1)).expand_as(IDS)
    model = loaded_trainer(world, config).model
    return model(IDS.to(world.device), positions.to(world.device), F.linear).detach().cpu()


def rewritten(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("untied", [False, True])
@pytest.mark.parametrize("how", ["embedding", "head", "both", "save_model", "without a head"])
def test_every_way_to_store_tied_weights(tiny, tmp_path, how, untied):
    (theirs := hf_model("gemma3")).save_pretrained(folder := tmp_path / "in")
    weights = {name: each.clone() for name, each in theirs.state_dict().items()}
    weights.pop({"embedding": HEAD, "head": EMBEDDING}.get(how), None)
    save_file(weights, folder / "model.safetensors")
    if how == "save_model":
        save_model(theirs, folder / "model.safetensors")
        rewritten(folder / "config.json", tie_word_embeddings=not untied)
    elif how == "without a head":
        theirs.model.save_pretrained(folder)
    config = tiny(None, model={"tie_embeddings": not untied}, forced_load_path=folder)
    assert relative_error(run_ranks(1, _logits, config)[0], theirs(IDS).logits) < 1e-4


def test_a_head_that_differs_in_one_row_is_not_tied(tiny, tmp_path):
    hf_model("gemma3").save_pretrained(tmp_path / "in")
    weights = load_file(path := tmp_path / "in/model.safetensors")
    weights[HEAD] = weights[EMBEDDING].clone()
    weights[HEAD][301] += 1
    save_file(weights, path)
    with pytest.raises(UserError, match="tie_embeddings = false"):
        spec_of(tiny(None, forced_load_path=tmp_path / "in"))


def test_stop_tokens_and_sampling_settings_outlast_the_source(tiny, toy, tmp_path):
    hf_model("llama3").save_pretrained(source := tmp_path / "in")
    rewritten(source / "config.json", **json.loads((INPUTS / "two_stops_config.json").read_text()))
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    rewritten(source / "generation_config.json", eos_token_id=[1, 3], **sampling)
    run_job(first := tiny(None, forced_load_path=source, train_num_steps=0))
    shutil.rmtree(source)
    run_job(first := first.changed(train_num_steps=1))
    job = JobFolder.of(first)
    run_job(fork := tiny(None, forced_load_path=job.root, job_name="fork", train_num_steps=0))
    for export in (job.export, JobFolder.of(fork).export):
        model = load_hf(export)
        assert model.config.eos_token_id == model.generation_config.eos_token_id == [1, 3]
        assert sampling.items() <= model.generation_config.to_dict().items()
        for name in ("config.json", "generation_config.json"):
            written = json.loads((export / name).read_text())
            assert written["transformers_version"] == transformers.__version__

    other = with_template(toy / "tokenizer", tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    swapped = {text: {3: 4, 4: 3}.get(i, i) for text, i in vocabulary.items()}
    rewritten(other / "tokenizer.json", model=content["model"] | {"vocab": swapped})
    for start in (job.root, job.export):
        own = {"tokenizer_name": other, "dataset": {"allow_tokenizer_mismatch": True}}
        spec = spec_of(tiny(None, forced_load_path=start, job_name="b", **own))
        assert spec.start.generation["eos_token_id"] == [1]
    asked = spec.config.changed(evaluation=EvaluationSettings(prompts=["a"]))
    evaluated = resolve_weights(asked, {}, 1, torch.device("cpu"))
    assert evaluated.start.generation["eos_token_id"] == [1]


@pytest.mark.parametrize("stored", [True, None], ids=["today", "version 1"])
def test_an_adapter_for_a_multimodal_gemma_acts_in_peft(tiny, tmp_path, stored):
    multimodal_gemma(hf_config("gemma3")).save_pretrained(source := tmp_path / "in")
    settings = {"lora": {"r": 2}, "optimizer_groups": ADAMW, "export_dtype": "float32"}
    run_job(config := tiny(None, forced_load_path=source, train_num_steps=2, **settings))
    job = JobFolder.of(config)
    assert read_state(job.checkpoint(2)).base_is_multimodal
    rewritten(job.checkpoint(2) / "state.json", base_is_multimodal=stored)
    export_adapter(job.checkpoint(2), tmp_path / "adapter", "float32")
    merged, before = load_hf(job.export)(IDS).logits, load_hf(source)(IDS).logits
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert (
        relative_error(adapted(IDS).logits, merged) < 1e-4 < 0.01 < relative_error(before, merged)
    )
    assert not [
        name for name, _ in adapted.named_parameters() if "vision" in name and "lora" in name
    ]


def test_an_export_reads_the_index_once(tiny, tmp_path):
    run_job(config := tiny(lora={"r": 2}, train_num_steps=0, model_weights_only=False))
    for export in (export_checkpoint, export_adapter):
        with mock.patch.object(tensors, "IndexedChunks", wraps=tensors.IndexedChunks) as reading:
            export(JobFolder.of(config).checkpoint(0), tmp_path / export.__name__, "bfloat16")
        assert reading.call_count == 1


@pytest.mark.parametrize(
    ("muon", "is_trained", "warns"),
    [(None, True, False), ({}, True, True), ({"lr": 2e-3}, True, False), (None, False, False)],
)
def test_trained_weights_with_muons_default_rate(tiny, tmp_path, muon, is_trained, warns):
    hf_model("llama3").save_pretrained(tmp_path / "in")
    group = {"opt_class": "maester.optimizers.Muon", "opt_cfg": muon, "include_names": ["_proj"]}
    groups = None if muon is None else [group, *ADAMW]
    start = {"family": None, "forced_load_path": tmp_path / "in"} if is_trained else {}
    warnings = spec_of(tiny(optimizer_groups=groups, **start)).warnings
    assert sum("Muon" in each and "0.02" in each for each in warnings) == warns
