"""Data in the shapes that are hard at scale, and what a loader makes of it."""

import base64
import json
import os
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.formats.lines import codec_of
from maester.data.text.dataset import TextDataset
from maester.data.text.lanes import Corpus
from maester.data.text.scan import scan_source
from maester.data.text.shares import Mix
from maester.data.text.stream import BatchStream
from maester.data.text.weighing import with_stripes
from maester.data.tokenizer import Tokenizer

FIRST_ID, LAST_ID = 100, 300


def dataset_of(corpus: Corpus, document_masking: bool = False) -> TextDataset:
    """Returns the corpus as a job's data, without estimating the sizes of its sources."""
    sizes = [0.0] * len(corpus.sources)
    return TextDataset(corpus, document_masking, Mix(corpus.weights, sizes))


def open_corpus(
    folders: list[Path],
    tokenizer: Tokenizer,
    lanes: int,
    seq_len: int,
    weights: Any = None,
) -> Corpus:
    rules = tokenizer.rules(DatasetSettings(num_data_workers=0), tokenizer.size)
    sources = [
        with_stripes(scan_source(str(x), rules, lanes), rules, tokenizer, weights) for x in folders
    ]
    return Corpus(sources, [1] * len(sources), tokenizer, rules, lanes, seq_len, seed=0)


def write_unequal(
    folder: Path, suffix: str, files: int, documents: int, least_random: float = 0.07
) -> list[int]:
    """Files that compress less and less, and differ in their bytes per token. A document begins
    with the id of its file, 2 and up. Returns each file's tokens, with BOS and EOS."""
    folder.mkdir(parents=True)
    chance, tokens = np.random.default_rng(0), []
    for number, share in enumerate(np.geomspace(least_random, 1, files)):
        lengths = chance.integers(50, 450, documents)
        ids = chance.integers(FIRST_ID, LAST_ID, lengths.sum())
        ids[chance.random(len(ids)) > share] = FIRST_ID
        texts = [[2 + number, *x.tolist()] for x in np.split(ids, lengths.cumsum()[:-1])]
        noise = int(900 * max(0, share - least_random))
        _write(folder / f"{number:03}.{suffix}", texts, partial(chance.bytes, noise))
        tokens.append(int(lengths.sum()) + 3 * documents)
    return tokens


def _write(path: Path, texts: list[list[int]], noise: Callable[[], bytes]) -> None:
    """The noise is a field that is not trained on."""
    if path.suffix == ".parquet":
        return pq.write_table(pa.table({"text": texts}), path, row_group_size=2000)
    lines = (json.dumps({"text": x, "id": base64.b64encode(noise()).decode()}) for x in texts)
    content = "\n".join(lines).encode()
    if codec := codec_of(path.name):
        content = pa.Codec(codec, 3).compress(content, asbytes=True)
    path.write_bytes(content)


def epochs_of_files(corpus: Corpus, tokens: list[int], documents: int) -> list[float]:
    """How often each file of `write_unequal` is read in one epoch's tokens."""
    steps, seen = round(sum(tokens) / corpus.lanes / corpus.seq_len), Counter[int]()
    with closing(BatchStream(corpus, Position(), corpus.lanes, False)) as stream:
        for batch in islice(stream, steps):
            ids = batch["labels"]
            seen.update(ids[(ids >= 2) & (ids < FIRST_ID)].tolist())
    return [seen[2 + number] / documents for number in range(len(tokens))]


def bytes_read() -> int:
    """By this process, as Linux counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def amplification(corpus: Corpus, tokens: int, epochs: float, ranks: int = 1) -> float:
    """Bytes read over bytes used by one of the ranks, for a corpus of that many `tokens`."""
    steps, before = round(epochs * tokens / corpus.lanes / corpus.seq_len), bytes_read()
    with closing(BatchStream(corpus, Position(), corpus.lanes, False, ranks // 2, ranks)) as stream:
        used = sum(batch["labels"].size for batch in islice(stream, steps)) / tokens
    return (bytes_read() - before) / (used * sum(sum(each.sizes) for each in corpus.sources))


def write_like_fineweb(folder: Path, files: int, text_bytes: int, groups: int = 1000) -> None:
    """Links to one Parquet file with FineWeb's nine columns, and a row in each row group."""
    folder.mkdir()
    names = "id dump url date file_path language language_score token_count"
    texts = [f"{n:04} words " * (text_bytes // 11) for n in range(groups)]
    table = pa.table({"text": texts} | dict.fromkeys(names.split(), ["x"] * groups))
    pq.write_table(table, folder / "00000.parquet", row_group_size=1, write_statistics=False)
    for number in range(1, files):
        os.link(folder / "00000.parquet", folder / f"{number:05}.parquet")
