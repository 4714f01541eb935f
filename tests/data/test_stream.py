import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice

import hypothesis.strategies as st
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given

from maester.config.settings import DatasetSettings
from maester.data.lanes import Corpus
from maester.data.source import scan_source
from maester.data.state import restore_position, save_position
from maester.data.stream import BatchStream, Position
from maester.data.tokenizer import load_tokenizer
from maester.seeds import shuffled

LANES = 12


@pytest.fixture(scope="module")
def corpus(toy):
    sources = [scan_source(str(toy / name), "text", LANES) for name in ("animals", "numbers")]
    tokenizer = load_tokenizer(str(toy / "tokenizer"), DatasetSettings())
    return Corpus(sources, [0.7, 0.3], tokenizer, LANES, seq_len=40, seed=3)


def read(corpus, steps, start=None, size=LANES, rank=0, ranks=1, masking=False, **settings):
    settings = DatasetSettings(**{"num_data_workers": 0} | settings)
    stream = BatchStream(corpus, settings, start or Position(), size, masking, rank, ranks)
    with closing(stream):
        return list(islice(stream, steps))


def rows(batches):
    return np.concatenate([batch.input_ids for batch in batches])


@given(st.integers(1, 500), st.integers(0, 2**63))
def test_shuffled_is_a_permutation(size, seed):
    assert sorted(shuffled(index, size, seed) for index in range(size)) == list(range(size))


@given(
    before=st.sampled_from([1, 2, 3, 6]),
    after=st.sampled_from([1, 2, 3, 6]),
    stop=st.integers(1, 14),
    size=st.sampled_from([6, 12, 18]),
)
def test_any_ranks_before_and_after_any_stop_read_the_same_samples(
    corpus, before, after, stop, size
):
    expected = rows(read(corpus, 15, size=size))
    first = [read(corpus, stop, None, size, rank, before) for rank in range(before)]
    saved = json.dumps(save_position(corpus, Position.merged([each[-1].after for each in first])))
    start = restore_position(corpus, json.loads(saved))
    second = [read(corpus, 15 - stop, start, size, rank, after) for rank in range(after)]
    for rank, batches in enumerate(first):
        np.testing.assert_array_equal(rows(batches), expected[: stop * size][rank::before])
    for rank, batches in enumerate(second):
        np.testing.assert_array_equal(rows(batches), expected[stop * size :][rank::after])


@pytest.mark.parametrize(
    "settings", [{"num_data_workers": 3}, {"cache_row_groups": False}], ids=str
)
def test_workers_and_cache_change_nothing(corpus, settings):
    expected, found = read(corpus, 9, size=8), read(corpus, 9, size=8, **settings)
    np.testing.assert_array_equal(rows(found), rows(expected))
    assert [batch.after for batch in found] == [batch.after for batch in expected]


def test_an_epoch_has_every_document_once_and_whole_in_a_new_order(corpus, toy):
    texts = pq.read_table(toy / "animals")["text"].to_pylist()
    one_lane = replace(corpus, sources=corpus.sources[:1], weights=[1], lanes=1)
    text = corpus.tokenizer.decode(rows(read(one_lane, 200, size=1)).flatten().tolist())
    documents = text.removeprefix("<bos>").split("<eos><bos>")
    first, second = documents[:90], documents[90:180]
    assert Counter(first) == Counter(second) == Counter(texts)
    assert texts != first != second


def test_lanes_share_out_an_epoch(corpus, toy):
    source = corpus.sources[0]
    assert source.slice_count == 90  # One document each, so an epoch is 15 for each of 6 lanes.
    samples = rows(read(replace(corpus, sources=[source], weights=[1], lanes=6), 20, size=6))
    lanes = [corpus.tokenizer.decode(samples[lane::6].flatten().tolist()) for lane in range(6)]
    seen = [text for lane in lanes for text in lane.removeprefix("<bos>").split("<eos><bos>")[:15]]
    assert Counter(seen) == Counter(pq.read_table(toy / "animals")["text"].to_pylist())


def test_labels_are_the_next_tokens_and_none_is_lost_between_samples(corpus):
    batches = read(replace(corpus, weights=[1, 0]), 5)
    inputs, labels = (
        np.hstack([getattr(b, name) for b in batches]) for name in ("input_ids", "labels")
    )
    np.testing.assert_array_equal(labels[:, :-1], inputs[:, 1:])


@pytest.mark.parametrize("masking", [False, True])
def test_documents_and_positions(corpus, masking):
    (batch,) = read(corpus, 1, masking=masking)
    starts = batch.input_ids[:, 1:] == corpus.tokenizer.bos
    assert starts.any()
    np.testing.assert_array_equal(np.diff(batch.document_ids), starts)
    following = np.where(starts & masking, 0, batch.position_ids[:, :-1] + 1)
    np.testing.assert_array_equal(batch.position_ids[:, 1:], following)
    assert not batch.position_ids[:, 0].any()


def test_sources_get_their_shares_in_every_step_and_lane(corpus):
    texts = [corpus.tokenizer.decode(row.tolist()) for row in rows(read(corpus, 100))]
    numbers = np.array(
        [any(w in t for w in ("two", "plus", "one", "seven")) for t in texts]
    ).reshape(100, LANES)
    assert numbers.mean() == pytest.approx(0.3, abs=0.005)
    assert set(numbers.sum(1)) <= {3, 4}
    assert numbers.mean(0) == pytest.approx(0.3, abs=0.02)


def test_the_seed_decides_the_order(corpus):
    assert not np.array_equal(rows(read(corpus, 1)), rows(read(replace(corpus, seed=4), 1)))
