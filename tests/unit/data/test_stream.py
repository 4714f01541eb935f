"""The order of the samples."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.process import BaseProcess
from unittest import mock

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

from benchmarks.corpora import dataset_of
from maester.data.dataset import Position
from maester.data.text.workers import NoWorker
from maester.errors import UserError
from maester.seeds import permutation, shuffled
from tests.support.corpora import as_if_large, corpus_of, read, rows, rules_of, write

LANES = 12

sources = st.fixed_dictionaries(
    {
        "suffix": st.sampled_from(["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "bin"]),
        "files": st.lists(
            st.lists(st.integers(1, 60), min_size=1, max_size=30), min_size=1, max_size=4
        ),
    }
)
sizes = st.sampled_from([nullcontext, as_if_large, lambda: as_if_large(30)])


def write_source(folder, suffix, files):
    """Documents of those lengths. Each is one id repeated, and no two have the same."""
    documents = []
    for number, lengths in enumerate(files):
        own = [[2 + len(documents) + n] * length for n, length in enumerate(lengths)]
        write(folder / f"{number}.{suffix}", own)
        documents += own
    return documents


def through_json(corpus, position, into=None):
    saved = json.loads(json.dumps(dataset_of(corpus).save(position)))
    return dataset_of(into or corpus).restore(saved)


@pytest.fixture(scope="module")
def corpus(toy, tokenizer):
    return corpus_of([toy / "animals", toy / "numbers"], tokenizer, LANES, 40, [0.7, 0.3])


@given(st.integers(1, 500), st.integers(0, 2**63))
def test_the_shuffles_are_permutations(size, seed):
    assert sorted(shuffled(index, size, seed) for index in range(size)) == list(range(size))
    assert sorted(permutation(size, seed)) == list(range(size))


@given(
    corpora=st.lists(sources, min_size=1, max_size=2),
    size=sizes,
    batch=st.sampled_from([6, 12, 18]),
    legs=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(1, 6), st.integers(0, 4)),
        min_size=2,
        max_size=4,
    ),
)
def test_any_ranks_workers_and_stops_read_the_same_samples(
    tmp_path_factory, tokenizer, corpora, size, batch, legs
):
    folders = [tmp_path_factory.mktemp("source") for _ in corpora]
    for folder, source in zip(folders, corpora, strict=True):
        write_source(folder, **source)
    with (
        size(),
        mock.patch("maester.data.text.stream.Worker", NoWorker),
    ):  # Processes are slow to start.
        corpus, position = corpus_of(folders, tokenizer, 6), Position()
        unbroken = read(corpus, sum(steps for _, steps, _ in legs), size=batch)
        for ranks, steps, workers in legs:
            corpus = replace(corpus, rules=rules_of(num_data_workers=workers))
            expected, unbroken = unbroken[:steps], unbroken[steps:]
            found = [read(corpus, steps, position, batch, rank, ranks) for rank in range(ranks)]
            for rank, batches in enumerate(found):
                np.testing.assert_array_equal(rows(batches), rows(expected)[rank::ranks])
            position = through_json(corpus, Position.merged([x[-1].after for x in found]))[0]
            assert position == through_json(corpus, expected[-1].after)[0]


@given(source=sources, size=sizes, lanes=st.sampled_from([1, 3, 8]))
def test_in_an_epoch_each_token_is_a_target_once(tmp_path_factory, tokenizer, source, size, lanes):
    documents = write_source(folder := tmp_path_factory.mktemp("source"), **source)
    with size():
        # With one token a sample, each target comes with the slice that it is from.
        corpus = corpus_of([folder], tokenizer, lanes, seq_len=1)
        count, position = corpus.sources[0].epoch_slices, Position()
        epochs = [Counter(), Counter()]
        while True:
            batches = read(corpus, 200, position)
            for batch in batches:
                places = [batch.after.cursors[0, n].slice * lanes + n for n in range(lanes)]
                for place, label in zip(places, batch["labels"][:, 0], strict=True):
                    if place < 2 * count:
                        epochs[place // count][label] += 1
            if min(places) >= 2 * count:
                break
            position = batches[-1].after
    expected = Counter(token for document in documents for token in [*document, 1])
    for epoch in epochs:
        # A lane's very first token, a BOS, has nothing before it.
        assert len(documents) - lanes <= epoch.pop(0, 0) <= len(documents)
        assert epoch == expected


@pytest.mark.parametrize(
    ("suffix", "large", "lanes"), [("bin", False, 64), ("bin", True, 16), ("jsonl.gz", True, 32)]
)
def test_one_epochs_tokens_cover_nearly_all_documents(tmp_path, tokenizer, suffix, large, lanes):
    chance = np.random.default_rng(0)
    lengths = chance.lognormal(3, 0.7, 6000).astype(int) + 1
    documents = [
        [2 + n % 300, 2 + n // 300, *chance.integers(2, 300, length).tolist()]
        for n, length in enumerate(lengths)
    ]
    for n in range(6):
        write(tmp_path / f"{n}.{suffix}", documents[n::6])
    with as_if_large(500) if large else nullcontext():
        length = (lengths + 4).sum() // lanes
        samples = rows(read(corpus_of([tmp_path], tokenizer, lanes, length), 1))
    seen = {(row[at + 1], row[at + 2]) for row in samples for at in np.flatnonzero(row[:-2] == 0)}
    assert len(seen) > 0.97 * 6000


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_change_nothing(tmp_path, tokenizer, workers):
    write(tmp_path / "a.jsonl", [f"the cat {n} " * 50 for n in range(30_000)])
    corpus = corpus_of([tmp_path], tokenizer, 4)
    assert not corpus.sources[0].whole
    expected = read(corpus, 9, size=6)
    shared_out = replace(corpus, rules=rules_of(num_data_workers=workers))
    with mock.patch.object(
        BaseProcess, "start", autospec=True, side_effect=BaseProcess.start
    ) as go:
        found = read(shared_out, 6, expected[2].after, 6)
    assert go.call_count == min(workers, 4)
    np.testing.assert_array_equal(rows(found), rows(expected[3:]))
    assert [batch.after for batch in found] == [batch.after for batch in expected[3:]]


def test_each_epoch_and_each_seed_has_its_own_order(tmp_path, tokenizer, either_size):
    write(tmp_path / "a.bin", [[n] for n in range(2, 102)])
    corpus = corpus_of([tmp_path], tokenizer, 1, seq_len=300)
    orders = [row for seed in (1, 2) for row in rows(read(replace(corpus, seed=seed), 2))[:, 1::3]]
    assert all(sorted(order) == list(range(2, 102)) for order in orders)
    assert len({tuple(order) for order in orders}) == 4


@pytest.mark.parametrize(
    ("suffix", "files"), [("parquet", 1), ("jsonl", 1), ("bin", 1), ("parquet", 8), ("jsonl.gz", 8)]
)
def test_files_sorted_by_topic_are_mixed(tmp_path, tokenizer, either_size, suffix, files):
    documents = [[10 + n // 500] * 20 for n in range(4000)]
    for n in range(files):
        write(tmp_path / f"{n}.{suffix}", documents[n * 4000 // files :][: 4000 // files], 4000)
    with as_if_large(2000) if either_size == "large" else nullcontext():
        topics = rows(read(corpus_of([tmp_path], tokenizer, 64, seq_len=44), 4))
    shares = np.bincount(topics[topics > 1])[10:] / (topics > 1).sum()  # In an eighth of an epoch.
    assert len(shares) == 8 and shares.min() > 0.03 and shares.max() < 0.25


def test_labels_are_the_next_tokens_and_none_is_lost_between_samples(corpus):
    batches = read(replace(corpus, weights=[1, 0]), 5)
    inputs, labels = (np.hstack([b[name] for b in batches]) for name in ("input_ids", "labels"))
    np.testing.assert_array_equal(labels[:, :-1], inputs[:, 1:])


@pytest.mark.parametrize("masking", [False, True])
def test_documents_and_positions(corpus, masking):
    (batch,) = read(corpus, 1, masking=masking)
    starts = batch["input_ids"][:, 1:] == corpus.tokenizer.bos
    assert starts.any()
    np.testing.assert_array_equal(np.diff(batch["document_ids"]), starts)
    following = np.where(starts & masking, 0, batch["position_ids"][:, :-1] + 1)
    np.testing.assert_array_equal(batch["position_ids"][:, 1:], following)
    assert not batch["position_ids"][:, 0].any()


def test_shares_are_of_tokens_in_every_step_and_lane(tmp_path, tokenizer):
    write(tmp_path / "long.bin", [[5] * 1998] * 24)
    write(tmp_path / "short.bin", [[6] * 18] * 500)
    paths = [tmp_path / "long.bin", tmp_path / "short.bin"]
    corpus = corpus_of(paths, tokenizer, LANES, 50, [0.7, 0.3])
    batches = read(corpus, 100)
    short = (rows(batches) == 6).any(1).reshape(100, LANES)
    assert short.mean() == pytest.approx(0.3, rel=0.01)
    assert set(short.sum(1)) <= {3, 4}
    assert short.mean(0) == pytest.approx(0.3, abs=0.02)

    metrics = dataset_of(corpus).metrics(batches[-1].after, list)
    assert metrics["data/short/tokens"] == short.sum() * 50
    assert metrics["data/short/epochs"] == pytest.approx(short.sum() * 50 / 10_000, rel=0.01)
    assert metrics["data/long/epochs"] == pytest.approx((~short).sum() * 50 / 48_000, rel=0.01)


def test_each_source_goes_on_where_it_was_whatever_else_changes(tmp_path, tokenizer, either_size):
    a, b, c = (
        write(tmp_path / f"{n}.bin", [[n + k] * 3 for k in range(50)]) for n in (10, 100, 200)
    )
    expected = rows(read(corpus_of([a], tokenizer, 1), 60))
    before, position, found, warned = None, Position(), [], []
    for paths, weights, batch in [
        ([a, b], [1, 1], 2),
        ([c, b, a], [1, 1, 5], 3),
        ([b], [1], 1),
        ([a, b], [3, 1], 5),
    ]:
        corpus = corpus_of(paths, tokenizer, 1, weights=weights)
        position, warnings = through_json(before or corpus, position, corpus)
        batches = read(corpus, 5, position, batch)
        found += [row for row in rows(batches) if row.max() < 100]
        before, position, warned = corpus, batches[-1].after, [*warned, len(warnings)]
    assert len(found) > 25 and warned == [0, 1, 2, 0]
    np.testing.assert_array_equal(found, expected[: len(found)])


def test_files_that_changed_are_refused_unless_the_source_may_restart(
    tmp_path, tokenizer, either_size
):
    write(tmp_path / "a.jsonl", ["the cat"] * 9)
    before = corpus_of([tmp_path], tokenizer, 2)
    position = read(before, 3)[-1].after
    write(tmp_path / "b.jsonl", ["a dog"])
    with pytest.raises(UserError, match=f"{tmp_path} does not have the files.*restart_changed"):
        through_json(before, position, corpus_of([tmp_path], tokenizer, 2))
    after = corpus_of([tmp_path], tokenizer, 2, restart_changed_sources=True)
    position, (warning,) = through_json(before, position, after)
    assert (position.samples, position.cursors) == (6, {}) and "from its start" in warning
