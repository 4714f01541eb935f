"""Files as people have them."""

import codecs
import gzip
import json

import hypothesis.strategies as st
import ijson
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given

from benchmarks.corpora import dataset_of
from maester.data.listing import list_files, short_names
from maester.data.text.scan import scan_source
from maester.data.text.slices import SliceReader
from tests.support.corpora import (
    as_if_large,
    corpus_of,
    documents_of,
    json_line,
    read,
    rows,
    rules_of,
    write,
    write_bytes,
    write_megatron,
)
from tests.support.jobs import contents
from tests.support.paths import FIXTURES

TEXTS = [f"document {n} ø\nwith\u2028lines" + " x" * (n % 40) for n in range(300)]
IDS = [[2 + (n * k) % 290 for k in range(1, 2 + n % 9)] for n in range(300)]
LINES = b"".join(map(json_line, TEXTS))
ARRAY = b"[" + LINES.strip().replace(b"\n", b",\r\n") + b"]\r\n"
SAMPLES = FIXTURES / "others-writers"


@pytest.mark.parametrize(
    ("suffix", "documents"),
    [
        *(
            (x, TEXTS)
            for x in ("parquet", "arrow", "jsonl", "jsonl.gz", "json.zst", "txt", "txt.gz")
        ),
        ("array.json", TEXTS),
        *((x, IDS) for x in ("parquet", "arrow", "jsonl", "bin")),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value[0]).__name__,
)
def test_every_document_is_read_once(tmp_path, either_size, suffix, documents):
    write(tmp_path / f"a.{suffix}", documents[:200], rows_in_a_group=150)
    write(tmp_path / "b" / f"a.{suffix}", documents[200:])
    before = contents(tmp_path)
    for cache in (False, True):
        found = documents_of(tmp_path, text_documents="paragraph", cache_row_groups=cache)
        assert sorted(found) == sorted(documents)

    rules = rules_of(text_documents="paragraph")
    source = scan_source(str(tmp_path), rules, lanes=2)
    chunks = SliceReader(rules).in_order(source, range(source.first_slices[-1]))
    assert [list(x) for chunk in chunks for x in chunk.documents] == list(map(list, documents))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("column", "columns"),
    [
        ("text", {"id": range(300), "text": pa.array(TEXTS, pa.large_string())}),
        ("text", {"text": pa.array(TEXTS).dictionary_encode()}),
        ("text", {"text": [text.encode() for text in TEXTS]}),
        ("page.body.text", {"page": [{"n": 1, "body": {"n": 2, "text": t}} for t in TEXTS]}),
        ("a.b", {"a.b": TEXTS}),
    ],
)
def test_kinds_of_columns(tmp_path, either_size, column, columns):
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_file(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table, 64)
    lines = (json.dumps(row, default=bytes.decode) for row in table.to_pylist())
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    for path in tmp_path.iterdir():
        assert documents_of(path, text_column=column) == TEXTS


def test_files_that_datasets_and_megatron_wrote(either_size):
    assert documents_of(SAMPLES / "datasets") == ["one cat", "two dogs", "three birds"]
    assert documents_of(SAMPLES / "datasets", text_column="ids") == [[5], [6, 7], [8, 9, 10]]
    for name in ("sentences", "sentences.bin", "sentences.idx"):
        assert documents_of(SAMPLES / name) == [[5, 6, 7, 8, 9], [10], [11, 12, 13]]


@given(
    st.lists(st.text("ab \r", max_size=30), max_size=25),
    st.integers(1, 40),
    st.sampled_from(["txt", "txt.gz"]),
)
def test_no_cut_of_a_text_file_loses_or_repeats_anything(tmp_path_factory, lines, chunk, suffix):
    lines = ["first", "", *(line.replace("\r", "") + "\r" * line.endswith("\r") for line in lines)]
    path = write_bytes(tmp_path_factory.mktemp("x") / f"a.{suffix}", "\n".join(lines).encode())
    plain = [line.removesuffix("\r") if line.strip() else "" for line in lines]
    paragraphs = [each.strip("\n") for each in "\n".join(plain).split("\n\n")]
    with as_if_large(chunk):
        for kind, expected in (("line", plain), ("paragraph", paragraphs)):
            expected = list(filter(None, expected))
            assert sorted(documents_of(path, text_documents=kind)) == sorted(expected)
            source = scan_source(str(path), rules := rules_of(text_documents=kind), 2)
            chunks = SliceReader(rules).in_order(source, range(source.slice_count))
            assert [text for each in chunks for text in each.documents] == expected


def with_gaps(texts):
    return [each for n, text in enumerate(texts) for each in [text, *[None, ""][: n % 3]]]


def with_strays(folder):
    write(folder / "a.jsonl", TEXTS)
    for name in ("README", "README.md", "Readme.txt", "LICENSE.txt", "_SUCCESS", "state.json"):
        (folder / name).write_text("Not data.")
    for name in (".a.jsonl", "._a.parquet", ".cache/a.jsonl", "cache-0a1b.arrow"):
        write_bytes(folder / name, b"Not data.")


AS_PEOPLE_SAVE = {
    "BOM": lambda folder: write_bytes(folder / "a.jsonl", codecs.BOM_UTF8 + LINES),
    "CRLF": lambda folder: write_bytes(folder / "a.jsonl", LINES.replace(b"\n", b"\r\n")),
    "blank lines": lambda folder: write_bytes(folder / "a.jsonl", LINES.replace(b"\n", b"\n \n\n")),
    "no final newline": lambda folder: write_bytes(folder / "a.jsonl", LINES[:-1]),
    "upper case": lambda folder: write(folder / "A.JSONL.GZ", TEXTS),
    "spaces": lambda folder: write(folder / "my data [1]" / "part 1.PARQUET", TEXTS),
    "null lines": lambda folder: write(folder / "a.jsonl", with_gaps(TEXTS)),
    "null rows": lambda folder: write(folder / "a.parquet", with_gaps(TEXTS)),
    "strays": with_strays,
    "gzip padded": lambda folder: write_bytes(
        folder / "a", gzip.compress(LINES) + bytes(700)
    ).rename(folder / "a.jsonl.gz"),
    "array": lambda folder: write_bytes(folder / "a.json", codecs.BOM_UTF8 + b"\r\n" + ARRAY),
    "array in gzip": lambda folder: write_bytes(folder / "a.json.gz", ARRAY),
    "array of texts": lambda folder: write_bytes(folder / "a.jsonl", json.dumps(TEXTS).encode()),
    "Notepad": lambda folder: [
        write_bytes(folder / f"{n:03}.TXT", codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
        for n, text in enumerate(TEXTS)
    ],
}


@pytest.mark.parametrize("how", AS_PEOPLE_SAVE)
def test_files_as_people_save_them_give_the_samples_of_clean_ones(tmp_path, tokenizer, how):
    clean = corpus_of([write(tmp_path / "clean.jsonl", TEXTS)], tokenizer, 4)
    AS_PEOPLE_SAVE[how](tmp_path / "saved")
    saved = corpus_of([tmp_path / "saved"], tokenizer, 4)
    np.testing.assert_array_equal(rows(read(saved, 20)), rows(read(clean, 20)))
    assert not saved.sources[0].warnings
    with as_if_large():
        assert sorted(documents_of(tmp_path / "saved")) == sorted(TEXTS)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_null_and_empty_texts_are_counted(tmp_path, tokenizer, either_size, suffix):
    write(tmp_path / f"a.{suffix}", ["a" * 40, None, "", None, "b" * 40])
    corpus = corpus_of([tmp_path], tokenizer, 1, seq_len=42)
    counts = [dataset_of(corpus).metrics(x.after, list) for x in read(corpus, 20)]
    empty = counts[-1][f"data/{tmp_path.name}/empty_records"]
    # A small source is read once, and a large one in each of these 10 epochs.
    assert empty == 3 if either_size == "small" else 30 <= empty <= 33


@pytest.mark.parametrize(
    ("entry", "expected"),
    [(b'"a\tb"', ["a\tb"]), (b"NaN", []), (b'"caf\xe9"', [])],
    ids=["raw tab", "NaN", "not UTF-8"],
)
def test_an_array_goes_on_after_an_entry_at_which_ijson_stops(tmp_path, entry, expected):
    """This is why Maester has its own scanner of JSON arrays."""
    content = b'[{"text": "first"}, {"text": %b}, {"text": "last"}]' % entry
    path = write_bytes(tmp_path / "a.json", content)
    assert documents_of(path, skip_bad_records=True) == ["first", *expected, "last"]
    with pytest.raises(ijson.JSONError):
        list(ijson.items(content, "item"))


def test_zstd_with_a_long_window(either_size):
    documents = sorted(documents_of(SAMPLES.parent / "inputs/long_window.jsonl.zst"))
    assert documents == [f"Crate {n} holds {13 * n} green apples." for n in range(1, 7)]


def test_a_document_of_several_sequences_stays_one(tmp_path, either_size):
    documents = [[[5, 6], [7]], [], [[8]], [[], [9, 10]], [[]]] * 30
    assert (
        documents_of(write_megatron(tmp_path / "A.BIN", documents))
        == [[5, 6, 7], [8], [9, 10]] * 30
    )


def test_folders_globs_and_links(tmp_path):
    write(tmp_path / "data [1]" / "b" / "0.parquet", ["b"])
    write(tmp_path / "data [1]" / "a.jsonl", ["a"])
    write(tmp_path / "data [1]" / "empty.parquet", pa.array([], pa.string()))
    write(tmp_path / "data [1]" / "empty.jsonl", [])
    write(tmp_path / "elsewhere" / "0.parquet", ["c"])
    (tmp_path / "data [1]" / "c").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data [1]" / "latest").symlink_to("b")
    write(tmp_path / "data [1].bin", [[5]])
    (tmp_path / "data [1]" / "loop").symlink_to(tmp_path / "data [1]")
    assert documents_of(tmp_path / "data [1]") == ["a", "b", "c"]
    assert documents_of(tmp_path / "data*" / "?" / "0.parquet") == ["b", "c"]


def test_files_that_are_left_out_are_named(tmp_path):
    for name in (
        "a.jsonl",
        "license.jsonl",
        "urls.txt",
        "b.jsonl.xz",
        "stats.json",
        "_temporary/a.jsonl",
    ):
        write(tmp_path / name, ["a"])
    files, (left_out, mixed) = list_files(str(tmp_path), "")
    assert files == [f"{tmp_path}/{name}" for name in ("a.jsonl", "license.jsonl", "urls.txt")]
    assert f"2 file(s) that are not read, such as {tmp_path}/b.jsonl.xz" in left_out
    assert "several formats" in mixed and "urls.txt" in mixed


def test_sources_are_named_after_their_folders():
    names = [
        "/a/en/val",
        "/a/da/val/",
        "/a/code/**/*.parquet",
        "/a/wiki.v2.jsonl.gz",
        "/a/code/*.txt",
    ]
    assert short_names(names) == ["en-val", "da-val", "code", "wiki.v2", "code-5"]


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, either_size):
    paths = [write(tmp_path / name / "0.jsonl", [text]) for name, text in ("ax", "bx", "cy")]
    a, b, c = (scan_source(str(path.parent), rules_of(), 1).fingerprint for path in paths)
    assert a == b != c
