"""A source: Parquet files, cut into slices of bounded size that can be read in any order."""

import glob
import hashlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maester.data.parquet import read_rows, summarize
from maester.errors import UserError

# These two decide the order of the data, and so are part of the stored format.
_SLICE_BYTES = 2**20
_SLICES_PER_LANE = 16

_CACHE_BYTES = 2**28
_CACHED_GROUP_BYTES = 2**25


@dataclass(frozen=True)
class Source:
    name: str
    column: str
    fingerprint: str
    files: list[Path]
    row_groups: NDArray[np.int64]
    """A line for each: its file, its number in the file, its rows and its bytes."""
    first_slices: NDArray[np.int64]
    """The number of each row group's first slice, and then the number of slices."""

    @property
    def slice_count(self) -> int:
        return int(self.first_slices[-1])


def scan_source(name: str, column: str, lanes: int) -> Source:
    """Read the files' descriptions, and check that there is text."""
    files = _find_files(name)
    with ThreadPoolExecutor(16) as pool:  # A cluster's file system is slow to open files.
        summaries = list(pool.map(lambda path: summarize(path, column), files))
    lines = [
        (file, number, rows, size)
        for file, summary in enumerate(summaries)
        for number, (rows, size) in enumerate(summary.row_groups)
        if rows
    ]
    groups = np.array(lines, dtype=np.int64).reshape(-1, 4)
    rows, sizes = groups[:, 2], groups[:, 3]
    # A small source gets small slices, so that every lane has a fair part of each epoch.
    target = np.clip(sizes.sum() // (lanes * _SLICES_PER_LANE), 1, _SLICE_BYTES)
    first_slices = np.concatenate([[0], np.clip(-(-sizes // target), 1, rows).cumsum()])
    digest = hashlib.sha256(b"".join([column.encode(), *(each.digest for each in summaries)]))
    source = Source(name, column, digest.hexdigest()[:16], files, groups, first_slices)

    reader = SliceReader(cache=True)
    slices = (reader.read(source, index) for index in range(source.slice_count))
    if not any(text for texts in slices for text in texts.to_pylist()):
        raise UserError(f"dataset.data_dirs: {name} has no text in its column {column!r}.")
    return source


def _find_files(name: str) -> list[Path]:
    matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207
    if not matches:
        raise UserError(
            f"dataset.data_dirs: {name} does not exist. Give a Parquet folder, file or glob."
        )
    files: set[Path] = set()
    for match in matches:
        if Path(match).is_dir():
            # Unlike Path.rglob, this follows links and leaves out hidden files.
            found = glob.glob(f"{glob.escape(match)}/**/*", recursive=True)  # noqa: PTH207
            files.update(path for path in map(Path, found) if _is_parquet(path))
        elif match == name or _is_parquet(Path(match)):
            files.add(Path(match))
    if not files:
        raise UserError(f"dataset.data_dirs: {name} has no .parquet files.")
    return sorted(files)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") and not path.is_dir()


class SliceReader:
    """Parquet decodes a row group from its start, so with `cache` small ones are kept."""

    def __init__(self, cache: bool):
        self._cache: OrderedDict[tuple[Path, int], Any] | None = OrderedDict() if cache else None
        self._cached_bytes = 0

    def read(self, source: Source, index: int) -> Any:
        """The documents of a slice, as an Arrow array."""
        group = int(np.searchsorted(source.first_slices, index, side="right")) - 1
        file, number, rows, size = map(int, source.row_groups[group])
        first, end = map(int, source.first_slices[group : group + 2])
        start, stop = (rows * (i - first) // (end - first) for i in (index, index + 1))
        path = source.files[file]
        if self._cache is None or size > _CACHED_GROUP_BYTES:
            return read_rows(path, source.column, number, start, stop)

        texts = self._cache.pop((path, number), None)
        if texts is None:
            texts = read_rows(path, source.column, number, 0, rows)
            self._cached_bytes += texts.nbytes
        self._cache[path, number] = texts
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return texts.take(np.arange(start, stop))  # A copy, which does not keep the group alive.
