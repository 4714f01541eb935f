"""What the readers of all formats share."""

import gzip
import hashlib
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import compress, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maester.config.settings import DatasetSettings
from maester.errors import UserError, first_line
from maester.storage.paths import path_of

Ids = NDArray[np.integer[Any]]
Document = str | Ids
T = TypeVar("T")

CHUNK_BYTES = 2**18
"""About this much is read at a time. It decides the order, so it is part of the stored format."""
ALL_ROW_GROUPS = -1


class Access(IntEnum):
    """Says what it costs to start reading in the middle of a file."""

    FREE = 0
    DECODE = 1
    """The row group must be decoded from its start."""
    STREAM = 2
    """The whole file must be decoded from its start, and its decoded size is not known."""


class RowGroupInfo(NamedTuple):
    """Describes one of a file's row groups. A file of another format than Parquet has one."""

    size: int
    """These are its bytes once decoded. For a stream that is a guess."""
    most_slices: int
    """It cannot be cut into more slices than this. For Parquet that is its rows."""
    access: Access = Access.FREE


class ChunkAddress(NamedTuple):
    """Tells a reader which chunk of a file to read. The defaults mean the file's first."""

    path: str
    row_group: int = 0
    number: int = 0
    parts: int = 1
    """The row group is cut into this many slices, and `number` says which of them is meant."""
    chunk: int = 0
    """Only a stream's slices have more than one chunk."""
    stripe: tuple[int, int] | None = None
    """These offsets in a stream stand in for `number`, `parts` and `chunk`."""

    @property
    def window(self) -> tuple[int, int]:
        """Returns the offsets in a stream between which the chunk's records begin."""
        start = (self.chunk * self.parts + self.number) * CHUNK_BYTES  # Slices take turns.
        return self.stripe or (start, start + CHUNK_BYTES)

    def share_of(self, total: int) -> tuple[int, int]:
        """Returns the slice's start and stop among that many rows, bytes or tokens."""
        return total * self.number // self.parts, total * (self.number + 1) // self.parts


@dataclass(frozen=True)
class Rules:
    """Says how records become documents."""

    settings: DatasetSettings
    vocab_size: int
    bos: int | None = None
    eos: int | None = None
    """BOS and EOS part the documents of a flat token file."""

    @property
    def most_bytes(self) -> int:
        return int(self.settings.max_record_mib * 2**20)

    @property
    def cache_key(self) -> str:
        """Returns all that may change what a file holds, or whether it is refused."""
        own = ("text_column", "text_documents", "max_record_mib", "skip_bad_records")
        settings = [getattr(self.settings, name) for name in own]
        return repr((settings, self.vocab_size, self.bos, self.eos))


class BadRecord(Exception):
    """Says what is wrong, and any fix other than mending or skipping the record."""


def skip_or_refuse(rules: Rules, location: Callable[[], str], problem: BadRecord) -> None:
    """Stops the job at a bad record, unless those are to be skipped. `location` names it."""
    if not rules.settings.skip_bad_records:
        raise UserError(
            f"{location()}: {problem}. To go on without such records, set "
            "dataset.skip_bad_records = true."
        ) from None


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Reports a file that cannot be read or decoded as the user's to mend."""
    try:
        yield
    except gzip.BadGzipFile as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error).rstrip('.')}. If it is damaged or was cut "
            "short, copy it again. If it is in another format, compress it with gzip."
        ) from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error).rstrip('.')}. If it is damaged or was cut "
            "short, copy it again."
        ) from None


def file_digest(path: str, algorithm: str | Callable[[], Any]) -> str:
    with reading(path), path_of(path).open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@dataclass
class Chunk:
    """Holds documents that were read together, and counts the records that gave none."""

    rules: Rules
    documents: list[Document] = field(default_factory=list)
    empty: int = 0
    bad: int = 0
    is_last: bool = True
    """This says whether the chunk ends its slice."""
    span: float = 1.0
    """The chunk is about this share of its slice."""
    reached: int = 0
    """In a stream, this is the offset after the chunk's last record."""
    counts_bytes: bool = True
    """This says whether `reached` counts the decoded file's bytes, or the records' lengths."""
    marks: list[int] = field(default_factory=list)
    """These say where each document is in the file, as its reader counts."""

    def take(
        self,
        records: Iterable[tuple[int, T]],
        location: Callable[[int], str],
        parse: Callable[[T], Any] = lambda record: record,
    ) -> None:
        """Parses, checks and adds records. `location` names a bad one by its mark."""
        for mark, record in records:
            try:
                document = self.checked(parse(record))
            except BadRecord as problem:
                skip_or_refuse(self.rules, partial(location, mark), problem)
                self.bad += 1
            else:
                self._add([document], [mark])

    def take_ids(
        self, ids: Ids, bounds: list[int], marks: Sequence[int], location: Callable[[int], str]
    ) -> None:
        """Adds the documents between neighbouring `bounds`. Most often one check does for all."""
        documents = [ids[start:stop] for start, stop in pairwise(bounds)]
        try:
            self.checked(ids)
        except BadRecord:
            self.take(zip(marks, documents, strict=False), location)
        else:
            self._add(documents, marks)

    def strip_delimiters(self) -> None:
        """Strips BOS and EOS from token ids, so that where a file has them changes no order."""
        ends = self.rules.bos, self.rules.eos
        documents, marks = self.documents, self.marks
        self.documents, self.marks = [], []
        self._add([x if isinstance(x, str) else x[inside(x, ends)] for x in documents], marks)

    def refuse_above_limit(self, size: int, advice: str = "") -> None:
        if size > self.rules.most_bytes:
            raise BadRecord(
                f"the record is larger than dataset.max_record_mib "
                f"({self.rules.settings.max_record_mib:g} MiB){advice}"
            )

    def _add(self, documents: list[Any], marks: Sequence[int]) -> None:
        lengths = list(map(len, documents))
        self.documents += compress(documents, lengths)
        self.marks += compress(marks, lengths)
        self.empty += lengths.count(0)

    def checked(self, value: Any) -> Document:
        """Returns a record's value as text or as token ids, or raises `BadRecord`."""
        if value is None:
            return ""
        if isinstance(value, bytes):
            self.refuse_above_limit(len(value))
            return decoded(value)
        if isinstance(value, str):
            try:
                self.refuse_above_limit(len(value if value.isascii() else value.encode()))
            except UnicodeEncodeError:
                raise BadRecord("the text has half of a surrogate pair") from None
            return value
        if isinstance(value, list) and set(map(type, value)) <= {int}:
            value = np.array(value, dtype=None if value else np.int32)
        if not isinstance(value, np.ndarray):
            shown = repr(value)
            if len(shown) > 40:
                shown = f"{shown[:40]}..."
            raise BadRecord(f"{shown} is neither text nor token ids")
        self.refuse_above_limit(4 * len(value))
        vocab = self.rules.vocab_size
        if len(value) and not (value.min() >= 0 and value.max() < vocab):
            raise BadRecord(
                f"the token id {value[(value < 0) | (value >= vocab)][0]} is not in the model's "
                f"vocabulary of {vocab:,}. The data may be for another tokenizer"
            )
        return value


def inside(ids: Ids, unwanted: Container[int | None]) -> slice:
    """Returns the part of a document that is left without those ids at its ends."""
    start, stop = 0, len(ids)
    while start < stop and ids.item(start) in unwanted:
        start += 1
    while start < stop and ids.item(stop - 1) in unwanted:
        stop -= 1
    return slice(start, stop)


def decoded(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise BadRecord("this is not UTF-8 text. Save the file as UTF-8") from None


class Reader(Protocol):
    """Reads the files of one format."""

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        """Returns the row groups of a file of `size` bytes, and checks what is quick to check."""

    def read(self, address: ChunkAddress) -> Chunk: ...

    def prefetch(self, address: ChunkAddress) -> None:
        """Starts fetching what `read` will need of an object. Any thread may call this."""
        return

    def rows(self, path: str, marks: list[int]) -> list[int]:
        """Returns the numbers of the records with those marks, which must ascend."""
        return marks
