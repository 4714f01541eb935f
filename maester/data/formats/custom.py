"""Files that give their records one by one: a JSON array, and the formats that plug-ins add.

Such a file is read forwards only, as a compressed one is.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np

from maester import progress
from maester.data.formats.base import (
    CHUNK_BYTES,
    Access,
    BadRecord,
    Chunk,
    ChunkAddress,
    Reader,
    RowGroupInfo,
    Rules,
)
from maester.data.formats.streams import OpenStreams
from maester.errors import UserError, first_line
from maester.plugin_loader import loaded_plugins
from maester.storage.transfers import as_local_file

Read = Callable[[str], Iterable[Any]]

FORMATS: dict[str, Read] = {}
"""These are the plug-ins' readers, by the ending of the files' names."""


def format_plugins() -> list[str]:
    """Returns the plug-ins that a worker must import, which is none unless one adds a format."""
    return loaded_plugins() if FORMATS else []


class _Records:
    """Streams a file's records. A record's offset is the sum of the lengths of those before it."""

    memory = 2**20

    def __init__(self, path: str, read: Read):
        self.path = path
        self.offset = 0
        self.has_ended = False
        self._records = enumerate(read(path))

    def close(self) -> None:
        self._records = enumerate(())

    def between(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Yields the records that begin between those offsets, each with its number."""
        while self.offset < stop:
            if (numbered := next(self._records, None)) is None:
                self.has_ended = True
                return
            _, record = numbered
            at = self.offset
            self.offset += 1 + (len(record) if isinstance(record, Sized) else 0)
            if at >= start:
                yield numbered
            else:
                progress.report()


def guarded(read: Read, path: str) -> Iterator[Any]:
    """Yields the records of a plug-in's reader, and names the file if that fails."""
    with as_local_file(path) as local:
        try:
            for each in read(local):
                yield np.asarray(each).tolist() if isinstance(each, np.ndarray | tuple) else each
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The plug-in's reader fails on {path}. {reason}") from None


def _checked(record: Any) -> Any:
    if isinstance(record, BadRecord):
        raise record
    return record


class RecordReader(Reader):
    def __init__(self, rules: Rules, read: Read, streams: OpenStreams):
        """`read` yields a file's records, with a `BadRecord` instead of each bad one."""
        self._rules = rules
        self._streams = streams
        self._open = partial(_Records, read=read)

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        return [RowGroupInfo(size, size // CHUNK_BYTES or 1, Access.STREAM)]

    def read(self, address: ChunkAddress) -> Chunk:
        chunk = Chunk(self._rules, counts_bytes=False)
        start, stop = address.window
        if not self._streams.is_over(address.path, start):
            with self._streams.at(address.path, start, stop, self._open) as records:
                own = records.between(start, stop)
                chunk.take(own, lambda number: f"{address.path}, record {number + 1}", _checked)
            chunk.is_last = records.has_ended
            chunk.reached = records.offset
        return chunk
