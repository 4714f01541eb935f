"""What the readers of all formats share."""

import hashlib
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maester.config.settings import DatasetSettings
from maester.data.version import DATA_VERSION
from maester.errors import UserError, first_line

Ids = NDArray[np.integer[Any]]
Document = str | Ids
T = TypeVar("T")

BLOCK_BYTES = 2**18
"""About how much is read at a time. It decides the order, and so is part of the stored format."""
ALL_SEGMENTS = -1


class Access(IntEnum):
    """What it costs to start reading in the middle."""

    FREE = 0
    DECODE = 1
    """Decoding what comes before, which is of moderate size."""
    STREAM = 2
    """The same for a whole file, whose decoded size is not known."""


class Segment(NamedTuple):
    """A file, or a row group of one."""

    size: int
    """Its bytes once decoded. Of a stream, a guess."""
    most_pieces: int
    access: Access = Access.FREE


class Piece(NamedTuple):
    """One of `parts` parts of a segment. Each record is in exactly one."""

    path: str
    segment: int
    number: int
    parts: int
    block: int = 0
    """Only a stream's pieces have more than one."""
    stripe: tuple[int, int] | None = None
    """Stands in for the three before it."""

    @property
    def window(self) -> tuple[int, int]:
        """The offsets in a stream at which its records begin. Pieces take turns at the blocks."""
        start = (self.block * self.parts + self.number) * BLOCK_BYTES
        return self.stripe or (start, start + BLOCK_BYTES)

    def share_of(self, total: int) -> tuple[int, int]:
        return total * self.number // self.parts, total * (self.number + 1) // self.parts


@dataclass(frozen=True)
class Rules:
    """How records become documents."""

    settings: DatasetSettings
    vocab_size: int
    bos: int | None = None
    eos: int | None = None
    """These two part the documents of a flat token file."""
    version: int = DATA_VERSION

    @property
    def most_bytes(self) -> int:
        return int(self.settings.max_record_mib * 2**20)

    @property
    def cache_key(self) -> str:
        """All that may change what a file holds, or whether it is refused."""
        own = ("text_column", "text_documents", "max_record_mib", "skip_bad_records")
        settings = [getattr(self.settings, name) for name in own]
        return repr((settings, self.vocab_size, self.bos, self.eos, self.version))


class BadRecord(Exception):
    """Says what is wrong, and any fix other than mending or skipping the record."""


def skip_or_refuse(rules: Rules, place: Callable[[], str], problem: BadRecord) -> None:
    if not rules.settings.skip_bad_records:
        raise UserError(
            f"{place()}: {problem}. To go on without such records, set "
            "dataset.skip_bad_records = true."
        ) from None


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error).rstrip('.')}. If it is damaged or was cut "
            "short, copy it again."
        ) from None


def file_digest(path: str, algorithm: str | Callable[[], Any]) -> str:
    with reading(path), Path(path).open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@dataclass
class Block:
    """Documents that were read together, and a count of the records that gave none."""

    rules: Rules
    documents: list[Document] = field(default_factory=list)
    empty: int = 0
    bad: int = 0
    is_last: bool = True
    span: float = 1.0
    """The share of its piece that it is."""
    reached: int = 0
    """Of a stream, the offset after its last record."""
    counts_bytes: bool = True
    """Whether that counts the decoded file's bytes, and not its records' lengths."""
    marks: list[int] = field(default_factory=list)
    """Where each document is in the file, as its reader counts."""

    def take(
        self,
        records: Iterable[tuple[int, T]],
        place: Callable[[int], str],
        parse: Callable[[T], Any] = lambda record: record,
    ) -> None:
        """Each record comes with its mark, from which `place` names it if it is bad."""
        for number, record in records:
            try:
                document = self.checked(parse(record))
            except BadRecord as problem:
                skip_or_refuse(self.rules, partial(place, number), problem)
                self.bad += 1
            else:
                self._add([document], [number])

    def take_ids(
        self, ids: Ids, bounds: list[int], marks: Sequence[int], place: Callable[[int], str]
    ) -> None:
        """Documents that lie between neighbouring `bounds`. Most often one check does for all."""
        documents = [ids[start:stop] for start, stop in pairwise(bounds)]
        try:
            self.checked(ids)
        except BadRecord:
            self.take(zip(marks, documents, strict=False), place)
        else:
            self._add(documents, marks)

    def strip_delimiters(self) -> None:
        """So that token ids are dealt out alike, wherever their file has BOS and EOS."""
        ends, documents, marks = (self.rules.bos, self.rules.eos), self.documents, self.marks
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
            raise BadRecord(f"{shown[:40]}{shown[40:] and '...'} is neither text nor token ids")
        self.refuse_above_limit(4 * len(value))
        vocab = self.rules.vocab_size
        if len(value) and not (value.min() >= 0 and value.max() < vocab):
            raise BadRecord(
                f"the token id {value[(value < 0) | (value >= vocab)][0]} is not in the model's "
                f"vocabulary of {vocab:,}. The data may be for another tokenizer"
            )
        return value


def inside(ids: Ids, unwanted: Container[int | None]) -> slice:
    """Where a document is without those ids at its ends."""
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
        raise BadRecord("this is not UTF-8 text") from None


class Reader(Protocol):
    def describe(self, path: str, size: int) -> list[Segment]:
        """Check what can be checked at once. `size` is the file's."""

    def read(self, piece: Piece) -> Block: ...

    def rows(self, path: str, marks: list[int]) -> list[int]:
        """The numbers of the records with those marks, which ascend."""
        return marks
