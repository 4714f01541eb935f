"""Reading data from an S3 server on loopback: speed, bytes fetched, and the time to start."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpora, stores
from benchmarks.data import SEQ_LEN, alone, write_corpus
from maester.config import load_config
from maester.config.settings import DatasetSettings
from maester.data.dataset import Position
from maester.data.formats.base import Document, Ids
from maester.data.formats.megatron import index_bytes
from maester.data.text.stream import BatchStream
from maester.data.tokenizer import Tokenizer, load_tokenizer
from maester.data.toy import build_toy_corpus
from maester.storage import ranges, services

T = TypeVar("T")

LATENCY_SECONDS, FAILING_SHARE = 0.05, 0.05
TIMED_LANES = 4
TIMED_STEPS = {"parquet": 360, "jsonl.zst": 360, "bin": 3000}
RANKS, LANES = 16, 128
OBJECTS = 25_000
BUCKET = "data"
_CHARACTERS_OF_A_TOKEN = 4
_REPOSITORY = Path(__file__).parents[1]
_TIME_THE_LOADER = """
import sys
from benchmarks.data import DatasetSettings, load_tokenizer, run_loader
folder, name, lanes, steps = sys.argv[1:]
tokenizer = load_tokenizer(name, DatasetSettings())
print(run_loader(folder, tokenizer, int(lanes), int(steps))["rate"])
"""


@dataclass(frozen=True)
class Setup:
    bucket: Path
    """This is an empty folder, which `serving` shows as `BUCKET`."""
    toy: Path
    runs: int
    scale: float

    @property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.toy / "tokenizer"), DatasetSettings())

    @property
    def texts(self) -> list[str]:
        tables = (pq.read_table(self.toy / part) for part in ("prose", "code"))
        texts = [text for table in tables for text in table[0].to_pylist()]
        np.random.default_rng(0).shuffle(texts)
        return texts

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @contextmanager
    def serving(self) -> Iterator[stores.Front]:
        """Serves the bucket's files as they are now, to this process and to `_elsewhere`."""
        kept = {x: y for x, y in os.environ.items() if not x.startswith(("AWS_", "FSSPEC_"))}
        cache = {"XDG_CACHE_HOME": str(self.toy.with_name("cache"))}
        with (
            stores.serving(self.bucket.parent, is_large=True) as front,
            mock.patch.dict(os.environ, kept | cache | front.environment, clear=True),
        ):
            try:
                yield front
            finally:
                stores.wait_for_fetches()
        services.connected.cache_clear()


def _elsewhere(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function in a fresh process that has this one's environment as it is now."""
    return alone(_in_environment, dict(os.environ), function, *arguments)


def _in_environment(environment: dict[str, str], function: Callable[..., T], *arguments: Any) -> T:
    os.environ.clear()
    os.environ.update(environment)
    return function(*arguments)


def _link_copies(folder: Path, count: int) -> None:
    """Makes `count` of each file `0.*` in the folder, which take no more room."""
    for first in list(folder.iterdir()):
        for number in range(1, count):
            os.link(first, folder / f"{number}{first.name[1:]}")


def _lengths(count: int) -> Ids:
    """Draws the tokens of web documents, with a median of 400 and a mean of 730."""
    return np.random.default_rng(0).lognormal(6, 1.1, count).astype(np.int64) + 1


def write_tokens(folder: Path, suffix: str, files: int, documents: int, eos: int) -> int:
    """Writes Megatron's `bin` or a flat `npy`, with ids of 2 bytes. Returns their number."""
    folder.mkdir()
    lengths = _lengths(documents)
    ids = np.random.default_rng(0).integers(10, 250, lengths.sum(), "<u2")
    ids[lengths.cumsum() - 1] = eos
    if suffix == "npy":
        np.save(folder / "0.npy", ids)
    else:
        ids.tofile(folder / "0.bin")
        (folder / "0.idx").write_bytes(index_bytes(lengths, ids.dtype))
    _link_copies(folder, files)
    return files * len(ids)


def write_fineweb(folder: Path, files: int, groups: int, texts: list[str]) -> tuple[int, int]:
    """Writes FineWeb's nine columns, in row groups of 1,000 documents and about 3 MB of text.

    Returns the characters of the text, and the bytes that its column takes in the files.
    """
    folder.mkdir()
    chance, pool = np.random.default_rng(0), "".join(texts)
    lengths = (_lengths(1000 * groups) * _CHARACTERS_OF_A_TOKEN).clip(max=len(pool) // 2)
    starts = chance.integers(len(pool) - lengths)
    column = [pool[x : x + y] for x, y in zip(starts, lengths, strict=True)]
    names = "id dump url date file_path language language_score token_count"
    others = {name: [chance.bytes(20).hex() for _ in column] for name in names.split()}
    pq.write_table(pa.table({"text": column} | others), path := folder / "0.parquet", 1000)
    footer = pq.read_metadata(path)
    stored = sum(footer.row_group(n).column(0).total_compressed_size for n in range(groups))
    _link_copies(folder, files)
    return files * int(lengths.sum()), files * stored


def _timed_folders(setup: Setup) -> Iterator[tuple[Path, int]]:
    """Writes a source of each timed format, and yields it with the steps to time."""
    for suffix, steps in TIMED_STEPS.items():
        folder, tokenizer = setup.bucket / suffix, setup.tokenizer
        if suffix == "bin":
            write_tokens(folder, suffix, 4, 50_000, tokenizer.eos or 0)
        else:
            write_corpus(folder, suffix, 2e8, 8, setup.texts, tokenizer)
        yield folder, setup.scaled(steps)
        shutil.rmtree(folder)


class _Read(NamedTuple):
    first_seconds: float
    rate: float
    digest: bytes


def _read(name: Any, tokenizer: Tokenizer, steps: int) -> _Read:
    corpus = corpora.open_corpus([name], tokenizer, TIMED_LANES, SEQ_LEN)
    corpus = replace(corpus, rules=replace(corpus.rules, settings=DatasetSettings()))
    began = time.perf_counter()
    with closing(BatchStream(corpus, Position(), TIMED_LANES, document_masking=False)) as stream:
        digest = hashlib.sha256(next(stream)["input_ids"].data)
        first = time.perf_counter()
        for batch in islice(stream, steps):
            digest.update(batch["input_ids"].astype("<u2").data)
        rate = steps * TIMED_LANES * SEQ_LEN / (time.perf_counter() - first)
    return _Read(first - began, rate, digest.digest())


def _shares(ours: Sequence[float], theirs: Sequence[float]) -> str:
    shares = [x / y for x, y in zip(ours, theirs, strict=True)]
    rates = f"{median(ours) / 1e6:6.2f}M tokens/s against {median(theirs) / 1e6:5.2f}M"
    return f"{rates}, {median(shares):4.0%} ({min(shares):.0%} to {max(shares):.0%})"


def faults(setup: Setup) -> None:
    delay = f"{LATENCY_SECONDS * 1000:g} ms"
    print(f"One worker with {TIMED_LANES} lanes, from a bucket against from a disk. Each request")
    print(f"waits {delay}, and {FAILING_SHARE:.0%} fail or are cut short. The target is 80%:")
    for folder, steps in _timed_folders(setup):
        with setup.serving() as front:
            front.latency = LATENCY_SECONDS
            front.fail_at_random(FAILING_SHARE)
            names = [folder, f"s3://{BUCKET}/{folder.name}"] * setup.runs
            found = [_elsewhere(_read, name, setup.tokenizer, steps) for name in names]
        if len({each.digest for each in found}) > 1:
            raise SystemExit(f"The samples of {folder.name} differ.")
        rates = [each.rate for each in found]
        local, remote = (median(x.first_seconds for x in found[n::2]) for n in (0, 1))
        print(f"  {folder.name:<10}{_shares(rates[1::2], rates[::2])}")
        print(
            f"{'':<13}The same samples, by {len(front.requests) // setup.runs} requests a run. "
            f"The first batch took {remote:.1f} s against {local:.1f}.",
            flush=True,
        )


def _one_id_for_four_characters(_: Tokenizer, documents: Sequence[Document]) -> list[Ids]:
    """Stands in for a tokenizer, which would take an hour and has no part in what is fetched."""
    return [np.zeros(len(each) // _CHARACTERS_OF_A_TOKEN, np.int32) for each in documents]


def fetched_by_all_ranks(
    front: stores.Front, name: Any, tokenizer: Tokenizer, steps: int, lanes: int = LANES
) -> int:
    """Counts the bytes that the server sends for rank 0's start and for every rank's steps."""
    front.requests.clear()
    corpus = corpora.open_corpus([name], tokenizer, lanes, SEQ_LEN)
    for rank in range(RANKS):
        for url in corpus.sources[0].objects:  # Ranks share no cache.
            ranges.release(url)
        with closing(BatchStream(corpus, Position(), lanes, False, rank, RANKS)) as stream:
            for _ in range(steps):
                next(stream)
        stores.wait_for_fetches()  # What it has asked for ahead counts too.
    return sum(each.sent for each in front.requests)


def traffic(setup: Setup) -> None:
    print(f"Bytes that {RANKS} ranks fetch over bytes that they use, in half an epoch of {LANES}")
    print("lanes. Of Parquet they use a share of the text's column. The target is 2:")
    tokenizer = setup.tokenizer
    sources: list[tuple[str, Path, int, int]] = []
    for files in (setup.scaled(16), 2):
        folder = setup.bucket / f"parquet-{len(sources)}"
        characters, stored = write_fineweb(folder, files, 24, setup.texts)
        shown = f"FineWeb's shape, {files * 24} row groups"
        sources.append((shown, folder, characters // _CHARACTERS_OF_A_TOKEN, stored))
    for shown, suffix in [("Megatron's", "bin"), ("Flat", "npy")]:
        folder = setup.bucket / suffix
        tokens = write_tokens(folder, suffix, 4, setup.scaled(100_000), tokenizer.eos or 0)
        sources.append((f"{shown} token files", folder, tokens, 2 * tokens))
    with setup.serving() as front:
        for shown, folder, tokens, size in sources:
            steps = max(1, tokens // (2 * LANES * SEQ_LEN))
            stand_in = mock.patch.object(Tokenizer, "encode", _one_id_for_four_characters)
            with stand_in if folder.name.startswith("parquet") else nullcontext():
                sent = fetched_by_all_ranks(front, f"s3://{BUCKET}/{folder.name}", tokenizer, steps)
            used = size * steps * LANES * SEQ_LEN / tokens
            sizes = f"{sent / 1e6:,.0f} MB for {used / 1e6:,.0f} MB"
            print(f"  {shown:<34}{sent / used:5.2f} times: {sizes}", flush=True)


def _seconds_to_open(url: str, setup: Setup, is_direct: bool) -> float:
    """Opens a source as rank 0 does. If `is_direct`, the objects' bytes bypass the server."""
    from maester.resolve.data import data_spec_of, open_dataset

    def from_the_disk(_: object, url: str, version: str, start: int, stop: int) -> bytes:
        return (setup.bucket.parent / url.removeprefix("s3://")).read_bytes()[start:stop]

    place = {"dataset.data_dirs": url, "dump_dir": str(setup.toy.with_name("jobs"))}
    tokenizer = setup.tokenizer
    spec = data_spec_of(load_config(os.devnull, place), tokenizer, tokenizer.size, LANES)
    with mock.patch.object(services._S3, "read", from_the_disk) if is_direct else nullcontext():
        began = time.perf_counter()
        open_dataset(spec, {}, RANKS)
        return time.perf_counter() - began


def start(setup: Setup) -> None:
    count, delay = setup.scaled(OBJECTS), f"{LATENCY_SECONDS * 1000:g} ms"
    print(f"A second start over {count:,} Parquet objects, with {delay} for each request.")
    (folder := setup.bucket / "many").mkdir()
    # Repeated words keep the files small, and the source too large to be read whole.
    texts = [f"{number} words " * 2000 for number in range(4)]
    pq.write_table(pa.table({"text": texts}), folder / "0.parquet", 2)
    _link_copies(folder, count)
    with setup.serving() as front:
        open_it = partial(_elsewhere, _seconds_to_open, f"s3://{BUCKET}/many", setup)
        open_it(True)  # The first start only fills the cache, and is not timed.
        front.reset()
        front.latency = LATENCY_SECONDS
        seconds = open_it(False)
    listings = sum(each.is_listing for each in front.requests)
    requests = f"{listings} pages of listings, and {len(front.requests) - listings} other requests"
    print(f"  {seconds:.1f} s, with {requests}. The target is 30 s.", flush=True)


def _git(*words: str) -> bytes:
    return subprocess.run(["git", *words], cwd=_REPOSITORY, capture_output=True, check=True).stdout


def local(setup: Setup) -> None:
    added = _git("log", "--diff-filter=A", "--format=%h", "--", "maester/storage/__init__.py")
    before = f"{added.decode().split()[-1]}^"
    print(f"Local files with {TIMED_LANES} lanes, against the last code without buckets ({before})")
    (earlier := setup.toy.with_name("earlier")).mkdir()
    subprocess.run(["tar", "-x"], input=_git("archive", before), cwd=earlier, check=True)

    def rate(code: Path, folder: Path, steps: int) -> float:
        words = map(str, [folder, setup.toy / "tokenizer", TIMED_LANES, steps])
        command = [sys.executable, "-c", _TIME_THE_LOADER, *words]
        return float(subprocess.check_output(command, cwd=code))

    for folder, steps in _timed_folders(setup):
        steps = steps if folder.name == "bin" else -(-steps // 4)
        rates = [rate(code, folder, steps) for code in [earlier, _REPOSITORY] * setup.runs]
        print(f"  {folder.name:<10}{_shares(rates[1::2], rates[::2])}", flush=True)


PARTS = {"faults": faults, "bytes": traffic, "start": start, "local": local}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps and sizes")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        build_toy_corpus(toy := Path(name, "toy"))
        for part in options.only or PARTS:
            (bucket := Path(name, part, BUCKET)).mkdir(parents=True)
            PARTS[part](Setup(bucket, toy, options.runs, options.scale))
            shutil.rmtree(bucket)


if __name__ == "__main__":
    main()
