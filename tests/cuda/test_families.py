"""A block of each family at its published width, and the kernels that only they use."""

import json

import pytest
import torch

from maester.cli import main
from maester.config import load_config
from tests.cuda.jobs import TRACED, flags, on_text, traced_operators
from tests.cuda.test_recipes import write_published_model
from tests.support.marks import slow

SHORT = {"train_batch_size": 1, "global_batch_size": 8, "seq_len": 4608, "ac_mode": "none"}
EAGER = {"compile": False}
SPARSE = {"n_dense_layers": 1, "n_layers": 2}
ONE_OF_EACH = {"n_layers": 2, "sliding_window_pattern": 2}


def only_fused_attention():
    torch.backends.cuda.enable_math_sdp(False)


def model(name, flavor, sizes):
    return SHORT | {"model_name": name, "flavor": flavor, "model": sizes}


@pytest.mark.parametrize(
    ("name", "flavor", "sizes", "settings"),
    [
        ("qwen2", "7B", {"n_layers": 1}, {"qk_clip_threshold": 100}),
        ("qwen3", "8B", {"n_layers": 1}, EAGER),
        ("mistral", "12B", {"n_layers": 1}, EAGER),
        ("olmo2", "32B", {"n_layers": 1}, EAGER | {"tensor_parallel_degree": 2}),
        ("olmo3", "7B", ONE_OF_EACH, EAGER | {"document_masking": True}),
        ("deepseek_v3", "671B", SPARSE | {"n_experts": 32}, {}),
        ("glm4_moe", "106B-A12B", SPARSE, EAGER),
        ("gemma4", "26B-A4B", ONE_OF_EACH, EAGER | {"document_masking": True}),
        (
            "gemma4",
            "E2B",
            ONE_OF_EACH | {"n_layers": 4, "options": {"num_kv_shared_layers": 2}},
            EAGER,
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_step(train, name, flavor, sizes, settings):
    settings = model(name, flavor, sizes) | settings
    outcome = train("llama3_8b", settings, ranks=8, setup=only_fused_attention)
    outcome.output = outcome.output.replace("Warning: transformers 5 opens", "")
    outcome.assert_clean()


@pytest.mark.parametrize(
    ("settings", "operator"),
    [
        (EAGER, "aten::_flash_attention_backward"),
        slow({"ac_mode": "selective", "document_masking": True}, "aten::_flash_attention_backward"),
        slow(EAGER | {"context_parallel_degree": 2, "tensor_parallel_degree": 2}, "flex_attention"),
    ],
    ids=["eager", "packed", "split"],
)
def test_gpt_oss_has_sinks_in_a_fused_kernel(train, tmp_path, settings, operator):
    settings = model("gpt_oss", "20B", {"n_layers": 2, "n_experts": 8}) | TRACED | settings
    outcome = train("llama3_8b", settings, ranks=8, setup=only_fused_attention)
    outcome.assert_clean()
    operators = list(filter(None, traced_operators(tmp_path)))
    assert any(operator in name for name in operators)
    assert "maester::group_sums" in operators and "maester::plain_attention" not in operators


def test_qlora_on_experts_with_muons_options(train):
    lora = {"target_modules": ["experts"], "load_in_4bit": True}
    settings = SHORT | EAGER | {"model.n_layers": 1, "model.n_experts": 8, "lora": lora}
    settings |= {"forced_load_path": "none"}
    options = {"cautious": True, "normuon_beta": 0.95}
    settings |= {f"optimizer_groups.0.opt_cfg.{name}": x for name, x in options.items()}
    settings |= {"expert_parallel_degree": 1, "model.router_bias_rate": 0}
    outcome = train("qwen3_30b_a3b", settings, ranks=8)
    assert outcome.status == 0 and outcome.steps[1].host_waits == 0, outcome.output


def test_distillation_fits_its_planned_memory(train, corpus, tmp_path, capsys):
    named = load_config("llama3_8b").changed(flavor="3B", forced_load_path="teacher")
    teacher = write_published_model(named, corpus, tmp_path / "teacher")
    settings = SHORT | {"flavor": "1B", "model.n_layers": 2, "distillation.teacher": teacher}
    settings |= {"distillation.weight": 0.5}
    outcome = train("llama3_8b", settings, ranks=8)
    outcome.assert_clean()
    words = flags(settings | on_text(corpus))
    assert main(["plan", "llama3_8b", *words, "--gpu=H100", "--gpus=8", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_memory_gib"]
    assert planned == pytest.approx(outcome.peak_gib, rel=0.1)
