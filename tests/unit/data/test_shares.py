"""Sources' shares: by their sizes, and within `max_epochs`."""

import json
import random
import re
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from maester.data.dataset import Position
from maester.data.text.shares import capped
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.resolve.data import data_spec_of, open_dataset
from tests.support.commands import printed
from tests.support.corpora import as_if_large, corpus_of, read, rows, write
from tests.support.jobs import metrics_of, run_job, spec_of


@pytest.fixture
def uneven(tiny, toy, tmp_path):
    """A config maker for a large and a small source, and their tokens."""
    chance, tokenizer = random.Random(0), Tokenizer.from_file(str(toy / "tokenizer/tokenizer.json"))
    paths, sizes = [tmp_path / "large.jsonl", tmp_path / "small.jsonl"], []
    for path, count in zip(paths, (600, 60), strict=True):
        texts = [" ".join(chance.choices(["cat", "dog", "seven"], k=9)) for _ in range(count)]
        path.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
        sizes.append(sum(len(tokenizer.encode(x, add_special_tokens=False)) + 2 for x in texts))

    def config(dataset=None, **settings):
        return tiny(dataset={"data_dirs": paths} | (dataset or {}), **settings)

    return config, np.array(sizes)


def epochs_read(config, sizes):
    spec = spec_of(config)
    with closing(spec.data.batches(Position(), 8)) as batches:
        sources = [each.sources for each in islice(batches, spec.last_step)]
    return np.bincount(np.concatenate(sources).ravel()) / sizes


def test_an_epoch_reads_each_source_once(uneven):
    config, sizes = uneven
    found = epochs_read(config(num_epochs=1, train_num_steps=None), sizes)
    assert found == pytest.approx([1, 1], rel=0.15)


def test_the_job_says_each_source_s_epochs(uneven):
    config, sizes = uneven
    lines = spec_of(config({"dataset_weights": [1, 1]})).data.summary(4 * sizes[1])
    assert lines[1].endswith(": 50.0% of the tokens, about 2.00 epochs in the steps to come")


@pytest.mark.parametrize("most", [2, 2.0, "9,2"])
def test_max_epochs_caps_a_share_and_the_others_take_the_rest(uneven, most):
    config, sizes = uneven
    dataset = {"dataset_weights": [1, 1], "max_epochs": most}
    found = epochs_read(config(dataset, train_num_steps=25), sizes)
    assert found == pytest.approx([(25 * 8 * 48 - 2 * sizes[1]) / sizes[0], 2], rel=0.1)


def test_what_max_epochs_cannot_keep_is_refused(uneven):
    config, _ = uneven
    dataset = {"dataset_weights": [1, 1], "max_epochs": [9, 1]}
    with pytest.raises(UserError, match="Shorten the run, add data, or raise"):
        spec_of(config(dataset, train_num_steps=10_000))
    with pytest.raises(UserError, match="cannot count over stages"):
        spec_of(config(dataset, stages=[{"from_step": 3, "seq_len": 16}]))
    run_job(config(dataset, train_num_steps=8))
    assert spec_of(config(dataset, train_num_steps=8)).is_done
    with pytest.raises(UserError, match=r"small.jsonl, and the rest of the run would take it past"):
        spec_of(config(dataset, train_num_steps=16))


def test_a_resume_keeps_the_shares(uneven):
    config, _ = uneven
    constant = {"scheduler": "linear_warmup_constant"}
    run_job(whole := config(job_name="whole", **constant))
    run_job(config(train_num_steps=3, **constant))
    run_job(resumed := config(**constant))
    assert [x["loss"] for x in metrics_of(resumed)] == [x["loss"] for x in metrics_of(whole)]


def test_a_position_that_began_with_equal_shares_keeps_them(uneven):
    config, sizes = uneven
    data = spec_of(config()).data
    spec, saved = data_spec_of(config(), data.tokenizer, 305, 8), data.save(Position())
    assert open_dataset(spec, saved, 1)[0].corpus.weights == sizes.tolist()
    del saved["shares_follow_sizes"]
    for _ in range(2):
        again = open_dataset(spec, saved, 1)[0]
        assert again.corpus.weights == [1, 1]
        saved = again.save(Position())


@given(st.lists(st.tuples(st.floats(0.01, 100), st.floats(0.01, 1)), min_size=1, max_size=6))
def test_capped_shares_are_the_weights_at_one_scale(pairs):
    weights, caps = map(np.array, zip(*pairs, (1, 1), strict=True))
    low, high = 0, 1e3
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if np.minimum(middle * weights, caps).sum() < 1 else (low, middle)
        )
    assert capped(weights, caps) == pytest.approx(np.minimum(high * weights, caps))


def test_a_history_with_equal_shares_is_replayed_so(uneven):
    config, _ = uneven
    run_job(equal := config({"dataset_weights": [1, 1]}, enable_checkpoint=False))
    expected = printed("data", "dump", (job := JobFolder.of(equal)).root)
    for path in (job.history, job.root / "config.json"):
        text = re.sub(r'"max_epochs": null,', "", path.read_text())
        path.write_text(re.sub(r'"dataset_weights": \[[^]]*\]', '"dataset_weights": null', text))
    assert printed("data", "dump", job.root) == expected


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz"])
def test_a_job_that_began_without_runs_goes_on_without(tiny, tmp_path, tokenizer, name):
    path = write(tmp_path / name, [[2 + n % 299] * 9 for n in range(900)], rows_in_a_group=50)
    write(tmp_path / f"b{name}", [[2 + n % 99] * 7 for n in range(900)], rows_in_a_group=50)
    spec = data_spec_of(tiny(dataset={"data_dirs": [path.parent]}), tokenizer, 305, 2)
    with as_if_large():
        new, _ = open_dataset(spec, {}, 1)
        saved = new.save(Position())
        assert saved.pop("in_runs")
        old, _ = open_dataset(spec, saved, 1)
        again, _ = open_dataset(spec, old.save(Position()), 1)
        expected = corpus_of([path.parent], tokenizer, 2, 48, seed=42, in_runs=False)
        found = [rows(read(x, 40)) for x in (expected, old.corpus, again.corpus, new.corpus)]
    assert [(each == found[0]).all() for each in found] == [True, True, True, False]
