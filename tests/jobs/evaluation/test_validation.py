import contextlib
import io
import json
import math
import os
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_equal
from tests.support.corpora import write
from tests.support.jobs import (
    checkpoint_tensors,
    contents,
    layout,
    loaded_trainer,
    ranks_of,
    repeatable,
    run_job,
    spec_of,
    train_on,
)
from tests.support.live import before_call
from tests.support.oracle import load_hf
from tests.support.ranks import run_alone, run_ranks
from tests.support.tiny import tiny_config

TEXTS = [f"the cät sees {n} birds and sleeps" * (1 + n % 3) for n in range(17)]


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "pets" / "a.jsonl", TEXTS).parent


@pytest.fixture(scope="module")
def trained(toy, held_out, tmp_path_factory):
    dataset = {"eval_dirs": [held_out]}
    settings = {"label_smoothing": 0.1, "z_loss_weight": 0.01, "export_dtype": "float32"}
    config = tiny_config(toy, tmp_path_factory.mktemp("jobs"), "gemma3", dataset, **settings)
    return JobFolder.of(config), run_job(config)[-1]


def test_the_metrics_are_those_of_transformers(trained):
    job, metrics = trained
    model, tokenizer = load_hf(job.export), transformers.AutoTokenizer.from_pretrained(job.export)
    ids = torch.tensor([i for text in TEXTS for i in [*tokenizer(text).input_ids, 1]])
    nats = sum(
        F.cross_entropy(model(inputs[None]).logits[0], labels, reduction="sum").item()
        for inputs, labels in zip(ids[:-1].split(48), ids[1:].split(48), strict=True)
    )
    loss, bits = nats / (len(ids) - 1), nats / math.log(2) / len("".join(TEXTS).encode())
    found = [metrics[f"eval/pets/{name}"] for name in ("loss", "perplexity", "bits_per_byte")]
    assert found == pytest.approx([loss, math.exp(loss), bits], rel=1e-5)


def test_maester_eval_gives_them_again_without_the_training_data(trained, capsys, tmp_path):
    job, metrics = trained
    before = contents(job.root)
    assert run_alone(_evaluate, [str(job.root), "--dataset.data-dirs", "gone"]) == (
        0,
        {"weights": str(job.checkpoint(6)), "step": 6}
        | {key: pytest.approx(value) for key, value in metrics.items() if "eval/" in key},
    )
    held = {job.checkpoints: None}  # A mark there has kept retention off the checkpoint.
    assert contents(job.root) | held == before | held
    fresh = [str(job.root), "--dump-dir", str(tmp_path)]
    assert run_alone(_evaluate, fresh) == (2, None)
    _, found = run_alone(_evaluate, [*fresh, "--forced-load-path", str(job.export)])
    assert found["eval/pets/loss"] == pytest.approx(metrics["eval/pets/loss"])


def _evaluate(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["eval", *words]), json.loads(output.getvalue() or "null")


def _validate(world, config):
    return loaded_trainer(world, config).validator.run()


@pytest.fixture(scope="module")
def on_one_rank(toy, trained, held_out, tmp_path_factory):
    """Gives the settings with which every layout validates, and one rank's metrics."""
    shared = {
        "forced_load_path": trained[0].root,
        "document_masking": True,
        "eval_num_batches": 1,
        "dataset": {"eval_dirs": [held_out]},
    }
    config = tiny_config(toy, tmp_path_factory.mktemp("jobs"), None, **shared)
    return shared, run_ranks(1, _validate, config)[0]


@pytest.mark.parametrize(
    "settings",
    [
        layout(shard=4) | {"train_batch_size": 2},
        layout(shard=2, context=2, tensor=2),
        layout(replicate=2, tensor=2) | {"enable_loss_parallel": False, "loss_chunk_tokens": 7},
        layout(context=2)
        | {"compile": True, "compile_backend": "aot_eager", "ac_mode": "selective"},
    ],
    ids=["shard", "all", "replicate", "compiled"],
)
def test_every_layout_gives_the_same(tiny, on_one_rank, settings):
    shared, expected = on_one_rank
    config = tiny(None, **shared, **settings)
    for found in run_ranks(ranks_of(config), _validate, config):
        assert found == pytest.approx(expected, rel=1e-5)


def test_starting_weights_are_validated_and_the_change_is_shown(tiny, trained, held_out, tmp_path):
    make = partial(tiny, None, {"eval_dirs": [held_out]}, forced_load_path=trained[0].root)
    run_job(make(train_num_steps=1))
    first, *_, last = run_job(config := make(train_num_steps=2))
    before = trained[1]["eval/pets/loss"]
    assert (first["step"], first["eval/pets/loss"]) == (0, pytest.approx(before, rel=1e-6))
    change = f"{last['eval/pets/loss']:.4f} ({last['eval/pets/loss'] / before - 1:+.1%} since the"
    job = JobFolder.of(config)
    assert change in job.log(0).read_text().partition("step 2/2")[2]
    assert main(["report", str(job.root), "--out", str(tmp_path / "report.html")]) == 0
    assert change in (tmp_path / "report.html").read_text()


def _stop_in_a_validation(world, config):
    passes = []

    def count():
        passes.append(1)
        if len(passes) == 2 and world.rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    before_call("maester.evaluation.validation:shard_batch", 0, count)
    train_on(world, config)
    return len(passes)


@pytest.mark.parametrize("interval", [2, None], ids=["midway", "at the end"])
def test_a_stop_does_not_wait_for_a_validation_which_is_made_up(tiny, held_out, interval):
    make = partial(
        tiny, dataset={"eval_dirs": [held_out]}, eval_interval=interval, train_num_steps=3
    )
    expected = run_job(make(job_name="unbroken", **layout(shard=2)))
    config = make(**layout(shard=2))
    assert spec_of(config).held_out[0].sequences() > 2 * 2
    assert run_ranks(2, _stop_in_a_validation, config) == [2, 2]
    status = JobFolder.of(config).read_status()
    assert (status["state"], status["step"]) == ("stopped", interval or 3)
    found = run_job(config)
    assert [x.get("eval/pets/loss") for x in found] == [x.get("eval/pets/loss") for x in expected]
    assert JobFolder.of(config).read_status()["state"] == "finished"


def test_it_has_no_effect_on_training(tiny, held_out):
    settings = layout(shard=2) | {"train_batch_size": 2, "mixed_precision_param": "bfloat16"}
    expected = run_job(without := tiny(job_name="without", **settings))
    config = tiny(dataset={"eval_dirs": [held_out]}, eval_interval=4, log_freq=3, **settings)
    found = run_job(config)
    assert repeatable(found) == [repeatable(expected)[step - 1] for step in (1, 3, 4, 6)]
    assert [line["step"] for line in found if "eval/pets/loss" in line] == [4, 6]
    assert_all_equal(
        *(checkpoint_tensors(JobFolder.of(x).checkpoint(6)) for x in (config, without))
    )


@pytest.mark.parametrize("small", [2**24, 0], ids=["small", "large"])
def test_a_part_of_a_source_is_a_fair_draw_with_its_own_bytes(tiny, tmp_path, monkeypatch, small):
    monkeypatch.setattr("maester.data.text.scan.SMALL_BYTES", small)
    path = write(tmp_path / "sorted.jsonl", ["the cät"] * 5000 + ["one plus two"] * 5000)
    spec = spec_of(tiny(dataset={"eval_dirs": [path]}, eval_num_batches=3))
    (found,) = spec.held_out
    text = spec.data.tokenizer.backend.decode(found.tokens.tolist())
    assert (found.labels, found.text_bytes) == (3 * 8 * 48, len(text.encode()))
    (whole,) = spec_of(tiny(dataset={"eval_dirs": [path]})).held_out
    assert whole.is_complete and whole.text_bytes == 5000 * (8 + 12)
    assert 0.5 < text.count("cät") / text.count("plus") < 2


def test_a_validation_source_that_does_not_exist(tiny):
    with pytest.raises(UserError, match=r"dataset\.eval_dirs: .*gone does not exist"):
        spec_of(tiny(dataset={"eval_dirs": ["gone"]}))
