"""Data in the shapes of a real run."""

import json
import multiprocessing
import os
import shutil
import signal
import zlib
from contextlib import closing
from dataclasses import replace
from itertools import islice, pairwise
from unittest import mock

import hypothesis.strategies as st
import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given

from benchmarks import corpora
from maester import progress
from maester.data.dataset import Position
from maester.data.formats import lines
from maester.data.text import scan, weighing
from maester.data.text.stream import BatchStream
from maester.data.text.stripes import Stripes, Weight
from maester.data.text.survey import survey
from maester.data.tokenizer import long_texts
from maester.errors import UserError
from maester.resolve.data import data_spec_of
from tests.support.corpora import as_if_large, corpus_of, documents_of, read, rows, rules_of, write


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.setattr(scan, "SMALL_BYTES", 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("maester.data.file_cache._WORTH_KEEPING_SECONDS", 0)
    return tmp_path / "cache" / "maester"


@pytest.mark.parametrize(("suffix", "files"), [("jsonl.gz", 6), ("jsonl.zst", 24)])
def test_an_epoch_reads_files_alike_however_they_compress(
    tmp_path, tokenizer, never_whole, suffix, files
):
    tokens = corpora.write_unequal(tmp_path / "a", suffix, files, each := 12_000 // files)
    corpus = corpora.open_corpus([tmp_path / "a"], tokenizer, 128, 256)
    assert corpora.epochs_of_files(corpus, tokens, each) == pytest.approx([1] * files, abs=0.05)
    estimate = survey(corpus.sources[0], corpus.rules, tokenizer).tokens
    assert estimate == pytest.approx(sum(tokens), rel=0.03)


def test_files_are_weighed_by_the_tokens_of_their_text(tmp_path, tokenizer, never_whole):
    texts = ["the cat sees a dog " * 40, "qzx7 " * 150]
    for number, text in enumerate(texts):
        write(tmp_path / f"{number}.txt.gz", [text] * 500)
    (source,) = corpus_of([tmp_path], tokenizer, 8, text_documents="paragraph").sources
    expected = [500 * len(ids) for ids in tokenizer.encode(texts)]
    assert expected[1] > 2 * expected[0]
    assert [each.tokens for each in source.stripes.weights] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("suffix", ["gz", "zst"])
@pytest.mark.parametrize("frames", [1, 2])
def test_a_large_files_size_is_stated_or_estimated(tmp_path, suffix, frames):
    chance, path = np.random.default_rng(0), tmp_path / f"a.txt.{suffix}"
    frame = chance.integers(97, 105, 2**21, np.uint8).tobytes()
    path.write_bytes((lines.gzip if suffix == "gz" else lines.zstd).compress(frame, 1) * frames)
    size, is_exact = lines.measured_size(str(path), 2**19)
    assert is_exact == (frames == 1)
    assert size == pytest.approx(frames * 2**21, rel=0 if is_exact else 0.1)


def test_a_size_is_estimated_wherever_the_head_ends_and_however_files_were_joined(tmp_path):
    text = np.random.default_rng(0).integers(97, 105, 2**21, np.uint8).tobytes()
    first, second = lines.gzip.compress(text[: 2**19], 1), lines.gzip.compress(text[2**19 :], 1)
    (path := tmp_path / "a.txt.gz").write_bytes(first + second)
    for sampled in (len(first) + 1, 2**19):
        assert lines.measured_size(str(path), sampled) == (pytest.approx(2**21, rel=0.05), False)


def test_a_file_that_is_not_gzip_is_named(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(zlib.compress(b'{"text": "the cat"}\n' * 3))
    with pytest.raises(UserError, match=r"a\.jsonl\.gz: Not a gzipped file.*compress it with gzip"):
        documents_of(tmp_path)


@pytest.mark.parametrize("window_log", [12, 27])
def test_a_zstd_stream_counts_its_window(tmp_path, window_log):
    options = {lines.zstd.CompressionParameter.window_log: window_log}
    with lines.zstd.open(path := tmp_path / "a.txt.zst", "wb", options=options) as file:
        file.write(os.urandom(10**5))
    with closing(lines.Lines(str(path))) as stream:
        assert stream.window == 2**window_log


def test_arrays_are_weighed_by_their_text(tmp_path, tokenizer, never_whole):
    records = [{"text": f"кот {n % 9} " * 40} for n in range(9000)]
    (tmp_path / "a.json").write_text(json.dumps(records, ensure_ascii=False))
    (tmp_path / "b.json").write_text(json.dumps([x | {"id": "x" * 500} for x in records], indent=1))
    expected = sum(map(len, tokenizer.encode([x["text"] for x in records[:9]]))) * 1000
    (source,) = corpus_of([tmp_path], tokenizer, 8).sources
    assert [x.tokens for x in source.stripes.weights] == pytest.approx([expected] * 2, rel=0.02)


def test_a_cached_file_is_checked_again_if_its_index_has_changed(tmp_path, never_whole, cache):
    path = write(tmp_path / "data" / "a.bin", [[5, 6]] * 9)
    scan.scan_source(str(path), rules_of(), 1)
    shutil.copy(write(tmp_path / "b.bin", [[5]] * 9).with_suffix(".idx"), path.with_suffix(".idx"))
    with pytest.raises(UserError, match="its index describes 18"):
        scan.scan_source(str(path), rules_of(), 1)


@given(
    st.lists(st.tuples(st.integers(1, 10**5), st.integers(0, 10**6), st.booleans()), min_size=1),
    st.sampled_from([1, 3, 64]),
    st.floats(0.5, 2),
)
def test_the_stripes_cover_each_file_once_even_if_its_size_was_misjudged(weights, lanes, error):
    weights = [Weight(*each) for each in weights]
    stripes = Stripes(list(range(len(weights))), weights, np.array([0]), lanes)
    sizes, found = [int(each.size * error) for each in weights], [[] for _ in weights]
    for index in range(stripes.count):
        chunk = 0
        while chunk is not None:
            file, start, stop, is_last, following, *_ = stripes.stripe(index, chunk)
            found[file] += [(start, stop)] * (start < min(stop, sizes[file]))
            chunk = following if is_last or stop > sizes[file] else chunk + 1
    for size, ranges in zip(sizes, map(sorted, found), strict=True):
        assert all(a[1] == b[0] for a, b in pairwise([(0, 0), *ranges]))
        assert [(0, 0), *ranges][-1][1] >= size


def test_a_source_of_plain_and_compressed_files_gives_each_lane_as_many_streams():
    stripes = Stripes([0], [Weight(10, 10, True)], np.array([0, 0, 101]), 8)
    order = [stripes.shuffled(place, 5) for place in range(stripes.with_others)]
    assert sorted(order) == list(range(109))
    places = [place for place, index in enumerate(order) if index < stripes.count]
    assert sorted(x % 8 for x in places) == list(range(8)) and len({x // 8 for x in places}) > 1


@pytest.mark.parametrize(("suffix", "files"), [("jsonl.gz", 1), ("jsonl.zst", 40), ("parquet", 2)])
def test_many_lanes_over_many_sources_read_little_more_than_they_use(
    tmp_path, tokenizer, never_whole, monkeypatch, suffix, files
):
    monkeypatch.setattr("maester.data.text.lanes._HELD_CHARACTERS", 0)
    monkeypatch.setattr("maester.data.formats.tables._CACHE_BYTES", 10**7)  # One source.
    tokens = corpora.write_unequal(first := tmp_path / "0", suffix, files, 4000 // files, 1)
    folders = [first, *(shutil.copytree(first, tmp_path / str(n)) for n in (1, 2))]
    corpus = corpora.open_corpus(folders, tokenizer, 128, 512)
    assert 0.4 < corpora.amplification(corpus, 3 * sum(tokens), 2) <= 10


def test_a_row_group_is_decoded_once_for_all_lanes_that_need_it(tmp_path, tokenizer, never_whole):
    write(tmp_path / "a.parquet", [[2 + n % 99] * 9 for n in range(4000)], 2000)
    corpus = corpus_of([tmp_path], tokenizer, 32, cache_row_groups=False)
    with mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opening:
        read(corpus, 1)
    assert opening.call_count == 1 + 2  # The first is for the footer.


def test_a_second_start_opens_only_the_files_that_have_changed(tmp_path, never_whole, cache):
    def scanned(lanes):
        with mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opening:
            source = scan.scan_source(str(folder), rules_of(), lanes)
        return source.fingerprint, source.first_slices.tolist(), opening.call_count

    for number in range(12):
        write((folder := tmp_path / "data") / f"{number}.parquet", [f"{number:03} a" * 99] * 140)
    *first, opened = scanned(2)
    assert opened == 12 and scanned(2) == (*first, 0) and len(list(folder.iterdir())) == 12
    finer = scanned(64)
    (stored,) = cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert scanned(64)[:2] == finer[:2] and finer[1][-1] > first[1][-1]

    before = (path := folder / "3.parquet").stat()
    path.write_bytes((folder / "4.parquet").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprint, _, opened = scanned(2)
    assert fingerprint != first[0] and opened == 1


def test_a_cache_that_cannot_be_written_costs_nothing(tmp_path, cache):
    cache.parent.write_text("")
    assert scan.scan_source(str(write(tmp_path / "a.jsonl", ["a"])), rules_of(), 1).whole


def test_tiny_files_of_many_row_groups_are_opened_a_few_times(tmp_path):
    corpora.write_like_fineweb(tmp_path / "a", 3, 11, groups=100)
    with mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opening:
        source = scan.scan_source(str(tmp_path / "a"), rules_of(), 2)
    assert len(source.whole.documents) == 300 and opening.call_count <= 12


def test_a_job_goes_on_with_the_weights_that_it_began_with(tiny, tmp_path, tokenizer, never_whole):
    from maester.resolve.data import open_dataset

    for number in range(3):
        write(tmp_path / "a" / f"{number}.jsonl.gz", [f"the cat {number}"] * 50)
    spec = data_spec_of(tiny(dataset={"data_dirs": [tmp_path / "a"]}), tokenizer, 305, 4)
    before = open_dataset(spec, {}, 1)[0]
    with mock.patch.object(weighing, "_weigh", side_effect=AssertionError):
        after = open_dataset(spec, before.save(Position()), 1)[0]
    np.testing.assert_array_equal(rows(read(after.corpus, 5)), rows(read(before.corpus, 5)))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "bin"])
def test_a_file_swapped_for_one_of_its_size_is_noticed_and_a_touch_is_not(
    tmp_path, tokenizer, suffix
):
    path = write(tmp_path / f"a.{suffix}", [[7, 8, 9]] * 200)
    with (
        as_if_large(),
        closing(BatchStream(corpus_of([path], tokenizer, 1), Position(), 1, False)) as stream,
    ):
        next(stream)
        path.touch()
        list(islice(stream, 70))
        content = path.read_bytes()
        path.write_bytes(content[:9] + bytes([content[9] ^ 1]) + content[10:])
        with pytest.raises(UserError, match="has changed while it was being read"):
            list(islice(stream, 70))


def test_killed_workers_are_replaced_and_change_nothing(tmp_path, tokenizer, capfd):
    write(tmp_path / "a.jsonl", [f"the cat {n} " * 9 for n in range(99)])
    corpus = corpus_of([tmp_path], tokenizer, 4)
    expected, found = read(corpus, 24), []
    with_worker = replace(corpus, rules=rules_of(num_data_workers=1))
    others = set(multiprocessing.active_children())
    with closing(BatchStream(with_worker, Position(), 4, False)) as stream:
        for _ in range(4):
            (worker,) = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, signal.SIGKILL)
            found += islice(stream, 6)
    np.testing.assert_array_equal(rows(found), rows(expected))
    assert found[-1].after == expected[-1].after
    assert capfd.readouterr().err.count("has died with SIGKILL") == 4


class Fatal:
    def __reduce__(self):
        return os._exit, (3,)


def test_workers_that_always_die_are_an_error_that_lets_the_job_save(tmp_path, tokenizer):
    corpus = corpus_of([write(tmp_path / "a.jsonl", ["a"])], tokenizer, 1, num_data_workers=1)
    with pytest.raises(
        UserError, match="3 data workers in a row have died, the last with status 3"
    ):
        read(replace(corpus, seed=Fatal()), 1)


def test_skipping_far_into_a_stream_reports_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", -1)
    path = write(tmp_path / "a.jsonl.gz", ["a" * 999] * 5000)
    with progress.listening(listener := mock.Mock()), closing(lines.Lines(str(path))) as stream:
        assert list(stream.between(2**22, 2**22 + 2000, 9999))
    assert listener.call_count == 4


def _trained(kind, texts):
    models, before, trainers = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.trainers
    model, trainer = (
        (models.Unigram(), trainers.UnigramTrainer)
        if kind == "unigram"
        else (models.BPE(), trainers.BpeTrainer)
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = {
        "digits in threes": before.Split(tokenizers.Regex(r"\d{1,3}| ?\p{L}+|\s+"), "isolated"),
        "bytes": before.ByteLevel(add_prefix_space=True),
    }.get(kind, before.Metaspace(split=kind == "unigram"))
    backend.train_from_iterator(texts, trainer(vocab_size=200, show_progress=False))
    return lambda text: np.array(backend.encode(text).ids)


@pytest.mark.parametrize("kind", ["bytes", "digits in threes", "unsplit", "unigram"])
def test_a_long_text_gives_the_same_ids_in_pieces(monkeypatch, kind):
    monkeypatch.setattr(long_texts, "PIECE", 1000)
    chance = np.random.default_rng(0)
    words = ["the ", "cat", "  ", "\n\n", " dogs", "1234567", "猫が", "aaaa", ". "]
    prose, unspaced = ("".join(chance.choice(x, 3000)) for x in (words, ["猫", "が", "犬と"]))
    encode = mock.Mock(side_effect=_trained(kind, [prose[:900], unspaced[:300], "a" * 64, "x"]))
    for text in (prose, unspaced, "a" * 5001, " " * 3000 + prose, "x" + "1234567" * 900):
        encode.reset_mock()
        found = long_texts.in_pieces(text, encode)
        longest = max(len(call.args[0]) for call in encode.call_args_list)
        np.testing.assert_array_equal(found, encode(text))
        assert text is not prose or longest < 3000
