"""A compiled bfloat16 step of DPO, in two blocks of a real model's width."""

import json
import random
from functools import partial

import pytest

from maester.cli import main
from tests.cuda.ahead_of_time import AMD, assert_all_fit
from tests.cuda.jobs import flags, on_text
from tests.support.chats import write_records
from tests.support.marks import slow

RECIPE = "llama3_8b"
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"fused": True}}]
DPO = {"objective": "dpo", "sft": {}, "model.n_layers": 2, "forced_load_path": "none"}
DPO |= {"train_batch_size": 1, "global_batch_size": 16, "dataset.num_data_workers": 1}


def write_long_answers(path):
    """The plan is for sequences whose tokens all have labels, and these have nearly that."""
    words = partial(random.Random(0).randint, 300, 1300)
    pairs = [
        {"prompt": "a", "chosen": "the " * words(), "rejected": "the " * words() + "end"}
        for _ in range(200)
    ]
    return write_records(path, pairs)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective_cfg": {"sft_weight": 0.1, "length_normalized": True}},
        slow({"lora": {}, "optimizer_groups": ADAMW}),
        slow({"tensor_parallel_degree": 2, "global_batch_size": 8}),
    ],
    ids=["whole", "lora", "tensor"],
)
def test_it_never_waits_and_takes_the_planned_memory(train, corpus, tmp_path, capsys, settings):
    data = {"dataset.data_dirs": [write_long_answers(tmp_path / "pairs.jsonl")]}
    settings = on_text(corpus) | DPO | data | settings
    outcome = train(RECIPE, settings, ranks=8)
    assert outcome.status == 0, outcome.output
    assert len(outcome.warnings) == 1 and "tunes random weights" in outcome.warnings[0]
    assert outcome.steps[1].matmuls and outcome.steps[1].host_waits == 0
    assert_all_fit(outcome.kernels, AMD)

    assert main(["plan", RECIPE, "--gpu=H100", "--gpus=8", "--json", *flags(settings)]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_memory_gib"]
    print(f"Planned {planned:.2f} GiB, took {outcome.peak_gib:.2f}\n{outcome.steps[1]}")
    assert planned == pytest.approx(outcome.peak_gib, rel=0.1)
