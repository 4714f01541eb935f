"""JSON Lines, JSON arrays and plain text, each plain or compressed."""

import codecs
import math
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from itertools import islice
from typing import Any

from maester.data.formats.base import (
    CHUNK_BYTES,
    Access,
    BadRecord,
    Chunk,
    ChunkAddress,
    RowGroupInfo,
    Rules,
    decoded,
)
from maester.data.formats.custom import RecordReader
from maester.data.formats.json_array import JSON, entries, is_array
from maester.data.formats.lines import BUFFER_SIZE, Lines, codec_of, location_of
from maester.data.formats.streams import OpenStreams
from maester.errors import UserError, suggest
from maester.storage.paths import path_of, prefetch

Records = Iterator[tuple[int, bytes]]
"""Each record comes with its offset in the file."""

_USUAL_COMPRESSION = 3
_CHECKED_COMPRESSED_FILES = 1000
"""Checking more compressed files would slow a job's start. The others show faults when read."""
_MOST_BAD_AT_START = 100
"""A file that begins with so many bad records is wrong as a whole, and is not skipped."""


def check_line_ends(lines: Lines, needs_lines: bool = True) -> None:
    head = lines.file.peek()[: 2**13]
    if b"\r" in head[:-1] and b"\n" not in head and needs_lines:
        raise UserError(f"{lines.path} ends its lines with CR alone. Save it with LF or CRLF.")


def parse_json(line: bytes) -> Any:
    try:
        return JSON.decode(decoded(line).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long").removesuffix(" starting at")
        cut = "" if line.endswith(b"\n") else ". The file may have been cut short"
        raise BadRecord(f"this is not a whole JSON object ({reason}){cut}") from None


class _LineReader:
    """Reads the records that begin in a range of bytes. A subclass says what they hold."""

    def __init__(self, rules: Rules, streams: OpenStreams):
        self._rules = rules
        self._streams = streams
        self._described = 0

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        self._described += 1
        if not codec_of(path) or self._described <= _CHECKED_COMPRESSED_FILES:
            with closing(Lines(path)) as lines:
                check_line_ends(lines, self._needs_lines())
                self._check(lines, size)
        if not codec_of(path):
            return [RowGroupInfo(size, size)]
        size *= _USUAL_COMPRESSION
        return [RowGroupInfo(size, size // CHUNK_BYTES or 1, Access.STREAM)]

    def read(self, address: ChunkAddress) -> Chunk:
        chunk = Chunk(self._rules)
        path = address.path
        if is_stream := codec_of(path):
            start, stop = address.window
            if self._streams.is_over(path, start):
                return chunk
        else:
            start, stop = address.share_of(path_of(path).stat().st_size)
            _prefetch_lines(path, start, stop)
        opened = self._streams.at(path, start, stop, Lines) if is_stream else closing(Lines(path))
        with opened as lines:
            records = self._records(lines, start, stop)
            chunk.take(records, partial(location_of, path), partial(self._parse, chunk))
        chunk.is_last = lines.has_ended or not is_stream
        chunk.reached = lines.offset
        return chunk

    def prefetch(self, address: ChunkAddress) -> None:
        _prefetch_lines(address.path, *address.share_of(path_of(address.path).stat().st_size))

    def rows(self, path: str, marks: list[int]) -> list[int]:
        """Counts the records up to each mark. A blank line is no record."""
        if not self._needs_lines():
            return marks
        with closing(Lines(path)) as lines:
            wanted = set(marks)
            records = self._records(lines, 0, marks[-1] + 1)
            return [row for row, (at, _) in enumerate(records) if at in wanted]

    def _needs_lines(self) -> bool:
        return True

    def _check(self, lines: Lines, size: int) -> None:
        """Refuses a file that is wrong as a whole."""

    def _records(self, lines: Lines, start: int, stop: int) -> Records:
        for at, line in lines.between(start, stop, self._rules.most_bytes):
            if (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                yield at, line

    def _parse(self, chunk: Chunk, record: bytes) -> Any:
        raise NotImplementedError


class JsonReader(_LineReader):
    def __init__(self, rules: Rules, streams: OpenStreams):
        super().__init__(rules, streams)
        self._arrays = RecordReader(rules, self._entries, streams)
        self._is_array = cache(_is_array)

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        if codec_of(path) or not self._is_array(path):  # A compressed file is a stream anyway.
            return super().describe(path, size)
        RecordReader(self._rules, self._entries, OpenStreams(0)).read(ChunkAddress(path))
        with path_of(path).open("rb") as file:
            file.seek(max(0, size - 2**12))
            if not file.read().rstrip().endswith(b"]"):
                raise UserError(f"{path} begins a JSON array, and does not end it. Copy it again.")
        return self._arrays.describe(path, size)

    def read(self, address: ChunkAddress) -> Chunk:
        return self._arrays.read(address) if self._is_array(address.path) else super().read(address)

    def prefetch(self, address: ChunkAddress) -> None:
        super().prefetch(address)
        self._is_array(address.path)

    def rows(self, path: str, marks: list[int]) -> list[int]:
        return marks if self._is_array(path) else super().rows(path, marks)

    def _entries(self, path: str) -> Iterator[Any]:
        for entry in entries(path, self._rules.most_bytes):
            try:
                yield self._document_in(entry) if isinstance(entry, dict) else entry
            except BadRecord as problem:
                yield problem

    def _check(self, lines: Lines, size: int) -> None:
        """Checks the first record and a last one that may be cut short, where most faults show."""
        if is_array(lines):
            return
        path = lines.path
        chunk = Chunk(self._rules)
        location = partial(location_of, path)
        parse = partial(self._parse, chunk)
        for at, line in islice(self._records(lines, 0, size << 10), _MOST_BAD_AT_START):
            chunk.take([(at, line)], location, parse)
            if chunk.documents or chunk.empty:
                break
        if chunk.bad == _MOST_BAD_AT_START:
            try:
                chunk.checked(parse(line))
            except BadRecord as problem:
                raise UserError(f"{location(at)}, like all before it: {problem}.") from None
        if not codec_of(path) and size:
            lines.file.seek(size - 1)
            if lines.file.read() != b"\n":
                lines.file.seek(max(0, size - 2**20))
                _, newline, last = lines.file.read().rpartition(b"\n")
                if newline and last.strip():
                    chunk.take([(size - len(last), last)], location, parse)

    def _parse(self, chunk: Chunk, record: bytes) -> Any:
        chunk.refuse_above_limit(len(record))
        value = parse_json(record)
        if not isinstance(value, dict):
            raise BadRecord("this is not a JSON object")
        return self._document_in(value)

    def _document_in(self, value: Any) -> Any:
        column = self._rules.settings.text_column
        whole = value
        keys = [column] if column in value else column.split(".")
        for key in keys:
            if not (isinstance(value, dict) and key in value):
                if value is None:
                    return None
                names = list(_leaves(whole))
                raise BadRecord(
                    f"the record has no {column!r}.{suggest(column, names)} Set "
                    f"dataset.text_column to one of {', '.join(names[:30])}"
                )
            value = value[key]
        return None if value != value else value  # Some programs write a missing text as NaN.


def _prefetch_lines(path: str, start: int, stop: int) -> None:
    """Starts one request for the lines that begin in a range. The last may end beyond it."""
    prefetch(path, start - 1, stop + BUFFER_SIZE)


def _is_array(path: str) -> bool:
    with closing(Lines(path)) as lines:
        return is_array(lines)


def _leaves(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


class TextReader(_LineReader):
    def _needs_lines(self) -> bool:
        return self._rules.settings.text_documents != "file"

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        row_groups = super().describe(path, size)
        if self._needs_lines():
            return row_groups
        if not codec_of(path) and size > self._rules.most_bytes:
            self.read(ChunkAddress(path))
        return [RowGroupInfo(row_groups[0].size, 1)]

    def read(self, address: ChunkAddress) -> Chunk:
        if self._needs_lines():
            return super().read(address)
        with closing(Lines(address.path)) as lines:
            text = lines.file.read(self._rules.most_bytes + 1)
        chunk = Chunk(self._rules)
        chunk.take([(0, text)], lambda _: address.path, partial(self._parse, chunk))
        return chunk

    def _records(self, lines: Lines, start: int, stop: int) -> Records:
        if self._rules.settings.text_documents == "line":
            return super()._records(lines, start, stop)
        return ((at, text) for at, text in self._paragraphs(lines, start, stop) if text)

    def _paragraphs(self, lines: Lines, start: int, stop: int) -> Records:
        """Yields the paragraphs of a range. Each belongs where the blank line before it begins."""
        limit = self._rules.most_bytes
        began = None if start else 0
        text = bytearray()
        for at, line in lines.between(start, stop, limit):
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                yield began or 0, bytes(text)
                began = at + len(line)
                text = bytearray()
            elif began is not None and len(text) <= limit:
                text += line
        if began is not None:
            for _, line in lines.between(stop, math.inf, limit):
                if not line.strip() or len(text) > limit:
                    break
                text += line
            yield began, bytes(text)

    def _parse(self, chunk: Chunk, record: bytes) -> str:
        chunk.refuse_above_limit(len(record), ". dataset.text_documents can split text files")
        text = decoded(record).removeprefix("\ufeff")
        return text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
