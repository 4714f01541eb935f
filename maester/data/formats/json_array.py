"""The entries of a file that is one JSON array, without holding all of it.

This is not left to ijson, which gives up on the whole file at a raw tab, a NaN or a byte that is
not UTF-8. Here the first two are read as in JSON Lines and the third is one bad record, and jobs
that have begun go on past them. `tests/data/test_formats.py` shows the difference.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

from maester.data.formats.lines import Lines
from maester.errors import UserError

JSON = json.JSONDecoder(strict=False)  # It lets a text hold a raw tab.
_WHITESPACE = re.compile(r"\s*")
_BUFFER_SIZE = 2**18


def is_array(lines: Lines) -> bool:
    return lines.file.peek().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def entries(path: str, limit: int) -> Iterator[Any]:
    """Yields the array's entries, and refuses one that is longer than `limit` characters."""
    with _opened(path) as scanner:
        scanner.take_character()
        if scanner.peek() == "]":
            scanner.take_character()
        else:
            for number in count(1):
                try:
                    value = scanner.take_value(limit)
                    if (separator := scanner.take_character()) not in (",", "]"):
                        raise ValueError("no comma or bracket follows it")
                except (ValueError, RecursionError) as error:
                    raise UserError(
                        f"{path}, entry {number}: this is not valid JSON "
                        f"({getattr(error, 'msg', error)}). The file may have been cut short."
                    ) from None
                yield value
                if separator == "]":
                    break
        if scanner.peek():
            raise UserError(
                f"{path} goes on after its JSON array. Give one array, or an object on each line."
            )


def bytes_of_entries(path: str, count: int, limit: int) -> int:
    """Returns the bytes of the first `count` entries, which `entries` must have accepted."""
    with _opened(path) as scanner:
        for _ in range(count):
            scanner.take_character()
            scanner.take_value(limit)
        return scanner.bytes_taken


@contextmanager
def _opened(path: str) -> Iterator["_Scanner"]:
    with closing(Lines(path)) as lines:
        # What is not UTF-8 becomes half of a surrogate pair, which makes its record a bad one.
        yield _Scanner(io.TextIOWrapper(lines.file, "utf-8-sig", "surrogateescape"))


class _Scanner:
    """Takes JSON values and the characters between them from a buffer that it refills."""

    def __init__(self, file: Any):
        self._file = file
        self._buffer = ""
        self._at = 0
        self._dropped = 0

    @property
    def bytes_taken(self) -> int:
        return self._dropped + len(self._buffer[: self._at].encode(errors="surrogateescape"))

    def peek(self) -> str:
        """Returns the next character that is no whitespace, or "" at the end of the file."""
        while True:
            if gap := _WHITESPACE.match(self._buffer, self._at):
                self._at = gap.end()
            if self._at < len(self._buffer) or not self._read_on():
                return self._buffer[self._at : self._at + 1]

    def take_character(self) -> str:
        character = self.peek()
        self._at += len(character)
        return character

    def take_value(self, limit: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_on():  # A number may go on.
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._at > limit:
                    problem = f"{error.msg}, or it is larger than dataset.max_record_mib"
                    raise ValueError(problem) from None
                if not self._read_on():
                    raise

    def _read_on(self) -> bool:
        if more := self._file.read(max(_BUFFER_SIZE, len(self._buffer) - self._at)):
            self._dropped = self.bytes_taken
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)
