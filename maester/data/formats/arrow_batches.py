"""The record batches of an Arrow object, so that some rows can be read without all before them.

pyarrow maps a local file, but tells a batch's rows only once it has read the batch. So this reads
the batches' headers, which are flatbuffers: https://arrow.apache.org/docs/format/Columnar.html.
"""

import bisect
import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from maester.storage import ranges
from maester.storage.paths import ObjectPath

FILE_MARK = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_RECORD_BATCH = 3
# These number the fields of the tables `Message`, `RecordBatch` and `Footer`.
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_ROWS = 0
_RECORD_BATCHES = 3
_BLOCK = struct.Struct("<qi4xq")


class _Message(NamedTuple):
    start: int
    stop: int
    rows: int | None
    """A schema or a dictionary has none."""


class ObjectBatches:
    def __init__(self, path: ObjectPath):
        self._path = path
        self._is_file = ranges.read(path.url, 0, len(FILE_MARK)) == FILE_MARK
        try:
            messages = list(self._of_the_footer() if self._is_file else self._of_the_stream())
        except struct.error:
            raise OSError("it is no whole Arrow file") from None
        self._others = [each for each in messages if each.rows is None]
        self._batches = [each for each in messages if each.rows is not None]
        self._firsts = [0, *accumulate(each.rows or 0 for each in self._batches)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def prefetch(self, start: int, stop: int) -> None:
        for number in self._numbers(start, stop):
            ranges.prefetch(self._path.url, *self._batches[number][:2])

    def rows(self, start: int, stop: int) -> Any:
        """Returns a table of those rows, or None if there are none."""
        if not (numbers := self._numbers(start, stop)):
            return None
        self.prefetch(start, stop)
        table = pa.Table.from_batches(list(map(self._batch, numbers)))
        return table.slice(start - self._firsts[numbers[0]], stop - start)

    def _numbers(self, start: int, stop: int) -> range:
        first = bisect.bisect_right(self._firsts, start) - 1
        return range(first, bisect.bisect_left(self._firsts, stop) if start < stop else first)

    def _batch(self, number: int) -> Any:
        if self._is_file:
            options = pa.ipc.IpcReadOptions(use_threads=False)
            return pa.ipc.open_file(self._path.open("rb"), options=options).get_batch(number)
        batch = self._batches[number]
        needed = [*(each for each in self._others if each.start < batch.start), batch]
        stream = b"".join(ranges.read(self._path.url, each.start, each.stop) for each in needed)
        return pa.ipc.open_stream(stream).read_next_batch()

    def _of_the_stream(self) -> Iterator[_Message]:
        offset = 0
        while offset < self._path.stat().st_size and (message := self._message_at(offset)):
            yield message
            offset = message.stop

    def _of_the_footer(self) -> list[_Message]:
        url, end = self._path.url, self._path.stat().st_size - len(FILE_MARK) - 4
        length = _number("<I", ranges.read(url, end, end + 4), 0)
        footer = ranges.read(url, max(0, end - length), end)
        vector = _follow(footer, _field(footer, _follow(footer, 0), _RECORD_BATCHES))
        count = _number("<I", footer, vector)
        blocks = list(_BLOCK.iter_unpack(footer[vector + 4 :][: count * _BLOCK.size]))
        for offset, header_length, _ in blocks:
            ranges.prefetch(url, offset, offset + header_length)
        return [message for offset, *_ in blocks if (message := self._message_at(offset))]

    def _message_at(self, start: int) -> _Message | None:
        """Returns None at the mark that ends a stream."""
        url = self._path.url
        at = start + 4 if ranges.read(url, start, start + 4) == _CONTINUATION else start
        if not (length := _number("<I", ranges.read(url, at, at + 4), 0)):
            return None
        if at + 4 + length > self._path.stat().st_size:
            raise struct.error
        header = ranges.read(url, at + 4, at + 4 + length)
        message = _follow(header, 0)
        stop = at + 4 + length + _scalar("<Q", header, message, _BODY_LENGTH)
        if stop > self._path.stat().st_size:
            raise struct.error
        if _scalar("B", header, message, _HEADER_TYPE) != _RECORD_BATCH:
            return _Message(start, stop, None)
        batch = _follow(header, _field(header, message, _HEADER))
        return _Message(start, stop, _scalar("<Q", header, batch, _ROWS))


def _number(form: str, buffer: bytes, at: int) -> int:
    return struct.unpack_from(form, buffer, at)[0]


def _follow(buffer: bytes, at: int) -> int:
    """Returns where the reference at that offset leads."""
    return at + _number("<I", buffer, at)


def _field(buffer: bytes, table: int, number: int) -> int:
    """Returns the offset of a table's field, or 0 if the table leaves it out."""
    layout = table - _number("<i", buffer, table)
    entry = 4 + 2 * number
    within = _number("<H", buffer, layout + entry) if entry < _number("<H", buffer, layout) else 0
    return table + within if within else 0


def _scalar(form: str, buffer: bytes, table: int, number: int) -> int:
    return _number(form, buffer, at) if (at := _field(buffer, table, number)) else 0
