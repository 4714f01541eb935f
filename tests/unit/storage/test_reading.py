"""Data in buckets and on the hub, against its local copy."""

import json
import os
import shutil
import socket
import sys
from contextlib import closing
from itertools import islice
from unittest import mock

import hypothesis.strategies as st
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given

from benchmarks.corpora import dataset_of
from maester.config import load_config
from maester.data.dataset import Position
from maester.data.formats.custom import FORMATS
from maester.data.listing import list_files, short_names
from maester.data.text.runs import Dealing, Runs
from maester.data.text.stream import BatchStream
from maester.errors import Outage, UserError
from maester.storage import catalog, ranges, retrying, services
from tests.support.corpora import as_if_large, corpus_of, documents_of, read, rows, write
from tests.support.storage import published

IDS = [[2 + n % 299, 2 + n // 299] * (1 + n % 9) for n in range(240)]
TEXTS = [f"the cat sees {n} dogs " * (1 + n % 3) + "and sleeps" for n in range(240)]
NAMES = "parquet arrow file.arrow jsonl jsonl.gz jsonl.zst array.json txt bin flat.bin npy ds own"


def write_as(path, start):
    name, ids = path.name, IDS[start::2]
    path.parent.mkdir(exist_ok=True)
    flat = np.concatenate([[*each, 1] for each in ids]).astype("<u2")
    if name.endswith("file.arrow"):
        table = pa.table({"text": TEXTS[start::2]})
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(str(path), table.schema, options=options) as writer:
            writer.write_table(table, 7)
    elif name.endswith(("flat.bin", ".ds")):
        flat.tofile(path)
        if name.endswith(".ds"):
            np.cumsum([len(each) + 1 for each in ids]).astype("<u8").tofile(f"{path}.index")
    elif name.endswith(".npy"):
        np.save(path, flat)
    elif name.endswith(".own"):
        path.write_text("|".join(TEXTS[start::2]))
    else:
        write(path, ids if name.endswith(".bin") else TEXTS[start::2], rows_in_a_group=20)


def _read_own(path):
    with open(path) as file:  # noqa: PTH123
        return file.read().split("|")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(ranges, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(ranges, "_cache", ranges._Cache())


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
@pytest.mark.parametrize("name", NAMES.split())
def test_each_format_gives_its_local_samples_on_any_ranks_and_after_a_resume(
    store, tokenizer, small_blocks, monkeypatch, scheme, name
):
    monkeypatch.setitem(FORMATS, ".own", _read_own)
    for number in range(2):
        write_as(store.folder / "text" / f"{number}.{name}", number)
    url = f"{published(store, scheme)}/text"
    assert documents_of(url, text_documents="paragraph") == documents_of(
        store.folder / "text", text_documents="paragraph"
    )
    ranges._cache = ranges._Cache()
    with as_if_large():
        local, remote = (
            dataset_of(corpus_of([each], tokenizer, 4, 32, text_documents="paragraph"))
            for each in (store.folder / "text", url)
        )
        expected = read(local.corpus, 30)
        saved = json.loads(json.dumps(local.save(expected[11].after)))
        catalog.forget("")  # As on another rank.
        store.requests.clear()
        assert (rows(read(remote.corpus, 30)) == rows(expected)).all()
        position, warnings = remote.restore(saved)
        for rank in range(4):
            own = read(remote.corpus, 18, position, rank=rank, ranks=4)
            assert (rows(own) == rows(expected[12:])[rank::4]).all()
    assert not warnings
    assert all(each.method == "GET" and not each.is_listing for each in store.requests)


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
def test_folders_globs_and_splits_are_listed_as_on_a_disk(store, scheme):
    names = ["a/train-0.jsonl", "a/train-1.jsonl", "a/test-0.jsonl", "a/.hidden.jsonl", "a/x.md"]
    names += ["a/_temporary/0.jsonl", "ab/0.jsonl", "b/deep/er/1 é+%.jsonl", "b/README.txt"]
    for name in [*names, "c/pair.bin"]:
        write(store.folder / name, TEXTS if name.endswith(".txt") else IDS[:3])
    url = catalog.pinned(published(store, scheme))
    for name in ["a", "a*", "b", "**/*.jsonl", "a/tr**.jsonl", "[bx]/*/e?", "ab/0.jsonl", "c/pair"]:
        for setting in ("data_dirs", "eval_dirs"):
            local = list_files(f"{store.folder}/{name}", setting)
            remote = list_files(f"{url}/{name}", setting)
            assert repr(remote) == repr(local).replace(str(store.folder), url)
    assert documents_of(f"{url}/b") == IDS[:3]
    assert short_names([url, f"{url}/a/*.jsonl"]) == [store.bucket, "a"]
    with pytest.raises(UserError, match="/missing does not exist"):
        list_files(f"{url}/missing", "data_dirs")
    shutil.rmtree(store.folder)
    store.folder.mkdir()
    with pytest.raises(UserError, match="does not exist"):
        list_files(published(store, scheme), "data_dirs")


def test_a_listing_has_all_its_pages_and_a_second_start_reads_no_object(
    store, tokenizer, monkeypatch
):
    monkeypatch.setattr("maester.data.file_cache._WORTH_KEEPING_SECONDS", 0)
    for number in range(1001):
        (store.folder / f"{number:04}.md").touch()
    for number in range(3):
        write(store.folder / f"z{number}.jsonl", TEXTS[number:])
    with as_if_large():
        (first,) = corpus_of([f"s3://{store.bucket}"], tokenizer, 2).sources
        catalog.forget("")
        monkeypatch.setattr(ranges, "_cache", ranges._Cache())
        store.requests.clear()
        (second,) = corpus_of([f"s3://{store.bucket}"], tokenizer, 2).sources
    assert len(first.files) == 3 and second.fingerprint == first.fingerprint
    assert [each.is_listing for each in store.requests] == [True, True]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("change", ["none", "other", "shorter", "gone"])
def test_an_object_that_changes_stops_the_job_unless_it_is_as_it_was(
    store, tokenizer, small_blocks, scheme, change
):
    path = write(store.folder / "a.jsonl", TEXTS)
    with as_if_large():
        corpus = corpus_of([published(store, scheme)], tokenizer, 2)
        expected = read(corpus_of([path], tokenizer, 2), 20)
        content = path.read_bytes()
        new = {"none": content, "other": content.replace(b"cat", b"dog"), "shorter": content[:99]}
        path.unlink()
        if change != "gone":
            path.write_bytes(new[change])
        ranges._cache = ranges._Cache()
        if change == "none":
            assert (rows(read(corpus, 20)) == rows(expected)).all()
        else:
            with pytest.raises(UserError, match=r"a\.jsonl( has changed|: .*No such file)"):
                read(corpus, 1)


@pytest.mark.parametrize("scheme", ["s3", "hf"])
@pytest.mark.parametrize("name", ["parquet", "jsonl.gz", "bin"])
def test_failures_and_answers_that_are_cut_short_change_no_sample(
    store, tokenizer, small_blocks, scheme, name
):
    write_as(store.folder / f"0.{name}", 0)
    url = published(store, scheme)
    seen = {}

    def each_fails_at_first(method, target):
        seen[target] = seen.get(target, 0) + 1
        faults = {1: "cut", 2: 503, 4: 500, 6: "cut"}
        return None if "list-type" in target else faults.get(seen[target])

    store.fault = each_fails_at_first
    with as_if_large():
        expected = read(corpus_of([store.folder], tokenizer, 2), 30)
        assert (rows(read(corpus_of([url], tokenizer, 2), 30)) == rows(expected)).all()
    assert max(seen.values()) > 2


def test_lanes_fetch_their_next_slices_before_they_are_asked(store, tokenizer, small_blocks):
    write(store.folder / "a.jsonl", TEXTS)
    with as_if_large(1000), mock.patch("maester.data.formats.text.BUFFER_SIZE", 0):
        corpus = corpus_of([published(store, "s3")], tokenizer, 2)
        with (
            mock.patch("maester.data.text.chunks.in_background") as started,
            closing(BatchStream(corpus, Position(), 2, False)) as stream,
        ):
            *_, last = islice(stream, 1)
    source, seed = corpus.sources[0], corpus.seed_of(0)
    coming = {source.slice_at(x, y.slice + 1, seed)[1] for (_, x), y in last.after.cursors.items()}
    assert coming <= {call.args[2] for call in started.call_args_list}


def test_an_outage_is_waited_for_and_a_refusal_is_not(store, monkeypatch):
    write(store.folder / "a.jsonl", TEXTS)
    url = published(store, "s3")
    list_files(url, "data_dirs")
    retrying.set_patience(60)
    pauses = []
    clock = mock.Mock(sleep=pauses.append, monotonic=lambda: 1 + sum(pauses))
    monkeypatch.setattr(retrying, "time", clock)
    store.fault = lambda *_: 503
    with pytest.raises(Outage, match=r"a\.jsonl has been unavailable for 60 s"):
        ranges.read(f"{url}/a.jsonl", 0, 9)
    assert sum(pauses) == pytest.approx(60) and 10 <= len(pauses) <= 16
    assert pauses[0] <= 0.05 and 10 <= max(pauses) <= 20
    store.reset()
    assert ranges.read(f"{url}/a.jsonl", 0, 6) == b'{"id":'

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    services.connected.cache_clear()
    store.reset()
    with pytest.raises(UserError, match=r"Cannot access s3://.*AWS_ACCESS_KEY_ID") as caught:
        list_files(url, "data_dirs")
    assert len(store.requests) == 1 and "made-up" not in str(caught.value)
    with pytest.raises(UserError, match=r"hf://datasets/no/such.*HF_TOKEN"):
        list_files("hf://datasets/no/such", "data_dirs")


def test_no_password_or_signature_in_a_clients_error_is_shown():
    def request():
        raise ValueError("403 for 'https://cdn/a?Signature=hush' by http://me:hush@proxy:1. Why?")

    with pytest.raises(UserError, match=r"403 for 'https://cdn/a' by http://proxy:1\. Why\?"):
        retrying.retried("hf://datasets/a/b", request)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_proxy_in_the_environment_is_used(store, monkeypatch, scheme):
    """The endpoint is a port on loopback at which nothing listens, and the front is the proxy."""
    monkeypatch.setenv("http_proxy", os.environ["AWS_ENDPOINT_URL"])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    store.fault = lambda *_: 403
    retrying.set_patience(0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, endpoint)
        with pytest.raises(UserError, match="Cannot access"):
            list_files(published(store, scheme), "data_dirs")
    assert store.requests[0].target.startswith(endpoint)


@pytest.mark.parametrize(("scheme", "module"), [("s3", "s3fs"), ("gs", "gcsfs.core")])
def test_a_missing_back_end_names_its_command(store, monkeypatch, scheme, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"Run `pip install '{module.partition('.')[0]}>="):
        list_files(published(store, scheme), "data_dirs")


@pytest.mark.parametrize(
    ("setting", "url", "message"),
    [
        ("dataset.data_dirs", "s3://me:hush@bucket/a", "Give keys and the endpoint in the envir"),
        ("dataset.eval_dirs", "https://hush/a", "begins with s3:// or gs:// or hf://datasets/"),
        ("dataset.data_dirs", "hf://datasets/hush", "OWNER/NAME"),
        ("checkpoint_mirror", "hf://datasets/a/hush", r"begins with s3:// or gs://\."),
        ("forced_load_path", "gs://", "a bucket's name"),
        ("distillation.teacher", "s3://me:hush@bucket/a", "a bucket's name"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(setting, url, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config(os.devnull, {setting: url})
    assert "hush" not in str(caught.value)


def test_arrow_with_a_dictionary_is_read_and_one_that_is_cut_short_is_refused(store):
    table = pa.table({"text": pa.array(TEXTS).dictionary_encode()})
    with pa.ipc.new_stream(str(path := store.folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table, 50)
    assert documents_of(published(store, "s3")) == TEXTS
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"a\.arrow.*cut short"):
        documents_of(published(store, "s3"))


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(1, 10**4)), min_size=1, max_size=9),
    st.sampled_from([1, 6, 32, 48]),
    st.integers(1, 500),
)
def test_an_epochs_runs_have_each_slice_once(files, lanes, units):
    counts, sizes = np.array([(0, 0), *files, (8 * lanes, 99), (0, 0)]).T
    runs = Runs.of(np.r_[0, counts.cumsum()], counts * sizes, lanes, units)
    dealt = [runs.dealing.part_at(turn, 7) for turn in range(runs.dealing.count)]
    assert sorted(x for run in dealt for x in runs.slices_of(run)) == list(range(counts.sum()))


def test_every_round_of_the_lanes_is_spread_over_the_source():
    dealing = Dealing(lanes=128, rows=4, units=16)
    for row in range(4):
        parts = [dealing.part_at(128 * row + lane, 7) for lane in range(128)]
        assert np.bincount(np.array(parts) * 16 // dealing.count).tolist() == [8] * 16


@pytest.mark.parametrize(("name", "files"), [("parquet", 2), ("jsonl.gz", 32)])
def test_sixteen_ranks_need_few_row_groups_or_streams_of_each_others(
    tmp_path, tokenizer, name, files
):
    """Counts the pairs of a rank and a row group or file that it reads from in 3/4 epoch."""
    ids = np.random.default_rng(0).integers(2, 300, (files, 8192 // files, 30)).tolist()
    for number in range(files):
        write(tmp_path / f"{number}.{name}", ids[number], rows_in_a_group=32)
    if name == "parquet":
        assert pq.read_metadata(tmp_path / "0.parquet").num_row_groups == 128

    def pairs(corpus):
        found = set()
        for batch in read(corpus, 48):  # Soon after, the first lanes begin the next epoch.
            for lane, origins in enumerate(batch.origins):
                rows_and_files = (divmod(each, files) for each in origins)
                found |= {(lane % 16, y, x // 32 * (name == "parquet")) for x, y in rows_and_files}
        return len(found) / (256 if name == "parquet" else files)

    with as_if_large():
        corpus = corpus_of([tmp_path], tokenizer, 128, 32)
        before = corpus_of([tmp_path], tokenizer, 128, 32, in_runs=False)
        assert pairs(corpus) < 2 and pairs(before) > 3
