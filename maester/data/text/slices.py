"""Reading a source's slices, block by block."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data import progress
from maester.data.copies import sample_of
from maester.data.file_cache import stamp_of
from maester.data.formats.base import (
    ALL_SEGMENTS,
    Access,
    Block,
    Piece,
    Reader,
    Rules,
    Segment,
    reading,
)
from maester.data.formats.custom import FORMATS, RecordReader, guarded
from maester.data.formats.flat import FlatReader
from maester.data.formats.lines import codec_of, decompressed_size
from maester.data.formats.megatron import MegatronReader, index_of
from maester.data.formats.streams import OpenStreams
from maester.data.formats.tables import ArrowReader, ParquetReader
from maester.data.formats.text import JsonReader, TextReader
from maester.data.listing import format_of
from maester.data.text.source import Cut, Source
from maester.errors import UserError
from maester.launcher import node_name


class Segments(NamedTuple):
    """Those of a file that have records."""

    numbers: NDArray[np.int64]
    sizes: NDArray[np.int64]
    first_slices: NDArray[np.int64]
    """Counted from the file's first, and then the number of slices."""


class SliceReader:
    def __init__(self, rules: Rules, open_streams: int = 64):
        self._rules, streams = rules, OpenStreams(open_streams)
        self._readers: dict[str | None, Reader] = {
            "parquet": ParquetReader(rules),
            "arrow": ArrowReader(rules),
            "megatron": MegatronReader(rules),
            "flat": FlatReader(rules),
            "jsonl": JsonReader(rules, streams),
            "text": TextReader(rules, streams),
            **{x: RecordReader(rules, partial(guarded, f), streams) for x, f in FORMATS.items()},
        }
        self.streams = streams
        self._unchanged: dict[str, str] = {}
        self._row_groups = lru_cache(256)(self._cut_row_groups)

    def read(self, source: Source, index: int, block: int = 0) -> Block:
        if source.whole:
            documents, marks, own = source.whole.documents, source.whole.marks, source.dealt[index]
            return Block(self._rules, [documents[n] for n in own], marks=[marks[n] for n in own])
        file, piece = source.file_of(index), self.piece(source, index, block)
        found = self.read_piece(source, file, piece)
        if source.access[file] == Access.STREAM and (piece.window[0] or not found.is_last):
            with reading(path := piece.path):
                size = decompressed_size(path) if codec_of(path) else source.sizes[file]
            found.span = min(1, (piece.window[1] - piece.window[0]) * piece.parts / size)
        return found

    def read_piece(self, source: Source, file: int, piece: Piece) -> Block:
        self._require_unchanged(source, file)
        progress.report()
        with reading(piece.path):
            return self.reader_of(piece.path).read(piece)

    def in_order(self, source: Source, slices: range) -> Iterator[Block]:
        """The files' records as they stand. A stream comes whole, with its first slice."""
        for index in slices:
            file, piece = source.file_of(index), self.piece(source, index)
            if source.access[file] != Access.STREAM:
                yield self.read_piece(source, file, piece)
            elif not piece.number:
                yield from self.all_of(source, file)

    def all_of(self, source: Source, file: int) -> Iterator[Block]:
        segment = ALL_SEGMENTS if source.access[file] == Access.DECODE else 0
        piece = Piece(source.files[file], segment, 0, 1)
        while not (block := self.read_piece(source, file, piece)).is_last:
            yield block
            piece = piece._replace(block=piece.block + 1)
        yield block

    def piece(self, source: Source, index: int, block: int = 0) -> Piece:
        return self._locate(source, index, block)[0]

    def slice_bytes(self, source: Source, index: int) -> float:
        piece, size = self._locate(source, index, 0)
        return size / piece.parts

    def segments(self, source: Source, file: int) -> Segments:
        if source.access[file] == Access.DECODE:
            self._require_unchanged(source, file)
            return self._row_groups(source.files[file], source.cut)
        count = source.first_slices[file + 1] - source.first_slices[file]
        return Segments(np.array([0]), source.decoded[file : file + 1], np.array([0, count]))

    def describe(self, path: str, size: int) -> list[Segment]:
        with reading(path):
            return self.reader_of(path).describe(path, size)

    def reader_of(self, path: str) -> Reader:
        if (kind := kind_of(path)) is None:
            raise UserError(
                f"A worker process has no reader for {path}. Register its format in a file that "
                "plugins names."
            )
        return self._readers[kind]

    def _locate(self, source: Source, index: int, block: int) -> tuple[Piece, int]:
        """Also gives the size of its segment."""
        numbers, sizes, firsts = self.segments(source, file := source.file_of(index))
        index -= int(source.first_slices[file])
        first, end = firsts[(at := firsts.searchsorted(index, side="right") - 1) :][:2].tolist()
        piece = Piece(source.files[file], int(numbers[at]), index - first, end - first, block)
        return piece, int(sizes[at])

    def _cut_row_groups(self, path: str, cut: Cut) -> Segments:
        numbers, table = filled(self.describe(path, 0))
        return Segments(numbers, table[:, 0], np.r_[0, cut.pieces(*table.T).cumsum()])

    def _require_unchanged(self, source: Source, file: int) -> None:
        """A file that was only touched, or put back from a copy, has the same digest."""
        path, digest = source.files[file], source.digests[file]
        if self._unchanged.get(path) != (stamp := stamp_of(path)):
            with reading(path):
                size, found = sample_of(path)
            if size != source.sizes[file] or not found.hex().startswith(digest):
                raise UserError(
                    f"{path} has changed while it was being read, or differs on {node_name()}. "
                    "Restore it."
                )
            self._unchanged[path] = stamp


def filled(segments: list[Segment]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numbers of those that have records, and a line of fields for each."""
    table = np.array(segments, np.int64).reshape(-1, 3)
    numbers = np.flatnonzero(table[:, :2].all(axis=1))
    return numbers, table[numbers]


def kind_of(path: str) -> str | None:
    kind = format_of(path)
    return "flat" if kind == "megatron" and not index_of(path).exists() else kind
