"""Data that is trained on by mistake: other splits, validation files, copies."""

import gzip
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from maester.data.listing import list_files
from maester.errors import UserError
from tests.support.chats import INPUTS, chat, write_records
from tests.support.corpora import write
from tests.support.jobs import column, run_job, spec_of

TEXTS = [f"the cat sees {n} birds" for n in range(40)]


def test_a_hub_datasets_folder_gives_each_setting_its_split(tiny):
    spec = spec_of(tiny(dataset=dict.fromkeys(["data_dirs", "eval_dirs"], (INPUTS / "splits",))))
    (source,), (held_out,) = spec.data.corpus.sources, spec.held_out
    assert [text.split()[-2] for text in source.whole.documents] == ["train"] * 4
    assert spec.data.tokenizer.decode(held_out.tokens.tolist()).count("the validation split") == 4
    assert "Its train split is read, and not the 2 file(s) of test and validation" in str(
        spec.warnings
    )


@pytest.mark.parametrize(
    ("read", "left", "warning"),
    [
        ("train.jsonl extra.jsonl", "test.jsonl dev.jsonl", "Its train split"),
        ("en/c4-train.00000-of-00002.jsonl", "en/c4-validation.00000-of-00001.jsonl", "Its train"),
        ("train/chunk1/test_cases.jsonl", "Validation/chunk1/a.jsonl", "Its train split"),
        ("train_sft-0.jsonl train_gen-0.jsonl", "test_sft-0.jsonl", "Its train split"),
        ("pre-training-train.jsonl", "pre-training-val.jsonl", "Its train split"),
        ("train-00000-of-00001.jsonl", "holdout-00000-of-00001.jsonl", "of holdout"),
        ("train-2023/train.jsonl dev-docs/train.jsonl", "train-2023/test.jsonl", "Its train"),
        ("trainset.jsonl", "testset.jsonl devset.jsonl", "Its train split"),
        ("dog-training.jsonl software-testing.jsonl", "", None),
        ("00.jsonl", "val.jsonl", "not the 1 file(s) of validation"),
        ("corpus.jsonl", "test.jsonl dev_set.jsonl", "not the 2 file(s) of test and validation"),
        ("web/0.jsonl books/0.jsonl", "test/0.jsonl web/valid/0.jsonl", "Its train split"),
        ("wiki.jsonl", "wiki-dev.jsonl gsm8k_test.jsonl test_hard.jsonl", "not the 3 file(s)"),
        ("corpus.jsonl", "held-out/0.jsonl", "of holdout"),
        ("train.jsonl", "holdout.jsonl test.jsonl", "of holdout and test"),
        ("news.jsonl web-dev.jsonl dev-docs/0.jsonl unit-test-guide.jsonl", "", "to be a topic"),
        ("news.jsonl web-dev.jsonl", "test.jsonl", "not the 1 file(s) of test"),
        ("test-0.jsonl test-1.jsonl", "", "as it has no others"),
        ("train.jsonl latest.jsonl contest.jsonl devices.jsonl", "", None),
        ("a-00000-of-00001.jsonl b-00000-of-00001.jsonl", "", None),
        ("test/0.jsonl test/1.jsonl", "", None),
    ],
)
def test_spellings_of_splits(tmp_path, read, left, warning):
    for name in f"{read} {left}".split():
        write(tmp_path / name, ["a"])
    for name in (tmp_path, tmp_path / "**/*.jsonl"):
        files, warnings = list_files(str(name), "dataset.data_dirs")
        assert files == sorted(str(tmp_path / each) for each in read.split())
        assert [warning in each for each in warnings] == [True] * bool(warning)


def sources_with_a_test_file(folder, kind):
    """Write `corpus.jsonl` and `test.jsonl`, as texts or as conversations."""
    for name, texts in {"corpus.jsonl": TEXTS, "test.jsonl": ["a dog sleeps"] * 9}.items():
        write(folder / name, texts)
        if kind == "chats":
            write_records(folder / name, [chat("a", each) for each in texts])
    return folder


def names_of(spec):
    return sorted(Path(each.path).name for each in spec.data.files if not each.is_exact)


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_a_test_file_beside_a_corpus_is_for_validation(tiny, chatty, tmp_path, kind):
    folder, job = sources_with_a_test_file(tmp_path / "a", kind), tiny if kind == "text" else chatty
    spec = spec_of(job(dataset={"data_dirs": [folder], "eval_dirs": [folder]}))
    assert names_of(spec) == ["corpus.jsonl"]
    assert f"not the 1 file(s) of test, such as {folder}/test.jsonl" in str(spec.warnings)
    (held_out,) = spec.held_out
    ids = held_out.batch(range(held_out.sequences()))["input_ids"].flatten().tolist()
    text = spec.data.tokenizer.decode(ids)
    assert text.count("a dog sleeps") == 9 and "cat" not in text


def test_a_held_out_split_is_trained_on_only_if_it_is_named(tmp_path):
    def listed(name):
        files, _ = list_files(str(tmp_path / name), "dataset.data_dirs")
        return [Path(each).name for each in files]

    for name in ("test.jsonl", "test_of_many_kinds.jsonl", "valid/0.jsonl", "valid/1.jsonl"):
        write(tmp_path / name, ["a"])
    assert listed("test.jsonl") == ["test.jsonl"]
    assert listed("test*") == ["test.jsonl", "test_of_many_kinds.jsonl"]
    assert listed("valid") == listed("valid/*") == ["0.jsonl", "1.jsonl"]
    with pytest.raises(UserError, match="only the held-out splits test and validation"):
        listed("")


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_a_job_goes_on_with_the_files_of_its_checkpoint(tiny, chatty, tmp_path, kind):
    folder, job = sources_with_a_test_file(tmp_path / "a", kind), tiny if kind == "text" else chatty
    (folder / "test.jsonl").rename(folder / "more.jsonl")
    settings = {"dataset": {"data_dirs": [folder]}, "scheduler": "constant", "train_num_steps": 4}
    expected = column(run_job(job(job_name="unbroken", **settings)), "loss")
    run_job((config := job(**settings)).changed(train_num_steps=2))
    (folder / "more.jsonl").rename(folder / "test.jsonl")
    assert "They are read, as the job began so" in str(spec_of(config).warnings)
    assert column(run_job(config), "loss") == expected
    assert names_of(spec_of(config.changed(job_name="new"))) == ["corpus.jsonl"]


def made(how, path, folder):
    """A source that holds the file again."""
    folder.mkdir()
    if how in ("symlink", "link", "copy"):
        {"symlink": os.symlink, "link": os.link, "copy": shutil.copy}[how](path, folder / "b.jsonl")
    return {"..": folder / ".." / "data" / "inner", "nesting": path.parents[1]}.get(how, folder)


@pytest.mark.parametrize("how", ["symlink", "link", "copy", "..", "nesting"])
@pytest.mark.parametrize("kind", ["text", "chats"])
def test_one_file_under_two_names(tiny, chatty, tmp_path, either_size, kind, how):
    path, job = write(tmp_path / "data/inner/a.jsonl", TEXTS), tiny
    if kind == "chats":
        job, _ = chatty, write_records(path, [chat("a", each) for each in TEXTS])
    again = made(how, path, tmp_path / "again")
    with pytest.raises(UserError, match=r"eval_dirs: .*\.jsonl.* is both trained and validated on"):
        spec_of(job(dataset={"data_dirs": [path.parent], "eval_dirs": [again]}))
    for sources in [[path.parent, again], *[[tmp_path / "*/**/*.jsonl"]] * (again.name == "again")]:
        warnings = spec_of(job(dataset={"data_dirs": sources})).warnings
        assert sum("is trained on twice." in each for each in warnings) == 1


def test_the_same_documents_in_another_format_or_in_a_packed_file(tiny, chatty, toy, tmp_path):
    data = [write(tmp_path / name, TEXTS) for name in ("a.jsonl", "b.parquet")]
    with pytest.raises(UserError, match=r"b.parquet, which holds the same as .*a.jsonl, is both"):
        spec_of(tiny(dataset={"data_dirs": data[:1], "eval_dirs": data[1:]}))
    unread = {"data_dirs": [data[0], toy / "animals"], "dataset_weights": [0, 1]}
    assert spec_of(tiny(dataset=unread | {"eval_dirs": data[:1]})).held_out
    sft = {"packed_path": spec_of(chatty()).data.file.path}
    with pytest.raises(UserError, match="is both trained and validated on"):
        spec_of(chatty(sft=sft, dataset={"data_dirs": ["x"], "eval_dirs": [toy / "chats.jsonl"]}))


def test_files_that_differ_only_between_the_sampled_places_are_no_copies(tiny, tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.jsonl", [*TEXTS * 10, name, *TEXTS * 30])
    data = {"data_dirs": [tmp_path / "a.jsonl"], "eval_dirs": [tmp_path / "b.jsonl"]}
    assert spec_of(tiny(dataset=data)).held_out


def test_empty_shards(tiny, chatty, tmp_path, either_size):
    write(tmp_path / "text/0.jsonl", TEXTS)
    (tmp_path / "chats").mkdir()
    write_records(tmp_path / "chats/0.jsonl", [chat("a", "b")])
    for folder, job in (tmp_path / "text", tiny), (tmp_path / "chats", chatty):
        for name in ("1.parquet", "2.parquet", "3.arrow"):
            write(folder / name, pa.array([], pa.string()))
        contents = {"4.jsonl": b"", "5.jsonl": b"\n", "6.jsonl.zst": b""}
        for name, content in (contents | {"7.jsonl.gz": gzip.compress(b"")}).items():
            (folder / name).write_bytes(content)
        warnings = str(spec_of(job(dataset={"data_dirs": [folder]})).warnings)
        assert f"has 7 empty file(s), such as {folder}/1.parquet" in warnings
        assert "twice" not in warnings
