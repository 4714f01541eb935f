"""What grows with a real run's files, lanes and ranks. Each figure is from a fresh process."""

import argparse
import os
import pickle
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpora
from benchmarks.data import alone
from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.tokenizer import Tokenizer, load_tokenizer
from maester.data.toy import build_toy_corpus

LANES, SOURCES, READERS, RESUMED_LANES = 128, 30, 16, 512
FILES, MEGABYTES = [2500, 25_000], [2, 20]
RANKS = [64, 512]
"""One process holds the sockets of all these ranks, so many more would run out of files."""
DOCUMENTS = 24_000
"""Of a source, which is then too large to be read whole."""


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def _epochs(folder: Path, tokenizer: Tokenizer, tokens: list[int], each: int) -> str:
    corpus = corpora.open_corpus([folder], tokenizer, LANES, 256)
    epochs = corpora.epochs_of_files(corpus, tokens, each)
    return f"{min(epochs):.3f} to {max(epochs):.3f}"


def evenness(scratch: Path, tokenizer: Tokenizer) -> None:
    print(f"How often each file is read in an epoch of {LANES} lanes. The target is 0.95 to 1.05:")
    for suffix, files in (("jsonl.gz", 16), ("jsonl.gz", 96), ("jsonl.zst", 48)):
        each = 4 * DOCUMENTS // files
        tokens = corpora.write_unequal(folder := scratch / "source", suffix, files, each)
        ratios = [len(pa.input_stream(x).read()) / x.stat().st_size for x in folder.iterdir()]
        epochs = alone(_epochs, folder, tokenizer, tokens, each)
        shown = f"{files} x {suffix}, compressed {min(ratios):.1f} to {max(ratios):.0f} times"
        print(f"  {shown:<48}{epochs}", flush=True)
        shutil.rmtree(folder)


def _amplification(folders: list[Path], tokenizer: Tokenizer, tokens: int, ranks: int) -> str:
    corpus = corpora.open_corpus(folders, tokenizer, LANES, 2048)
    return (
        f"{corpora.amplification(corpus, tokens, 1, ranks):6.1f} times in {_peak_mib():5,.0f} MiB"
    )


def reading(scratch: Path, tokenizer: Tokenizer) -> None:
    print(f"Bytes read over bytes used in an epoch of {LANES} lanes over {SOURCES} sources,")
    print(f"by the only rank and by one of {READERS}. The target is 10:")
    shapes = [("jsonl", 4), ("parquet", 4), ("jsonl.gz", 1), ("jsonl.gz", 64), ("jsonl.zst", 8)]
    for suffix, files in shapes:
        first = scratch / "sources" / "0"
        tokens = corpora.write_unequal(first, suffix, files, DOCUMENTS // files, least_random=1)
        folders = [first.with_name(str(number)) for number in range(SOURCES)]
        for folder in folders[1:]:
            shutil.copytree(first, folder, copy_function=os.link)
        total = SOURCES * sum(tokens)
        found = "   ".join(
            alone(_amplification, folders, tokenizer, total, x) for x in (1, READERS)
        )
        print(f"  {f'{files} x {suffix} each':<24}{found}", flush=True)
        shutil.rmtree(first.parent)


def _start(folder: Path, tokenizer: Tokenizer) -> str:
    began = time.perf_counter()
    corpus = corpora.open_corpus([folder], tokenizer, RESUMED_LANES, 2048)
    sent = len(pickle.dumps(corpus.sources)) / 2**20
    return f"{time.perf_counter() - began:6.1f} s {_peak_mib():5,.0f} MiB, {sent:.1f} MiB sent"


def starts(scratch: Path, tokenizer: Tokenizer) -> None:
    print("Opening Parquet files of 1,000 row groups, a first time and again. The target for a")
    print("second start with 25,000 is 15 s and 500 MiB:")
    for files, text_bytes in [(FILES[0] // 20 or 1, 11), *((each, 4000) for each in FILES)]:
        corpora.write_like_fineweb(folder := scratch / "source", files, text_bytes)
        first, second = (alone(_start, folder, tokenizer) for _ in range(2))
        print(
            f"  {files:>6,}{' tiny' if text_bytes == 11 else '':<5}{first}   {second}", flush=True
        )
        shutil.rmtree(folder)


def _run(folder: Path, tokenizer: Tokenizer, steps: int, saved: Any = None) -> tuple[Any, float]:
    """Gives what a checkpoint would keep of the data, and the seconds."""
    began, weights = time.perf_counter(), saved and saved["sources"][0].get("streams")
    data = corpora.dataset_of(
        corpora.open_corpus([folder], tokenizer, RESUMED_LANES, 2048, weights=weights)
    )
    start = data.restore(saved)[0] if saved else Position()
    with closing(data.batches(start, RESUMED_LANES)) as stream:
        *_, last = (batch.after for batch in islice(stream, steps))
    return data.save(last), time.perf_counter() - began


def resumes(scratch: Path, tokenizer: Tokenizer) -> None:
    print(f"{RESUMED_LANES} lanes in one process, resumed at half an epoch. The target is 5 s:")
    for suffix, files in (("jsonl", 8), ("parquet", 8), ("jsonl.gz", 8), ("jsonl.zst", 8)):
        folder = scratch / "source"
        tokens = corpora.write_unequal(
            folder, suffix, files, 8 * DOCUMENTS // files, least_random=1
        )
        half, _ = alone(_run, folder, tokenizer, sum(tokens) // (2 * RESUMED_LANES * 2048))
        _, seconds = alone(_run, folder, tokenizer, 1, half)
        shown = f"{files} x {suffix}, {sum(tokens) / 1e6:.0f}M tokens"
        print(f"  {shown:<32}{seconds:5.1f} s", flush=True)
        shutil.rmtree(folder)


def _tokenize(tokenizer: Tokenizer, text: str, size: int) -> str:
    began = time.perf_counter()
    tokenizer.encode([(text * (size // len(text) + 1))[:size]])
    return f"{time.perf_counter() - began:5.1f} s {_peak_mib():5,.0f} MiB"


def documents(scratch: Path, tokenizer: Tokenizer) -> None:
    print("Tokenizing one long document:")
    text = "\n".join(pq.read_table(scratch / "toy" / "prose")[0].to_pylist())[: 10**6]
    for size in MEGABYTES:
        print(f"  {size:>2} MB{alone(_tokenize, tokenizer, text, size * 10**6)}", flush=True)


def _ranks(size: int) -> str:
    from benchmarks import many_ranks

    costs = many_ranks.checkpoint_costs(size)
    shown = (f"{name} {seconds:.2f} s {mib:5.1f} MiB" for name, (seconds, mib) in costs.items())
    return "   ".join(
        [f"{max(many_ranks.on_threads(size, many_ranks.sockets_of))} sockets", *shown]
    )


def ranks(scratch: Path, tokenizer: Tokenizer) -> None:
    print("The most sockets that a rank has to others' hosts, and what 900 narrow tensors cost")
    print("rank 0 in time and allocations. The target is nearly flat:")
    for size in RANKS:
        print(f"  {size:>5,} ranks   {alone(_ranks, size)}", flush=True)


def main() -> None:
    parts: dict[str, Callable[[Path, Tokenizer], None]] = {
        each.__name__: each for each in (evenness, reading, starts, resumes, documents, ranks)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    tokenizer = load_tokenizer(options.tokenizer, DatasetSettings())
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        os.environ |= {"TOKENIZERS_PARALLELISM": "false", "XDG_CACHE_HOME": name}
        build_toy_corpus(Path(name, "toy"))
        for part in options.only:
            parts[part](Path(name), tokenizer)


if __name__ == "__main__":
    main()
