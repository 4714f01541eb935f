"""Token files of nanoGPT, llm.c, OLMo and datatrove, written as their code writes them."""

import struct

import numpy as np
import pytest

from maester.errors import UserError
from tests.support.corpora import corpus_of, documents_of, read, rows, write
from tests.support.jobs import spec_of

DOCUMENTS = [[20 + (n * k) % 270 for k in range(1, 2 + n % 19)] for n in range(300)]
ENDED = np.array([i for each in DOCUMENTS for i in (*each, 1)])
OPENED = np.array([i for each in DOCUMENTS for i in (1, *each)])
BOTH = np.array([i for each in DOCUMENTS for i in (0, *each, 1)])


def llm_c(path, magic, version, kind):
    header = struct.pack("<256i", magic, version, len(OPENED), *[0] * 253)
    path.write_bytes(header + OPENED.astype(kind).tobytes())


def datatrove(path, kind, ids=ENDED, extra=1):
    ids.astype(kind).tofile(path)
    np.cumsum([len(each) + extra for each in DOCUMENTS], dtype="<u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text(f"toy|{np.dtype(kind).itemsize}\n{len(ids)}")


def olmo(path, kind, ids=ENDED):
    ids.astype(kind).tofile(path)
    path.with_suffix(".csv.gz").touch()


WRITERS = {
    "nanogpt.bin": lambda path: ENDED.astype("<u2").tofile(path),
    "gpt2.bin": lambda path: llm_c(path, 20240520, 1, "<u2"),
    "llama3.bin": lambda path: llm_c(path, 20240801, 7, "<u4"),
    "narrow.npy": lambda path: olmo(path, "<u2"),
    "wide.npy": lambda path: olmo(path, "<u4", BOTH),
    "widest.bin": lambda path: ENDED.astype("<i8").tofile(path),
    "saved.npy": lambda path: np.save(path, ENDED.astype(">i4")),
    "narrow.ds": lambda path: datatrove(path, "<u2"),
    "wide.ds": lambda path: datatrove(path, "<u4"),
    "no-eos.ds": lambda path: datatrove(path, "<u2", np.concatenate(DOCUMENTS), 0),
    "no-index.ds": lambda path: ENDED.astype("<u2").tofile(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_document_is_read_once(tmp_path, either_size, name):
    WRITERS[name](tmp_path / name)
    found = [[each for each in ids if each > 1] for ids in documents_of(tmp_path, lanes=7)]
    assert sorted(found) == sorted(DOCUMENTS)


@pytest.mark.parametrize("name", WRITERS)
def test_the_samples_are_those_of_parquet(tmp_path, tokenizer, name):
    (tmp_path / "flat").mkdir()
    WRITERS[name](tmp_path / "flat" / name)
    flat, table = (
        corpus_of([path], tokenizer, 4)
        for path in (tmp_path / "flat", write(tmp_path / "a.parquet", DOCUMENTS))
    )
    np.testing.assert_array_equal(rows(read(flat, 80)), rows(read(table, 80)))
    assert not flat.sources[0].warnings


@pytest.mark.parametrize("name", ["nanogpt.bin", "gpt2.bin", "wide.npy", "saved.npy", "wide.ds"])
def test_a_file_that_was_cut_short(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match=f"{name}.* cut short"):
        documents_of(path)


def test_files_that_do_not_fit(tmp_path, tiny):
    (ENDED + 70_000 * (ENDED > 1)).astype("<u4").tofile(tmp_path / "other.npy")
    np.save(tmp_path / "vectors.npy", np.ones((2, 2)))
    np.concatenate(DOCUMENTS).astype("<u2").tofile(tmp_path / "running.bin")
    for name, message in {
        "other.npy": "the token id 70020 is not in the model's vocabulary",
        "vectors.npy": "holds float64",
        "running.bin": r"has no BOS or EOS \(0, 1\).*running.idx.* -1 for one running text",
    }.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            documents_of(tmp_path / name)
    data = {"data_dirs": [tmp_path / "running.bin"], "bos_token": -1, "eos_token": -1}
    (source,) = spec_of(tiny(dataset=data, train_num_steps=1)).data.corpus.sources
    np.testing.assert_array_equal(*source.whole.documents, np.concatenate(DOCUMENTS))


def test_arrays_beside_other_data_are_not_tokens(tmp_path):
    write(tmp_path / "a.bin", DOCUMENTS)
    np.save(tmp_path / "a_shuffle_idx.npy", np.arange(9))
    assert documents_of(tmp_path) == DOCUMENTS
    write(tmp_path / "text/a.txt", ["a"])
    np.save(tmp_path / "text/vectors.npy", np.ones(9))
    assert documents_of(tmp_path / "text") == ["a"]
