"""Users' Parquet files and tokenizers."""

import json
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from maester.config.settings import DatasetSettings
from maester.data.source import SliceReader, scan_source
from maester.data.tokenizer import load_tokenizer
from maester.errors import UserError

TEXTS = [f"document {n} ø" for n in range(700)]


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def texts_of(name, column="text", cache=False):
    source, reader = scan_source(str(name), column, lanes=2), SliceReader(cache)
    return [
        t for index in range(source.slice_count) for t in reader.read(source, index).to_pylist()
    ]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("column", "columns"),
    [
        ("text", {"id": range(700), "text": TEXTS}),
        ("text", {"text": pa.array(TEXTS, pa.large_string())}),
        ("text", {"text": pa.array(TEXTS).dictionary_encode()}),
        ("text", {"text": [text.encode() for text in TEXTS]}),
        ("page.body.text", {"page": [{"n": 1, "body": {"n": 2, "text": t}} for t in TEXTS]}),
        ("a.b", {"a.b": TEXTS}),
    ],
)
def test_slices_hold_every_row_once(tmp_path, column, columns, cache):
    path = write(tmp_path / "a.parquet", columns, row_group_size=600)
    assert texts_of(path, column, cache) == TEXTS


def test_folders_globs_and_links(tmp_path):
    write(tmp_path / "data [1]" / "b" / "0.parquet", {"text": ["b"]})
    write(tmp_path / "data [1]" / "a.parquet", {"text": ["a"]})
    write(tmp_path / "data [1]" / ".cache" / "a.parquet", {"text": ["hidden"]})
    write(tmp_path / "data [1]" / "empty.parquet", {"text": pa.array([], pa.string())})
    write(tmp_path / "elsewhere" / "0.parquet", {"text": ["c"]})
    (tmp_path / "data [1]" / "c").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data [1]" / "README.md").write_text("Not data.")
    assert texts_of(tmp_path / "data [1]") == ["a", "b", "c"]
    assert texts_of(tmp_path / "*" / "**" / "0.parquet") == ["b", "c", "c"]


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    paths = [
        write(tmp_path / name / "0.parquet", {"text": [text]}) for name, text in ("ax", "bx", "cy")
    ]
    a, b, c = (scan_source(str(path.parent), "text", 1).fingerprint for path in paths)
    assert a == b != c


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "has no .parquet files"),
        (lambda path: path.write_text("version https://git-lfs"), r"Cannot read .*a.parquet"),
        (lambda path: write(path, {"texts": ["a"]}), "no column 'text'.*Did you mean 'texts'"),
        (lambda path: write(path, {"text": [1]}), "holds int64"),
        (lambda path: write(path, {"text": [["a"]]}), "holds list"),
        (lambda path: write(path, {"text": ["", None]}), "has no text"),
        (lambda path: write(path, {"text": pa.array([], pa.string())}), "has no text"),
        (lambda path: write(path, {"text": [b"\xff"]}), r"Cannot read .*a.parquet"),
    ],
)
def test_bad_data_is_named(tmp_path, make, message):
    make(tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        scan_source(str(tmp_path), "text", 1)


def test_a_document_has_one_of_each_delimiter_whatever_it_mentions(toy):
    tokenizer = load_tokenizer(str(toy / "tokenizer"), DatasetSettings())
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        first, *middle, last = each.document("a <eos> b <bos>")
        assert (first, last) == (0, 1)
        assert not {0, 1} & set(middle)
        assert each.document("") == []


def test_a_bare_tokenizer_file_needs_its_delimiters_named(toy, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(toy / "tokenizer" / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.add_special_tokens(["<image>"])
    backend.save(path := str(tmp_path / "mine.json"))
    with pytest.raises(UserError, match=r"Set dataset\.eos_token"):
        load_tokenizer(path, DatasetSettings())
    with pytest.raises(UserError, match="no such id"):
        load_tokenizer(path, DatasetSettings(eos_token=128_001))

    tokenizer = load_tokenizer(path, DatasetSettings(eos_token=1))
    assert (
        tokenizer.decode(tokenizer.document("the cat sees a small dog"))
        == "the cat sees a small dog<eos>"
    )
    assert (tokenizer.size, tokenizer.size_in_use) == (301, 300)
    assert json.loads(tokenizer.files["tokenizer_config.json"])["eos_token"] == "<eos>"


def test_a_broken_tokenizer_is_named(toy, tmp_path):
    with pytest.raises(UserError, match=r"is not a tokenizer\.json"):
        load_tokenizer(str(tmp_path), DatasetSettings())
    shutil.copytree(toy / "tokenizer", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=r"cannot read .*tokenizer\.json"):
        load_tokenizer(str(tmp_path), DatasetSettings())
