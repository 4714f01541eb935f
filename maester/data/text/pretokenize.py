"""Tokenizing a source ahead of time, into Megatron's pairs of files."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maester.data.formats.base import Access, Rules
from maester.data.formats.custom import format_plugins
from maester.data.formats.megatron import id_type, index_bytes
from maester.data.listing import TOKENIZED_FILE
from maester.data.text.slices import SliceReader, prepare_for
from maester.data.text.source import Source
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.comparison import IF_MEANT
from maester.errors import UserError
from maester.files import is_vacant, read_json, read_stored, replacing, sync, write_json, writing
from maester.launcher import spawning_safely
from maester.plugin_loader import load_plugins
from maester.storage.paths import path_of

_FORMAT_VERSION = 2
_PARTS = 256
"""A source is written in about this many parts, unless they would be too small or too large."""
_SMALLEST_PART, _LARGEST_PART = 2**22, 2**28


@dataclass(frozen=True)
class Counts:
    documents: int = 0
    tokens: int = 0
    skipped: int = 0


class Tokenization:
    """Writes one source in parts. Each is a pair of files, whose `.bin` appears once it is done."""

    def __init__(self, source: Source, rules: Rules, tokenizer: Tokenizer, folder: Path):
        self.source = source
        self.folder = folder
        self._rules = rules
        self._tokenizer = tokenizer
        self.parts = _parts(source, SliceReader(rules))
        self._stamp = {
            "format_version": _FORMAT_VERSION,
            "source": source.fingerprint,
            "tokenizer": tokenizer.fingerprint,
            "vocabulary": tokenizer.vocabulary_digest,
            "parts": [part.stop for part in self.parts],
        }
        if is_vacant(folder):
            return
        found = read_json(folder / TOKENIZED_FILE) if (folder / TOKENIZED_FILE).exists() else {}
        if found != self._stamp:
            raise UserError(
                f"{folder} holds other files, or the tokens of other data or another tokenizer. "
                "Remove it, or give another OUT."
            )

    def missing(self) -> list[int]:
        return [n for n in range(len(self.parts)) if not _part(self.folder, n).exists()]

    def run(self, workers: int) -> Iterator[Counts]:
        """Writes the missing parts, and yields what each holds."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / TOKENIZED_FILE, self._stamp)
        if missing := self.missing():
            context = multiprocessing.get_context("spawn")
            with spawning_safely():
                pool = ProcessPoolExecutor(
                    min(workers, len(missing)),
                    context,
                    initializer=_start_worker,
                    initargs=(self, format_plugins()),
                )
                parts = [pool.submit(_write_part, each) for each in missing]
            try:
                for done in as_completed(parts):
                    yield done.result()
            except BrokenProcessPool:
                raise UserError(
                    "A worker has died, perhaps for lack of memory. Run the command again, with "
                    "fewer --workers."
                ) from None
            finally:
                pool.shutdown(cancel_futures=True)

    def write_part(self, number: int) -> Counts:
        path = _part(self.folder, number)
        skipped = 0
        lengths: list[int] = []
        dtype = id_type(max(self._rules.vocab_size, self._tokenizer.size))
        with writing(path), replacing(path) as partial:
            with partial.open("wb") as file:
                for chunk in SliceReader(self._rules).in_order(self.source, self.parts[number]):
                    found = [ids for ids in self._tokenizer.encode(chunk.documents) if len(ids)]
                    file.writelines(ids.astype(dtype).tobytes() for ids in found)
                    lengths += map(len, found)
                    skipped += chunk.empty + chunk.bad + len(chunk.documents) - len(found)
            index = path.with_suffix(".idx")
            index.write_bytes(index_bytes(np.array(lengths, dtype=np.int64), dtype))
            sync(index)
        return Counts(len(lengths), sum(lengths), skipped)


def begun_sources(folders: list[Path]) -> list[str]:
    """Returns the fingerprints of the sources that are tokenized into these, wholly or in part."""
    stamps = [path for each in folders if (path := each / TOKENIZED_FILE).exists()]
    return [read_json(path).get("source", "") for path in stamps]


def check_tokenized(folders: Iterable[str], rules: Rules, tokenizer: Tokenizer) -> None:
    """Refuses a folder from `maester data tokenize` that is incomplete or for another tokenizer."""
    for folder in map(path_of, sorted(folders)):
        if not (path := folder / TOKENIZED_FILE).exists():
            continue
        stamp = read_stored(path, _FORMAT_VERSION)
        is_other = stamp["vocabulary"] != tokenizer.vocabulary_digest
        if is_other and not rules.settings.allow_tokenizer_mismatch:
            raise UserError(
                f"{folder} was made with another tokenizer. Set tokenizer_name to that one, or "
                f"tokenize the text again. {IF_MEANT}"
            )
        if not all((folder / _part_name(n)).exists() for n in range(len(stamp["parts"]))):
            raise UserError(f"{folder} is not complete. Run its `maester data tokenize` again.")


def _parts(source: Source, reader: SliceReader) -> list[range]:
    """Groups the slices into parts. The workers have no say, so a restart finds the same parts."""
    files = [reader.row_groups(source, file) for file in np.flatnonzero(source.decoded).tolist()]
    counts = np.concatenate([np.diff(each.first_slices) for each in files])
    sizes = np.concatenate([each.sizes for each in files])
    ends = (sizes / counts).repeat(counts).cumsum()
    is_stream = (source.access == Access.STREAM).repeat(np.diff(source.first_slices))
    ends = np.where(is_stream, sizes.cumsum().repeat(counts), ends)  # It cannot be split.
    target = np.clip(sizes.sum() / _PARTS, _SMALLEST_PART, _LARGEST_PART)
    firsts = np.flatnonzero(np.diff(ends // target, prepend=-1)).tolist()
    return [range(*each) for each in zip(firsts, [*firsts[1:], len(ends)], strict=True)]


def _part(folder: Path, number: int) -> Path:
    return folder / _part_name(number)


def _part_name(number: int) -> str:
    return f"part-{number:06}.bin"


_tokenization: Any = None
"""A worker process writes parts of this."""


def _start_worker(tokenization: Tokenization, plugins: list[str]) -> None:
    global _tokenization
    load_plugins(plugins)
    _tokenization = tokenization
    prepare_for(tokenization.source, tokenization._rules)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _write_part(number: int) -> Counts:
    return _tokenization.write_part(number)
