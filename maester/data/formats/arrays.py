"""An array that lies in a file or an object, of which only the parts that are used are read."""

import mmap
from typing import Any

import numpy as np

from maester.storage import ranges
from maester.storage.paths import AnyPath, ObjectPath


class _ObjectArray:
    """Stands in for a mapped array. A number, a slice or an array of numbers indexes it."""

    def __init__(self, url: str, dtype: np.dtype[Any], offset: int, count: int):
        self.dtype = dtype
        self.nbytes = count * dtype.itemsize
        self._url = url
        self._offset = offset
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return np.frombuffer(ranges.read(self._url, *self._bytes_of(index)), self.dtype)
        if isinstance(index, np.ndarray):
            first = int(index.min(initial=self._count))
            return self[first : int(index.max(initial=0)) + 1][index - first]
        number = range(self._count)[index]
        return self[number : number + 1][0]

    def prefetch(self, part: slice) -> None:
        ranges.prefetch(self._url, *self._bytes_of(part))

    def _bytes_of(self, part: slice) -> tuple[int, int]:
        start, stop, _ = part.indices(self._count)
        return self._offset + start * self.dtype.itemsize, self._offset + stop * self.dtype.itemsize


def mapped_bytes(path: AnyPath) -> Any:
    """Returns all of a file or an object as an array of bytes."""
    if isinstance(path, ObjectPath):
        return _ObjectArray(path.url, np.dtype("u1"), 0, path.stat().st_size)
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
    return np.frombuffer(content, "u1")


def view_of(content: Any, dtype: Any, offset: int = 0, count: int | None = None) -> Any:
    """Returns the `count` values that begin at a byte of `mapped_bytes`, or all from there on."""
    dtype = np.dtype(dtype)
    if count is None:
        count = (len(content) - offset) // dtype.itemsize
    if isinstance(content, _ObjectArray):
        return _ObjectArray(content._url, dtype, offset, count)
    return np.frombuffer(content, dtype, count, offset)


def prefetch_values(array: Any, start: int, stop: int) -> None:
    """Starts fetching those values, if the array is an object's."""
    if isinstance(array, _ObjectArray):
        array.prefetch(slice(max(0, start), stop))
