"""Each family's adapter, loaded by PEFT, against the merged model in transformers."""

import json
import warnings

import peft
import pytest
import torch
import transformers

from maester.hf.peft import export_adapter
from maester.job.folder import JobFolder
from tests.support.chats import INPUTS
from tests.support.compare import relative_error
from tests.support.jobs import run_job
from tests.support.oracle import FAMILIES, hf_config, hf_model, load_hf, model_with_keys, randomized

IDS = torch.randint(300, (2, 30), generator=torch.Generator().manual_seed(0))
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.05}}]
WITH_EXPERTS = ["qwen3_moe", "deepseek_v3", "glm4_moe", "gemma4_moe", "gpt_oss"]


def assert_peft_gives_the_merged_logits(tiny, tmp_path, model, **lora):
    model.save_pretrained(base := tmp_path / "base")
    settings = {"train_num_steps": 1, "warmup_steps": 0, "global_batch_size": 1}
    settings |= {"optimizer_groups": ADAMW, "export_dtype": "float32"}
    lora = {"r": 2, "alpha": 6, "dropout": 0.1} | lora
    run_job(config := tiny(None, forced_load_path=base, lora=lora, **settings))
    job = JobFolder.of(config)
    export_adapter(job.checkpoint(1), tmp_path / "adapter", "float32")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = peft.PeftModel.from_pretrained(load_hf(base), tmp_path / "adapter")
    assert not [each.message for each in caught if "missing adapter keys" in str(each.message)]
    merged, before = load_hf(job.export)(IDS).logits, load_hf(base)(IDS).logits
    assert relative_error(adapted(IDS).logits, merged) < 1e-4
    assert relative_error(before, merged) > 3e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_targets(tiny, tmp_path, family):
    assert_peft_gives_the_merged_logits(tiny, tmp_path, hf_model(family))


def test_a_shared_expert_beside_many_routed_ones(tiny, tmp_path):
    keys = json.loads((INPUTS / "shared_expert_config.json").read_text())
    assert_peft_gives_the_merged_logits(tiny, tmp_path, model_with_keys(**keys))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, ["experts", "o_proj"]) for family in WITH_EXPERTS),
        ("deepseek_v3", ["experts", "down_proj", "gate_proj"]),
        ("glm4_moe", ["experts.up_proj", "layers.1.mlp.shared_experts.up_proj"]),
        ("qwen3_moe", ["experts.down_proj"]),
        ("gemma4_moe", ["experts.gate_proj", "experts.down_proj"]),
    ],
)
def test_targets_among_the_experts(tiny, tmp_path, family, targets):
    assert_peft_gives_the_merged_logits(tiny, tmp_path, hf_model(family), target_modules=targets)


@pytest.mark.parametrize("family", ["gemma4", "glm4_moe"])
def test_trained_rows(tiny, tmp_path, family):
    rows = list(range(250, 300))
    assert_peft_gives_the_merged_logits(tiny, tmp_path, hf_model(family), trained_tokens=rows)


@pytest.mark.parametrize("targets", [["experts"], ["experts", "q_proj", "down_proj"]])
def test_the_experts_of_a_multimodal_gemma_4(tiny, tmp_path, targets):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
    both = transformers.Gemma4Config(text_config=hf_config("gemma4_moe"), vision_config=vision)
    both.text_config.pad_token_id = 0
    model = randomized(transformers.Gemma4ForConditionalGeneration(both))
    assert_peft_gives_the_merged_logits(tiny, tmp_path, model, target_modules=targets)
