"""transformers' own modules at their published widths."""

import json

import pytest

from maester.cli import main
from tests.cuda.jobs import flags, on_text
from tests.cuda.workloads import LLAMA_8B, through_transformers
from tests.support.marks import slow

SHORT = {"train_batch_size": 1, "global_batch_size": 8, "seq_len": 4096, "ac_mode": "none"}
SPARSE = {"model_type": "olmoe", "num_hidden_layers": 1}
WINDOWED = {"model_type": "cohere2", "num_hidden_layers": 1, "sliding_window": 1024}
HYBRID = {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1]}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (SPARSE, {"document_masking": True, "compile": False}),
        slow(SPARSE, {"ac_mode": "selective"}),
        slow(WINDOWED | {"vocab_size": 32_000}, {}),
        slow(HYBRID, {"document_masking": True, "compile": False}),
    ],
    ids=lambda each: each.get("model_type", ""),
)
def test_a_step_never_waits_for_the_card(train, config, settings):
    outcome = train("llama3_8b", SHORT | through_transformers(config) | settings, ranks=8)
    assert outcome.status == 0 and outcome.steps[1].matmuls, outcome.output
    assert "stays off" not in outcome.output and "ac_mode is" not in outcome.output
    assert outcome.steps[1].host_waits == 0


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [True, False])
def test_the_plan_is_near_the_peak(train, corpus, capsys, compiles):
    settings = SHORT | through_transformers(LLAMA_8B | {"num_hidden_layers": 8})
    settings |= {"seq_len": 8192, "compile": compiles}
    outcome = train("llama3_8b", settings, ranks=8)
    words = flags(settings | on_text(corpus))
    assert main(["plan", "llama3_8b", *words, "--gpu=H100", "--gpus=8", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_memory_gib"]
    assert planned == pytest.approx(outcome.peak_gib, rel=0.1)
