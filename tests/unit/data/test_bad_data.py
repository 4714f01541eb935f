"""Each fault gives a message with the file and the place, and a job stops whole."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.corpora import (
    corpus_of,
    documents_of,
    json_line,
    read,
    write,
    write_bytes,
)
from tests.support.jobs import column, layout, metrics_of, repeatable, run_job, spec_of
from tests.support.live import LiveJob

TEXTS = [f"the cat sees {n} birds" for n in range(200)]


def with_line(line):
    return b"".join([*map(json_line, TEXTS[:150]), line + b"\n", *map(json_line, TEXTS[150:])])


BAD_LINES = {
    b'{"text": "cut sho': "line 151: this is not a whole JSON object",
    b'"just a text"': "line 151: this is not a JSON object",
    b'{"text": "caf\xe9"}': "line 151: this is not UTF-8",
    b'{"text": "\\ud83d"}': "line 151: the text has half of a surrogate pair",
    b'{"text": 7}': "line 151: 7 is neither text nor token ids",
    b'{"text": [5, 305]}': "line 151: the token id 305 is not in the model's vocabulary",
    b'{"text": [-1]}': "line 151: the token id -1",
    b'{"body": "a", "meta": {"url": ""}}': "text_column to one of body, meta.url",
    b'{"text": "%b"}' % (b"a" * 5000): "line 151: the record is larger than dataset.max_record_mib",
}


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst"])
def test_a_bad_line_is_named_or_skipped(tmp_path, either_size, suffix):
    for line, message in BAD_LINES.items():
        path = write_bytes(tmp_path / f"a.{suffix}", with_line(line))
        with pytest.raises(UserError, match=f"a.{suffix}, .*{re.escape(message)}"):
            documents_of(path, max_record_mib=0.001)
        found = documents_of(path, max_record_mib=0.001, skip_bad_records=True)
        assert sorted(found) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("suffix", "good", "bad", "message"),
    [
        ("parquet", b"a", b"\xff", "row 151: this is not UTF-8"),
        ("parquet", [5], [5, 400], "row 151: the token id 400"),
        ("parquet", [5], [5, None], r"row 151: \[5, None\] is neither"),
        ("arrow", "a", "a" * 5000, "row 151: the record is larger"),
        ("bin", [5], [5, 400], "document 151: the token id 400"),
    ],
    ids=["text", "id", "null id", "size", "megatron"],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, either_size, suffix, good, bad, message):
    path = write(tmp_path / f"a.{suffix}", [good] * 150 + [bad] + [good] * 9)
    with pytest.raises(UserError, match=f"a.{suffix}, {message}"):
        documents_of(path, max_record_mib=0.001)
    assert len(documents_of(path, max_record_mib=0.001, skip_bad_records=True)) == 159


@pytest.mark.parametrize(
    "name", ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "bin", "idx"]
)
def test_a_truncated_file_or_a_pointer_is_named(tmp_path, either_size, name):
    is_pair = name in ("bin", "idx")
    write(tmp_path / ("a.bin" if is_pair else f"a.{name}"), [[5, 6]] * 99 if is_pair else TEXTS)
    path = tmp_path / f"a.{name}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 | 1])
    with pytest.raises(UserError, match=f"a.{name}.*cut short"):
        documents_of(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UserError, match=f"a.{name} is (a Git LFS pointer|not Megatron's)"):
        documents_of(tmp_path)


def table(path, **columns):
    pq.write_table(pa.table(columns), path / "a.parquet")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "has no data files"),
        (lambda path: table(path, texts=["a"], n=[1]), "no column 'text'.*one of texts, n"),
        (lambda path: table(path, text=[1]), "holds int64"),
        (lambda path: table(path, text=[["a"]]), "holds list"),
        (lambda path: table(path, text=["", None]), "has no text or tokens"),
        (lambda path: write(path / "a.jsonl", []), "has no text or tokens"),
        (lambda path: write(path / "a.bin", [[0, 1]]), "has no text or tokens"),
        (
            lambda path: write_bytes(path / "a.json", b'[\n{"text": "a"},{"te'),
            "entry 2: .* cut short",
        ),
        (lambda path: write_bytes(path / "a.json", b'["a"]\n["b"]'), "goes on after its JSON"),
        (lambda path: write_bytes(path / "a.json", b'[{"txt": "a"}]'), "record 1: .*has no 'text'"),
        (lambda path: write_bytes(path / "a.json", b'["\xff"]'), "record 1: "),
        (
            lambda path: write_bytes(path / "a.jsonl", "{}".encode("utf-16")),
            "Save the file as UTF-8",
        ),
        (lambda path: write_bytes(path / "a.jsonl", b"{}\r{}\r"), "CR alone"),
        (lambda path: write_bytes(path / "a.idx", b""), "has no .bin file"),
        (lambda path: [write(path / x, ["a"]) for x in ("a.jsonl", "a.jsonl.gz")], "a copy of"),
        (lambda path: write_bytes(path / "a.bin", b"ab"), "restore .*a.idx if it is Megatron"),
        (
            lambda path: [write(path / "a.bin", [[5]]), write_bytes(path / "b.bin", b"\1\0")],
            "b.idx is missing",
        ),
        (lambda path: write_bytes(path / "a.txt", b"a\n" * 999), "text_documents can split"),
        (lambda path: (path / "a.jsonl").symlink_to("gone"), "Cannot read .*a.jsonl"),
        (lambda path: [write(path / "a.bin", [[5]]), table(path, text=["a"])], "a copy of"),
        (
            lambda path: [
                (path / "dataset_dict.json").write_text('{"splits": ["en", "fi"]}'),
                *(write(path / name / "a.arrow", [name]) for name in ("en", "fi")),
            ],
            "has the splits en, fi",
        ),
    ],
)
def test_a_source_that_is_wrong_as_a_whole(tiny, tmp_path, either_size, make, message):
    (folder := tmp_path / "data").mkdir()
    make(folder)
    with pytest.raises(UserError, match=message) as caught:
        spec_of(tiny(dataset={"data_dirs": [folder], "max_record_mib": 0.001}))
    assert str(folder) in str(caught.value)


def test_a_file_without_the_key_is_never_skipped(tmp_path, either_size):
    write(tmp_path / "a.jsonl", TEXTS)
    write_bytes(tmp_path / "b.jsonl", b'{"content": "a"}\n' * 200)
    with pytest.raises(UserError, match=r"b\.jsonl, line 100, like all before it.*one of content"):
        documents_of(tmp_path, skip_bad_records=True)


def test_an_endless_line_is_refused_without_being_read(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(2**36)  # It takes no room on the disk.
    with pytest.raises(UserError, match=r"line 1: the record is larger .*\(32 MiB\)"):
        documents_of(tmp_path)


def test_a_file_that_changes_while_it_is_read(tmp_path, tokenizer):
    path = write(tmp_path / "a.jsonl", ["a" * 999] * 20_000)
    corpus = corpus_of([path], tokenizer, 2)
    write(path, TEXTS)
    with pytest.raises(UserError, match=r"a\.jsonl has changed"):
        read(corpus, 1)


def test_bad_data_on_one_rank_saves_and_stops_all(tiny, tmp_path):
    padding = "x" * 60_000  # The file is then too large to be read at the start.
    lines = [json.dumps({"text": "the cat sees a dog", "pad": padding})] * 300
    lines[140] = lines[140][:-9]
    (tmp_path / "a.jsonl").write_text("\n".join(lines) + "\n")
    settings = layout(shard=2) | {"train_batch_size": 4, "train_num_steps": 12}
    dataset = {"data_dirs": [tmp_path / "a.jsonl"], "num_data_workers": 1}
    with LiveJob(config := tiny(dataset=dataset, **settings)) as live:
        assert live.statuses() == [2, 2]
        (error,) = [line for line in live.output().splitlines() if "Error" in line]
    assert "a.jsonl, line 141" in error
    assert JobFolder.of(config).saved_steps() == column(metrics_of(config), "step")[-1:] != []

    dataset |= {"skip_bad_records": True, "num_data_workers": 0}
    resumed = run_job(tiny(dataset=dataset, **settings))
    assert repeatable(resumed) == repeatable(
        run_job(tiny(job_name="b", dataset=dataset, **settings))
    )
    assert resumed[-1]["data/a/bad_records"] >= 1
