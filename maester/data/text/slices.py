"""Reading a source's slices, chunk by chunk."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from maester import progress
from maester.data.copies import sample_of
from maester.data.file_cache import stamp_of
from maester.data.formats.base import (
    ALL_ROW_GROUPS,
    Access,
    Chunk,
    ChunkAddress,
    Reader,
    RowGroupInfo,
    Rules,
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
from maester.data.text.source import Slicing, Source
from maester.errors import UserError
from maester.launcher import node_name
from maester.storage import catalog
from maester.storage.paths import prefetch
from maester.storage.ranges import Changed
from maester.storage.retrying import set_patience

T = TypeVar("T")

_STREAM_HEAD_BYTES = 2**18


class RowGroups(NamedTuple):
    """Describes those of a file's row groups that have records."""

    numbers: NDArray[np.int64]
    sizes: NDArray[np.int64]
    first_slices: NDArray[np.int64]
    """These are each group's first slice, counted within the file, and then the file's count."""


class SliceReader:
    """Reads a source's slices, each with the reader of its file's format."""

    def __init__(self, rules: Rules, open_streams: int = 64):
        self._rules = rules
        self.streams = streams = OpenStreams(open_streams)
        self._readers: dict[str | None, Reader] = {
            "parquet": ParquetReader(rules),
            "arrow": ArrowReader(rules),
            "megatron": MegatronReader(rules),
            "flat": FlatReader(rules),
            "jsonl": JsonReader(rules, streams),
            "text": TextReader(rules, streams),
            **{
                ending: RecordReader(rules, partial(guarded, read), streams)
                for ending, read in FORMATS.items()
            },
        }
        self._unchanged: dict[str, str] = {}
        self._row_groups = lru_cache(256)(self._cut_row_groups)

    def read(self, source: Source, index: int, chunk: int = 0) -> Chunk:
        """Returns that chunk of slice `index`."""
        if whole := source.whole:
            own = source.dealt[index]
            return Chunk(
                self._rules, [whole.documents[n] for n in own], marks=[whole.marks[n] for n in own]
            )
        file = source.file_of(index)
        address = self.address_of(source, index, chunk)
        found = self.read_at(source, file, address)
        start, stop = address.window
        if source.access[file] == Access.STREAM and (start or not found.is_last):
            path = address.path
            with reading(path):
                size = decompressed_size(path) if codec_of(path) else source.sizes[file]
            found.span = min(1, (stop - start) * address.parts / size)
        return found

    def read_at(self, source: Source, file: int, address: ChunkAddress) -> Chunk:
        progress.report()
        return self._if_unchanged(source, file, lambda: self.reader_of(address.path).read(address))

    def prefetch(self, source: Source, file: int, index: int) -> None:
        """Starts fetching a slice of an object, or a stream's start. Any thread may call this."""
        path = source.files[file]
        if source.access[file] == Access.STREAM:
            prefetch(path, 0, _STREAM_HEAD_BYTES)
        else:
            self.reader_of(path).prefetch(self.address_of(source, index))

    def in_order(self, source: Source, slices: range) -> Iterator[Chunk]:
        """Yields those slices in the files' order. A stream comes whole, with its first slice."""
        for index in slices:
            file = source.file_of(index)
            address = self.address_of(source, index)
            if source.access[file] != Access.STREAM:
                yield self.read_at(source, file, address)
            elif not address.number:
                yield from self.all_of(source, file)

    def all_of(self, source: Source, file: int) -> Iterator[Chunk]:
        """Yields all chunks of a file, from its front to its end."""
        row_group = ALL_ROW_GROUPS if source.access[file] == Access.DECODE else 0
        address = ChunkAddress(source.files[file], row_group)
        while not (chunk := self.read_at(source, file, address)).is_last:
            yield chunk
            address = address._replace(chunk=address.chunk + 1)
        yield chunk

    def address_of(self, source: Source, index: int, chunk: int = 0) -> ChunkAddress:
        return self._locate(source, index, chunk)[0]

    def slice_bytes(self, source: Source, index: int) -> float:
        address, size = self._locate(source, index, 0)
        return size / address.parts

    def row_groups(self, source: Source, file: int) -> RowGroups:
        if source.access[file] == Access.DECODE:
            cut = partial(self._row_groups, source.files[file], source.slicing)
            return self._if_unchanged(source, file, cut)
        count = source.first_slices[file + 1] - source.first_slices[file]
        return RowGroups(np.array([0]), source.decoded[file : file + 1], np.array([0, count]))

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        with reading(path):
            return self.reader_of(path).describe(path, size)

    def reader_of(self, path: str) -> Reader:
        if (kind := kind_of(path)) is None:
            raise UserError(
                f"A worker process has no reader for {path}. Register its format in a file that "
                "plugins names."
            )
        return self._readers[kind]

    def _locate(self, source: Source, index: int, chunk: int) -> tuple[ChunkAddress, int]:
        """Returns the address of a slice's chunk, and the size of its row group."""
        file = source.file_of(index)
        groups = self.row_groups(source, file)
        in_file = index - int(source.first_slices[file])
        group = groups.first_slices.searchsorted(in_file, side="right") - 1
        first, end = groups.first_slices[group : group + 2].tolist()
        address = ChunkAddress(
            source.files[file],
            row_group=int(groups.numbers[group]),
            number=in_file - first,
            parts=end - first,
            chunk=chunk,
        )
        return address, int(groups.sizes[group])

    def _cut_row_groups(self, path: str, slicing: Slicing) -> RowGroups:
        numbers, table = filled(self.describe(path, 0))
        return RowGroups(numbers, table[:, 0], np.r_[0, slicing.slice_counts(*table.T).cumsum()])

    def _if_unchanged(self, source: Source, file: int, read: Callable[[], T]) -> T:
        """Returns what `read` does, if the file is as it was. An object tells only when read."""

        def attempt() -> T:
            self._require_unchanged(source, file)
            with reading(source.files[file]):
                return read()

        with suppress(Changed):  # It may have been uploaded again as it was.
            return attempt()
        return attempt()

    def _require_unchanged(self, source: Source, file: int) -> None:
        """Refuses a file that has changed since the job's start. A touch or a copy is no change."""
        path = source.files[file]
        if path in source.objects and source.objects[path] == catalog.info_of(path):
            return
        stamp = stamp_of(path)
        if self._unchanged.get(path) != stamp:
            with reading(path):
                size, found = sample_of(path)
            if size != source.sizes[file] or not found.hex().startswith(source.digests[file]):
                raise UserError(
                    f"{path} has changed while it was being read, or differs on {node_name()}. "
                    "Restore it."
                )
            self._unchanged[path] = stamp


def prepare_for(source: Source, rules: Rules) -> None:
    """Prepares a process to read the source for hours, if that is in a bucket or on the hub."""
    if source.objects:
        catalog.remember(source.objects)
        set_patience(rules.settings.max_outage_seconds)


def filled(row_groups: list[RowGroupInfo]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the numbers of the row groups that have records, and their fields as (groups, 3)."""
    table = np.array(row_groups, np.int64).reshape(-1, 3)
    numbers = np.flatnonzero(table[:, :2].all(axis=1))
    return numbers, table[numbers]


def kind_of(path: str) -> str | None:
    """Returns the key of a file's reader. A `.bin` without an index is a flat token file."""
    kind = format_of(path)
    return "flat" if kind == "megatron" and not index_of(path).exists() else kind
