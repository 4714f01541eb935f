"""Data files in every format, written without the code under test, and ways to read them."""

import gzip
import json
import struct
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.formats.base import Rules
from maester.data.text.lanes import Corpus
from maester.data.text.scan import scan_source
from maester.data.text.slices import SliceReader
from maester.data.text.stream import BatchStream
from maester.data.text.weighing import with_stripes

VOCABULARY = 305


def write(path, documents, rows_in_a_group=7):
    """The suffix says how. A document is a text or a list of ids."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name.lower()
    if name.endswith(".array.json"):
        write_bytes(path, json.dumps([{"text": each} for each in documents], indent=1).encode())
    elif name.endswith(".bin"):
        write_megatron(path, [[each] for each in documents])
    elif name.endswith(".parquet"):
        pq.write_table(pa.table({"text": documents}), path, row_group_size=rows_in_a_group)
    elif name.endswith(".arrow"):
        table = pa.table({"text": documents})
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, rows_in_a_group)
    elif ".txt" in name:
        write_bytes(path, "\n\n".join(documents).encode() + b"\n")
    else:
        write_bytes(path, b"".join(json_line(each) for each in documents))
    return path


def json_line(document):
    return json.dumps({"id": 1, "text": document}, ensure_ascii=False).encode() + b"\n"


def write_bytes(path, content):
    """A compressed file gets two frames, as `cat` leaves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    halves = content[: len(content) // 2], content[len(content) // 2 :]
    if path.suffix.lower() == ".gz":
        content = b"".join(map(gzip.compress, halves))
    elif path.suffix.lower() == ".zst":
        content = b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves)
    path.write_bytes(content)
    return path


def write_megatron(path, documents):
    """A document is a list of sequences."""
    sequences = [np.array(each, "<u2").tobytes() for document in documents for each in document]
    path.write_bytes(b"".join(sequences))
    sizes, count = [len(each) for each in sequences], len(sequences)
    path.with_suffix(".IDX" if path.suffix == ".BIN" else ".idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, len(documents) + 1)
        + struct.pack(f"<{count}i", *(size // 2 for size in sizes))
        + struct.pack(f"<{count}q", *np.cumsum([0, *sizes])[:-1])
        + struct.pack(f"<{len(documents) + 1}q", *np.cumsum([0, *map(len, documents)]))
    )
    return path


@contextmanager
def as_if_large(chunk_bytes=200):
    """Tiny files then take the way of large ones: in slices, chunks and little room for each."""
    values = {
        "text.scan.SMALL_BYTES": 0,
        "text.source.CHUNK_BYTES": chunk_bytes,
        "text.stripes.STRIPE_BYTES": chunk_bytes,
        "text.chunks._LEAST_ROOM": {0: 0, 1: 0, 2: 0},
        "formats.base.CHUNK_BYTES": chunk_bytes,
        "formats.text.CHUNK_BYTES": chunk_bytes,
        "formats.custom.CHUNK_BYTES": chunk_bytes,
        "formats.json_array._BUFFER_SIZE": 7,
        "formats.flat._STRIDE": 4,
        "text.lanes._HELD_CHARACTERS": chunk_bytes,
    }
    with ExitStack() as patches:
        for name, value in values.items():
            patches.enter_context(mock.patch(f"maester.data.{name}", value))
        yield


def rules_of(**settings):
    return Rules(DatasetSettings(**{"num_data_workers": 0} | settings), VOCABULARY, 0, 1)


def documents_of(name, lanes=2, **settings):
    """Of all slices, in the order of the files if they are small."""
    rules = rules_of(**settings)
    source, reader, found = scan_source(str(name), rules, lanes), SliceReader(rules), []
    for index in range(0 if source.whole else source.slice_count):
        for number in range(10**6):
            found += (chunk := reader.read(source, index, number)).documents
            if chunk.is_last:
                break
    found = source.whole.documents if source.whole else found
    return [each if isinstance(each, str) else each.tolist() for each in found]


def corpus_of(paths, tokenizer, lanes, seq_len=16, weights=None, seed=3, in_runs=True, **settings):
    rules = rules_of(**settings)
    sources = [replace(scan_source(str(x), rules, lanes), in_runs=in_runs) for x in paths]
    sources = [with_stripes(each, rules, tokenizer) for each in sources]
    return Corpus(sources, weights or [1] * len(paths), tokenizer, rules, lanes, seq_len, seed)


def read(corpus, steps, start=None, size=None, rank=0, ranks=1, masking=False):
    stream = BatchStream(corpus, start or Position(), size or corpus.lanes, masking, rank, ranks)
    with closing(stream):
        return list(islice(stream, steps))


def rows(batches, name="input_ids"):
    return np.concatenate([batch[name] for batch in batches])
