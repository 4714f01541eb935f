"""Blocks of Gated DeltaNet at their published widths, with fla-core's kernels and without."""

import json
import sys

import pytest

from maester.cli import main
from tests.cuda.jobs import flags, on_text
from tests.support.marks import slow

NINE_B = {"model_name": "qwen3_5", "flavor": "9B", "model.vocab_size": 2048}
NINE_B |= {"global_batch_size": 8, "document_masking": True, "ac_mode": "none"}
NEXT = {"model_name": "qwen3_next", "flavor": "80B-A3B", "model.n_experts": 16}
ONE_OF_EACH = {"model.n_layers": 2, "model.options.full_attention_interval": 2}
SPLIT = {"tensor_parallel_degree": 2, "context_parallel_degree": 2, "global_batch_size": 2}
PLAIN = {"plain_kernels": ["delta_rule"]}


def assert_as_planned(outcome, settings, corpus, capsys):
    words = flags(settings | on_text(corpus))
    assert main(["plan", "llama3_8b", *words, "--gpu=H100", "--gpus=8", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_memory_gib"]
    print(f"Planned {planned:.2f} GiB, took {outcome.peak_gib:.2f}", outcome.steps[1])
    assert planned == pytest.approx(outcome.peak_gib, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"compile": False},
        slow({}),
        slow({"ac_mode": "selective"}),
        slow(PLAIN),
        slow(NEXT),
    ],
    ids=["eager", "compiled", "selective", "plain", "next"],
)
def test_real_blocks_never_wait_and_fit_their_plan(train, corpus, capsys, settings):
    settings = NINE_B | {"model.n_layers": 3} | settings
    outcome = train("llama3_8b", settings, ranks=8)
    outcome.output = outcome.output.replace("Warning: transformers 5 opens", "")
    outcome.assert_clean()
    assert any(each.is_flas for each in outcome.kernels) != ("plain_kernels" in settings)
    assert_as_planned(outcome, settings, corpus, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [SPLIT, {"enable_float8": True}, {"evaluation": {"prompts": ["def"], "max_new_tokens": 3}}],
    ids=["tensor and context", "float8", "generation"],
)
def test_with_other_features(train, settings):
    outcome = train("llama3_8b", NINE_B | ONE_OF_EACH | settings, ranks=8)
    outcome.output = outcome.output.replace("Warning: transformers 5 opens", "")
    outcome.assert_clean()


def _hide_fla():
    sys.modules["fla"] = None


def test_without_fla_a_job_says_how_to_get_it_and_trains(train):
    settings = NINE_B | {"model.n_layers": 1, "compile": False, "seq_len": 512}
    outcome = train("llama3_8b", settings, ranks=8, setup=_hide_fla)
    (warning,) = (line for line in outcome.warnings if "Gated DeltaNet" in line)
    assert "pip install 'fla-core" in warning
    assert outcome.status == 0 and outcome.steps[1].host_waits == 0, outcome.output
