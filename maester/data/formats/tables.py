"""Parquet and Arrow files, with a column of text or of token ids."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from maester.data.formats.arrow_batches import FILE_MARK, ObjectBatches
from maester.data.formats.base import (
    ALL_ROW_GROUPS,
    Access,
    Chunk,
    ChunkAddress,
    Reader,
    RowGroupInfo,
    Rules,
)
from maester.errors import UserError, suggest
from maester.storage.paths import ObjectPath, path_of, prefetch
from maester.urls import is_url

_CACHE_BYTES = 2**27
_CACHED_GROUP_BYTES = 2**25
_PAGE_BYTES = 2**20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ParquetReader(Reader):
    """Reads Parquet, whose row groups can only be decoded from their start.

    Small groups are therefore cached, and a large one stays open in case the next slice follows.
    """

    def __init__(self, rules: Rules):
        self._rules = rules
        self._column = rules.settings.text_column
        self._cache: OrderedDict[tuple[str, int], Any] = OrderedDict()
        self._cached_bytes = 0
        self._open: _RowGroup | None = None
        self._footer = lru_cache(2)(partial(_Footer.of, column=self._column))
        self._spans = lru_cache(256)(lambda path: self._footer(path).spans)

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        return self._footer(path).row_groups

    def read(self, address: ChunkAddress) -> Chunk:
        key = address.path, address.row_group
        if key in self._cache:
            self._cache.move_to_end(key)
            before, rows = self._cache[key]
            start, stop = address.share_of(len(rows))
            return _chunk_of(rows[start:stop], self._rules, address.path, before + start)

        group = self._open
        if not (group and group.key == key and group.reached <= address.share_of(group.rows)[0]):
            if is_url(address.path):
                self.prefetch(address)
            group = self._open = _RowGroup(
                address.path, address.row_group, self._column, self._footer(address.path)
            )
        start, stop = address.share_of(group.rows)
        is_cached = self._rules.settings.cache_row_groups and group.size <= _CACHED_GROUP_BYTES
        if is_cached and address.parts > 1:
            whole = group.between(0, group.rows)
            self._keep(key, group.before, whole)
            rows = whole[start:stop]
        else:
            rows = group.between(start, stop)
        return _chunk_of(rows, self._rules, address.path, group.before + start)

    def prefetch(self, address: ChunkAddress) -> None:
        """Fetches a small row group whole, and a large one to about the end of the slice."""
        spans = self._spans(address.path)
        if address.row_group != ALL_ROW_GROUPS:
            spans = spans[address.row_group][None]
        for start, size in spans.tolist():
            needed = max(_CACHED_GROUP_BYTES, address.share_of(size)[1] + _PAGE_BYTES)
            prefetch(address.path, start, start + min(size, needed))

    def _keep(self, key: tuple[str, int], before: int, rows: Any) -> None:
        self._cache[key] = before, rows
        self._cached_bytes += rows.nbytes
        while self._cached_bytes > _CACHE_BYTES:
            _, (_, oldest) = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.nbytes


class _Footer(NamedTuple):
    metadata: Any
    row_groups: list[RowGroupInfo]
    spans: NDArray[np.int64]
    """These are the offset and the stored size of the column in each row group."""

    @classmethod
    def of(cls, path: str, column: str) -> "_Footer":
        with pq.ParquetFile(arrow_input(path)) as file:
            _check_column(path, file.schema_arrow, column)
            metadata = file.metadata
            leaf = _leaf(file, column)
        row_groups, spans = [], []
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            stored = group.column(leaf)
            row_groups.append(RowGroupInfo(_size(stored), group.num_rows, Access.DECODE))
            start = stored.dictionary_page_offset or stored.data_page_offset
            spans.append((start, stored.total_compressed_size))
        return cls(metadata, row_groups, np.array(spans, np.int64))


class _RowGroup:
    """Decodes a row group forwards, holding only about as many rows as are asked for."""

    def __init__(self, path: str, number: int, column: str, footer: _Footer):
        file = pq.ParquetFile(
            arrow_input(path), metadata=footer.metadata, buffer_size=2**18, pre_buffer=False
        )
        row_groups = footer.row_groups
        numbers = list(range(len(row_groups))) if number == ALL_ROW_GROUPS else [number]
        self.key = path, number
        self.reached = 0
        self.size = sum(row_groups[n].size for n in numbers)
        self.rows = sum(row_groups[n].most_slices for n in numbers)
        self.before = sum(each.most_slices for each in row_groups[: numbers[0]])
        size = min(1024, max(1, self.rows * 2**18 // (self.size + 1)))
        numbers = [n for n in numbers if row_groups[n].most_slices]
        batches = file.iter_batches(size, numbers, [column], use_threads=False)
        self._batches = (_select(batch, column) for batch in batches)
        self._ahead = next(self._batches)

    def between(self, start: int, stop: int) -> Any:
        arrays = []
        while self.reached < stop:
            if not len(self._ahead):
                self._ahead = next(self._batches)
            count = min(len(self._ahead), stop - self.reached)
            if self.reached + count > start:
                arrays.append(self._ahead[max(0, start - self.reached) : count])
            self._ahead = self._ahead[count:]
            self.reached += count
        return pa.chunked_array(arrays, self._ahead.type)


def _leaf(file: Any, column: str) -> int:
    """Returns the index of a column among the leaves of a Parquet file's schema."""
    paths = (file.schema.column(n).path for n in range(len(file.schema)))
    return next(n for n, path in enumerate(paths) if f"{path}.".startswith(f"{column}."))


def _size(column: Any) -> int:
    """Estimates a column's decoded bytes, of which a dictionary may store far fewer."""
    return max(column.total_uncompressed_size, 4 * column.num_values)


class ArrowReader(Reader):
    """Reads Arrow's stream format, which the `datasets` library saves, and its file format."""

    def __init__(self, rules: Rules):
        self._rules = rules
        self._column = rules.settings.text_column
        self._mapped = lru_cache(4)(self._map)
        self._batches = lru_cache(256)(ObjectBatches)

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        _check_column(path, open_arrow(path).schema, self._column)
        with path_of(path).open("rb") as file:
            file.seek(size - len(_END_OF_STREAM))
            if (end := file.read()) != _END_OF_STREAM and not end.endswith(FILE_MARK):
                # The mark is optional. Reading no rows fails only if the file was cut short.
                self.read(ChunkAddress(path, parts=size))
        return [RowGroupInfo(size, size)]

    def read(self, address: ChunkAddress) -> Chunk:
        if is_url(address.path):
            batches = self._batches(ObjectPath(address.path))
            start, stop = address.share_of(len(batches))
            if (table := batches.rows(start, stop)) is None:
                return Chunk(self._rules)
            rows = _select(table, self._column)
        else:
            whole = self._mapped(address.path)
            start, stop = address.share_of(len(whole))
            rows = whole[start:stop]
        return _chunk_of(rows, self._rules, address.path, start)

    def prefetch(self, address: ChunkAddress) -> None:
        batches = self._batches(ObjectPath(address.path))
        batches.prefetch(*address.share_of(len(batches)))

    def _map(self, path: str) -> Any:
        return _select(open_arrow(path).read_all(), self._column)


def arrow_input(path: str) -> Any:
    """Returns what pyarrow's readers take: a file's path, or an object that is open."""
    return ObjectPath(path).open("rb") if is_url(path) else path


def open_arrow(path: str) -> Any:
    content = arrow_input(path) if is_url(path) else pa.memory_map(path)
    is_file = content.read(len(FILE_MARK)) == FILE_MARK
    content.seek(0)
    return pa.ipc.open_file(content) if is_file else pa.ipc.open_stream(content)


def _select(table: Any, column: str) -> Any:
    if column in table.schema.names:
        return table.column(column)
    first, *rest = column.split(".")
    return pc.struct_field(table.column(first), rest)


def _chunk_of(rows: Any, rules: Rules, path: str, first: int) -> Chunk:
    """Returns the documents in those rows of a column. `first` is their number in the file."""
    chunk = Chunk(rules)

    def location(row: int) -> str:
        return f"{path}, row {row + 1}"

    for array in rows.chunks:
        if not _holds_ids(array.type):  # As bytes, so that a row that is no UTF-8 can be named.
            chunk.take(enumerate(array.cast(pa.large_binary()).to_pylist(), first), location)
        elif (ids := array.flatten()).null_count:
            chunk.take(enumerate(array.to_pylist(), first), location)
        else:
            ends = pc.list_value_length(array).fill_null(0).to_numpy().cumsum().tolist()
            row_numbers = range(first, first + len(ends))
            chunk.take_ids(ids.to_numpy().copy(), [0, *ends], row_numbers, location)
        first += len(array)
    return chunk


def _holds_ids(kind: Any) -> bool:
    return "list" in str(kind).split("<")[0] and pa.types.is_integer(kind.value_type)


def _check_column(path: str, schema: Any, column: str) -> None:
    def leaves(fields: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for field in fields:
            if pa.types.is_struct(field.type):
                yield from leaves(field.type, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name, field.type

    kinds = dict(leaves(schema, ""))
    if column not in kinds:
        raise UserError(
            f"{path} has no column {column!r}. Set dataset.text_column to one of "
            f"{', '.join(kinds)}.{suggest(column, kinds)}"
        )
    kind = kinds[column].value_type if pa.types.is_dictionary(kinds[column]) else kinds[column]
    is_text = any(word in str(kind).split("<")[0] for word in ("string", "binary", "null"))
    if not (is_text or _holds_ids(kind)):
        raise UserError(
            f"{path}: the column {column!r} holds {kind}, not text or lists of token ids. "
            "Set dataset.text_column."
        )
