"""An object's URL with the methods of a `Path`, so that the same code reads files and objects."""

import errno
import io
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from maester.storage import ranges
from maester.storage.catalog import info_of
from maester.storage.services import Info
from maester.urls import is_url

_LEAST_AHEAD, _MOST_AHEAD = 2**17, 2**22
_LONG_READ_BYTES = 2**25


class _Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class ObjectPath:
    """Names an object. It answers from the catalog, and so mostly without a request."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "AnyPath":
        if name.startswith("/"):
            return Path(name)
        scheme, _, path = self.url.partition("://")
        return ObjectPath(f"{scheme}://{posixpath.normpath(f'{path}/{name}')}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(posixpath.dirname(self.url))

    @property
    def info(self) -> Info:
        if (info := info_of(self.url)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
        return info

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return ObjectPath(posixpath.splitext(self.url)[0] + suffix)

    def resolve(self) -> "ObjectPath":
        return self

    def is_file(self) -> bool:
        return info_of(self.url) is not None

    exists = is_file

    def stat(self) -> _Status:
        return _Status(self.info.size)

    def open(self, mode: Literal["rb"], buffering: int = -1) -> Any:
        """Returns a file that needs no buffer, because its ranges are cached."""
        return _ObjectFile(self.url, self.info.size)

    def read_bytes(self) -> bytes:
        return ranges.read(self.url, 0, self.info.size)


AnyPath = Path | ObjectPath


def path_of(name: str) -> AnyPath:
    return ObjectPath(name) if is_url(name) else Path(name)


def prefetch(name: str, start: int, stop: int) -> None:
    """Starts fetching a range of an object. The kernel reads ahead in a file by itself."""
    if is_url(name):
        ranges.prefetch(name, max(0, start), stop)


class _ObjectFile(io.RawIOBase):
    """Reads an object. It fetches ahead of one who reads on from the start, or for very long."""

    def __init__(self, url: str, size: int):
        self._url = url
        self._size = size
        self._offset = 0
        self._read_since = 0
        self._fetched_until = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset != self._offset:
            self._offset = self._read_since = self._fetched_until = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._offset
        stop = self._size if size is None or size < 0 else start + size
        so_far = start - self._read_since
        if so_far > (_LONG_READ_BYTES if self._read_since else 2**10):
            ahead = min(max(so_far // 2, _LEAST_AHEAD), _MOST_AHEAD)
            if stop + ahead // 2 > self._fetched_until:
                self._fetched_until = stop + ahead
                ranges.prefetch(self._url, start, self._fetched_until)
        content = ranges.read(self._url, start, stop)
        self._offset += len(content)
        return content

    readall = read

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
