"""What has been found out about each of many files, kept for the next start."""

import gzip
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from maester.data.formats.base import reading
from maester.data.formats.megatron import index_of
from maester.files import replacing

T = TypeVar("T")

_FORMAT_VERSION = 1
_WORTH_KEEPING_SECONDS = 2
_THREADS = 16
_FILES_AT_ONCE = 1024


def cached_map(find: Callable[[str], Any], files: list[str], key: object) -> list[Any]:
    """Returns `find` of each file, from the cache for the files that have not changed.

    `find` must give what JSON can hold, and depend on nothing but the file and the `key`.
    """
    digest = hashlib.sha256(repr((_FORMAT_VERSION, key)).encode()).hexdigest()[:32]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = Path(home, "maester", f"{digest}.json.gz")
    known = {}
    with suppress(OSError, EOFError, ValueError, zlib.error):
        known = json.loads(gzip.decompress(path.read_bytes()))
    stamps = dict(zip(files, spread(stamp_of, files), strict=True))
    began = time.perf_counter()
    new = [file for file in files if known.get(file, [None])[0] != stamps[file]]
    known |= {
        file: [stamps[file], found] for file, found in zip(new, spread(find, new), strict=True)
    }
    if new and time.perf_counter() - began > _WORTH_KEEPING_SECONDS:
        _keep(path, {file: known[file] for file in files})
    return [known[file][1] for file in files]


def stamp_of(file: str) -> str:
    """Returns a text that changes whenever the file or its index does."""
    paths = [Path(file)]
    name = file.lower()
    if name.endswith((".bin", ".ds")):
        index = index_of(file) if name.endswith(".bin") else Path(f"{file}.index")
        if index.exists():
            paths.append(index)
    with reading(file):
        stats = (path.stat() for path in paths)
        return " ".join(f"{each.st_size} {each.st_mtime_ns} {each.st_ctime_ns}" for each in stats)


def spread(work: Callable[[str], T], files: list[str]) -> Iterator[T]:
    """Yields `work` of each file in order, on threads, as a cluster's files are slow to open."""
    # The first go one by one, because the check of a flat token file goes by those before it.
    yield from map(work, files[:_THREADS])
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(_THREADS, len(files), _FILES_AT_ONCE):
            yield from pool.map(work, files[start : start + _FILES_AT_ONCE])


def _keep(path: Path, content: dict[str, Any]) -> None:
    """Writes the cache, as other jobs may at the same time. A failure costs only time."""
    with suppress(OSError), replacing(path, side_by_side=True) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))
