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
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.comparison import IF_MEANT
from maester.data.version import DATA_VERSION
from maester.errors import UserError
from maester.files import is_vacant, read_json, read_stored, replacing, sync, write_json, writing
from maester.launcher import spawning_safely
from maester.plugin_loader import load_plugins

_SMALLEST_PART, _LARGEST_PART, _PARTS = 2**22, 2**28, 256


@dataclass(frozen=True)
class Counts:
    documents: int = 0
    tokens: int = 0
    skipped: int = 0


class Tokenization:
    """Each part is a pair of files. Its `.bin` is named last, and so says that it is done."""

    def __init__(self, source: Source, rules: Rules, tokenizer: Tokenizer, folder: Path):
        self.source, self.folder, self._rules, self._tokenizer = source, folder, rules, tokenizer
        self.parts = _parts(source, SliceReader(rules))
        self._stamp = {
            "format_version": rules.version,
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
        """Write the missing parts, and yield what each holds."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / TOKENIZED_FILE, self._stamp)
        if missing := self.missing():
            context = multiprocessing.get_context("spawn")
            given = self, format_plugins()
            with spawning_safely():
                pool = ProcessPoolExecutor(min(workers, len(missing)), context, _start, given)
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
        path, skipped = _part(self.folder, number), 0
        lengths: list[int] = []
        dtype = id_type(max(self._rules.vocab_size, self._tokenizer.size))
        with writing(path), replacing(path) as partial:
            with partial.open("wb") as file:
                for block in SliceReader(self._rules).in_order(self.source, self.parts[number]):
                    found = [ids for ids in self._tokenizer.encode(block.documents) if len(ids)]
                    file.writelines(ids.astype(dtype).tobytes() for ids in found)
                    lengths += map(len, found)
                    skipped += block.empty + block.bad + len(block.documents) - len(found)
            index = path.with_suffix(".idx")
            index.write_bytes(index_bytes(np.array(lengths, dtype=np.int64), dtype))
            sync(index)
        return Counts(len(lengths), sum(lengths), skipped)


def begun_version(folders: list[Path]) -> int | None:
    """The version of the data under which a source was tokenized into one of these, if any."""
    stamps = [path for each in folders if (path := each / TOKENIZED_FILE).exists()]
    return min(DATA_VERSION, read_json(stamps[0]).get("format_version", 1)) if stamps else None


def begun_sources(folders: list[Path]) -> list[str]:
    """Return the fingerprints of the sources that are tokenized into these, wholly or in part."""
    stamps = [path for each in folders if (path := each / TOKENIZED_FILE).exists()]
    return [read_json(path).get("source", "") for path in stamps]


def check_tokenized(folders: Iterable[Path], rules: Rules, tokenizer: Tokenizer) -> None:
    """Token files that were written here say whether they are whole, and by which tokenizer."""
    for folder in sorted(folders):
        if not (path := folder / TOKENIZED_FILE).exists():
            continue
        stamp = read_stored(path, DATA_VERSION)
        is_other = stamp["vocabulary"] != tokenizer.vocabulary_digest
        if is_other and not rules.settings.allow_tokenizer_mismatch:
            raise UserError(
                f"{folder} was made with another tokenizer. Set tokenizer_name to that one, or "
                f"tokenize the text again. {IF_MEANT}"
            )
        if not all(_part(folder, n).exists() for n in range(len(stamp["parts"]))):
            raise UserError(f"{folder} is not complete. Run its `maester data tokenize` again.")


def _parts(source: Source, reader: SliceReader) -> list[range]:
    """Runs of slices. They do not depend on the workers, so a restart finds the same ones."""
    files = [reader.segments(source, file) for file in np.flatnonzero(source.decoded).tolist()]
    pieces = np.concatenate([np.diff(each.first_slices) for each in files])
    sizes = np.concatenate([each.sizes for each in files])
    ends = (sizes / pieces).repeat(pieces).cumsum()
    is_stream = (source.access == Access.STREAM).repeat(np.diff(source.first_slices))
    ends = np.where(is_stream, sizes.cumsum().repeat(pieces), ends)  # It cannot be split.
    target = np.clip(sizes.sum() / _PARTS, _SMALLEST_PART, _LARGEST_PART)
    firsts = np.flatnonzero(np.diff(ends // target, prepend=-1)).tolist()
    return [range(*each) for each in zip(firsts, [*firsts[1:], len(ends)], strict=True)]


def _part(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06}.bin"


_own: Any = None


def _start(tokenization: Tokenization, plugins: list[str]) -> None:
    global _own
    load_plugins(plugins)
    _own = tokenization
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _write_part(number: int) -> Counts:
    return _own.write_part(number)
