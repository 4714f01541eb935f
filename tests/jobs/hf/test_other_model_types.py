"""Models of a known class under a `model_type` of their own, as Kimi K2 is."""

import json
import shutil

import pytest
import torch

from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS
from tests.support.compare import relative_error
from tests.support.jobs import run_job, spec_of
from tests.support.oracle import hf_model, load_hf, model_with_keys

IDS = torch.randint(300, (2, 30), generator=torch.Generator().manual_seed(0))


def retype(folder, **keys):
    """Changes those keys of the folder's config, and returns what it had before."""
    before = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(before | keys))
    return before


def test_kimis_type_trains_and_outlasts_the_source(tiny, tmp_path):
    keys = json.loads((INPUTS / "other_type_config.json").read_text())
    own = {"model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 64}
    (theirs := model_with_keys(**keys | own)).save_pretrained(source := tmp_path / "in")
    retype(source, **keys)
    config = tiny(None, forced_load_path=source, train_num_steps=0, export_dtype="float32")
    assert any("'kimi_k2' is trained as deepseek_v3" in x for x in spec_of(config).warnings)
    run_job(config)
    job = JobFolder.of(config)
    assert retype(job.export, model_type="deepseek_v3")["model_type"] == "kimi_k2"
    assert relative_error(load_hf(job.export)(IDS).logits, theirs(IDS).logits) < 1e-6

    shutil.rmtree(source)
    run_job(job.saved_config().changed(train_num_steps=1, forced_load_path=None))
    assert retype(job.export)["model_type"] == "kimi_k2"
    fork = spec_of(tiny(None, forced_load_path=job.root, job_name="fork"))
    assert fork.model.architecture.hf_model_type == "kimi_k2"


def test_the_class_decides_only_if_the_type_means_nothing_else(tiny, tmp_path):
    hf_model("qwen3").save_pretrained(source := tmp_path / "in")
    retype(source, model_type="mine")
    model = spec_of(config := tiny(None, forced_load_path=source)).model.architecture
    assert (model.model_name, model.hf_model_type) == ("qwen3", "mine")
    retype(source, model_type="smollm3", pad_token_id=None)
    assert spec_of(config).model.architecture.model_name == "transformers"
    for model_type, name in {None: "Qwen3", "mine": "Mine"}.items():
        retype(source, model_type=model_type, architectures=[f"{name}ForCausalLM"])
        with pytest.raises(UserError, match=f"its model_type is {model_type!r}"):
            spec_of(config)
