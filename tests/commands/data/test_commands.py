"""`maester data inspect` and `data tokenize`, and a job's use of its data."""

import json
import math
import random
import re

import numpy as np
import pytest

from maester.cli import main
from maester.data.text import pretokenize
from maester.data.text.scan import scan_source
from maester.data.text.survey import survey
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.corpora import as_if_large, documents_of, rules_of, write
from tests.support.jobs import contents, layout, run_job, spec_of, train_on
from tests.support.live import write_config
from tests.support.ranks import run_ranks


def tokens_in(tokenizer, path):
    return sum(len(tokenizer.backend.encode(text).ids) + 1 for text in documents_of(path))


def dump(path, capsys, *words):
    capsys.readouterr()
    assert main(["data", "dump", str(path), *map(str, words)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_inspect_counts_a_small_source(tiny, toy, tmp_path, tokenizer, capsys):
    config = tiny(dataset={"dataset_weights": [3, 1], "eval_dirs": [toy / "held-out"]})
    assert main(["data", "inspect", str(write_config(config, tmp_path))]) == 0
    _, animals, _, held_out = capsys.readouterr().out.split("\n\n")
    tokens = tokens_in(tokenizer, toy / "animals")
    assert re.search(rf"documents +90\n.*\n +tokens +{tokens:,}\n +lengths +min", animals)
    assert f"{0.75 * 6 * 8 * 48 / tokens:.2f}, as 75.0%" in animals
    assert "(validation)" in held_out and "epochs" not in held_out


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "jsonl.gz", "arrow"])
def test_a_large_sources_size_is_estimated_well(tmp_path, tokenizer, suffix):
    chance, words = random.Random(0), ["the", "cat", "sees", "seven", "quetzals", "of", "Åland"]
    for n in range(5):
        texts = [
            " ".join(chance.choices(words, k=chance.randint(5, 60))) for _ in range(800 * (n + 1))
        ]
        write(tmp_path / f"{n}.{suffix}", texts, 300)
    tokens = tokens_in(tokenizer, tmp_path)
    with as_if_large(4000):
        found = survey(scan_source(str(tmp_path), rules_of(), 4), rules_of(), tokenizer)
    assert not found.is_exact
    assert (found.documents, found.tokens) == pytest.approx((12_000, tokens), rel=0.03)


def test_num_epochs(tiny, toy, tokenizer):
    tokens = tokens_in(tokenizer, toy / "animals")
    settings = {"train_num_steps": None, "dataset": {"dataset_weights": [1, 0]}}
    last = run_job(tiny(num_epochs=2, **settings))[-1]
    assert last["step"] == math.ceil(2 * tokens / (8 * 48))
    assert last["data/animals/tokens"] == last["tokens"]
    assert 2 - 0.1 < last["data/animals/epochs"] < 2 + 8 * 48 / tokens + 0.1

    more = spec_of(tiny(num_epochs=4, global_batch_size=4, **settings)).config.train_num_steps
    assert more == last["step"] + math.ceil((4 * tokens - last["tokens"]) / (4 * 48))
    assert spec_of(JobFolder.of(tiny()).saved_config()).config.train_num_steps == last["step"]
    with pytest.raises(UserError, match="both set"):
        spec_of(tiny(num_epochs=2))


def test_tokenized_data_has_the_same_documents_and_a_stop_loses_no_part(
    tiny, toy, tokenizer, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(pretokenize, "_SMALLEST_PART", 1000)
    path, out = write_config(tiny(), tmp_path), tmp_path / "tokens"
    command = ["data", "tokenize", str(path), str(out), "--workers", "2"]
    assert main(command) == 0
    as_tokens = ["--dataset.data-dirs", f"{out}/animals,{out}/numbers"]
    texts = documents_of(toy / "animals")
    written = [np.fromfile(each, "<u2") for each in sorted(out.glob("animals/*.bin"))]
    ids = [[*tokenizer.backend.encode(text).ids, 1] for text in texts]
    assert np.concatenate(written).tolist() == [each for document in ids for each in document]
    assert documents_of(out / "animals") == [each[1:-1] for each in ids]
    expected = dump(path, capsys, "--last-step", 30, *as_tokens)

    (out / "animals" / "part-000001.bin").unlink()
    assert main(["data", "dump", str(path), *as_tokens]) == 2
    assert "is not complete" in capsys.readouterr().err
    kept = contents(out / "animals" / "part-000000.bin")
    assert main(command) == 0
    assert contents(out / "animals" / "part-000000.bin") == kept
    assert dump(path, capsys, "--last-step", 30, *as_tokens) == expected

    other = json.loads((toy / "tokenizer" / "tokenizer.json").read_text())
    vocabulary = other["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "other.json").write_text(json.dumps(other))
    changed = ["--tokenizer-name", f"{tmp_path}/other.json", "--dataset.eos-token", "1"]
    for words, message in [
        (["data", "dump", str(path), *as_tokens, *changed], "made with another tokenizer"),
        (
            ["data", "dump", str(path), f"--dataset.data-dirs={out}/*/*.bin", *changed],
            "another tokenizer",
        ),
        ([*command, *changed], "holds other files"),
        ([*command[:3], f"{toy}/animals/tokens"], "is inside the source"),
    ]:
        assert main(words) == 2
        assert message in capsys.readouterr().err


def _samples_trained_on(world, config):
    from maester.training.trainer import Trainer

    step, seen = Trainer.compute_gradients, []
    Trainer.compute_gradients = lambda self, batch, *more: (
        seen.append(batch["input_ids"].tolist()) or step(self, batch, *more)
    )
    assert train_on(world, config) == 0
    return seen


def test_a_job_on_4_then_1_then_2_ranks_sees_the_samples_of_an_unbroken_one(tiny):
    (expected,) = run_ranks(1, _samples_trained_on, tiny(job_name="unbroken", train_num_steps=12))
    for ranks, steps in ((4, range(0, 3)), (1, range(3, 8)), (2, range(8, 12))):
        config = tiny(train_num_steps=steps.stop, **layout(shard=ranks))
        for rank, seen in enumerate(run_ranks(ranks, _samples_trained_on, config)):
            assert seen == [expected[step][rank::ranks] for step in steps]


def test_a_source_too_small_for_its_lanes_warns(tiny, tmp_path):
    dataset = {"data_dirs": [write(tmp_path / "book.txt", ["the cat sees a dog"] * 16)]}
    (warning,) = spec_of(tiny(dataset=dataset)).warnings
    assert "a step repeats samples" in warning
    assert not spec_of(tiny(dataset=dataset | {"text_documents": "paragraph"})).warnings
