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
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from maester.data.formats.base import reading
from maester.data.formats.megatron import index_places
from maester.files import replacing
from maester.storage import catalog
from maester.storage.paths import AnyPath, ObjectPath, path_of
from maester.storage.services import Info
from maester.urls import is_url

T = TypeVar("T")

_FORMAT_VERSION = 1
_WORTH_KEEPING_SECONDS = 2
_THREADS = 16
_FILES_AT_ONCE = 1024


def cached_map(
    find: Callable[[str], Any], files: list[str], key: object, beside: str = ""
) -> list[Any]:
    """Returns `find` of each file, from the cache for the files that have not changed.

    `find` must give what JSON can hold, and depend on nothing but the file and the `key`, and
    perhaps on the file whose name has the ending `beside` added.
    """
    digest = hashlib.sha256(repr((_FORMAT_VERSION, key)).encode()).hexdigest()[:32]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = Path(home, "maester", f"{digest}.json.gz")
    known = {}
    with suppress(OSError, EOFError, ValueError, zlib.error):
        known = json.loads(gzip.decompress(path.read_bytes()))
    stamps = dict(zip(files, spread(partial(stamp_of, beside=beside), files), strict=True))
    began = time.perf_counter()
    new = [file for file in files if known.get(file, [None])[0] != stamps[file]]
    known |= {
        file: [stamps[file], found] for file, found in zip(new, spread(find, new), strict=True)
    }
    if new and time.perf_counter() - began > _WORTH_KEEPING_SECONDS:
        _keep(path, {file: known[file] for file in files})
    return [known[file][1] for file in files]


def stamp_of(file: str, beside: str = "") -> str:
    """Returns a text that changes whenever the file or its index does. See `cached_map`."""
    others = _indexes_of(file)
    if beside:
        others.append(path_of(file + beside))
    with reading(file):
        return " ".join(map(_stamp, [path_of(file), *(x for x in others if x.exists())]))


def known_objects(files: list[str]) -> dict[str, Info | None]:
    """Returns all that a reader of those files asks the catalog. For local ones that is nothing."""
    urls = list(filter(is_url, files))
    indexes = [str(each) for url in urls for each in _indexes_of(url)]
    return {url: catalog.info_of(url) for url in urls + indexes}


def _indexes_of(file: str) -> list[AnyPath]:
    """Returns the paths at which the file may have an index."""
    name = file.lower()
    if name.endswith(".bin"):
        return index_places(file)
    return [path_of(f"{file}.index")] if name.endswith(".ds") else []


def _stamp(path: AnyPath) -> str:
    if isinstance(path, ObjectPath):
        return f"{path.info.size} {path.info.version}"
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def spread(work: Callable[[str], T], files: list[str]) -> Iterator[T]:
    """Yields `work` of each file in order, on threads, as a cluster's files are slow to open."""
    # The first go one by one, because the check of a flat token file goes by those before it.
    yield from map(work, files[:_THREADS])
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(_THREADS, len(files), _FILES_AT_ONCE):
            yield from pool.map(work, files[start : start + _FILES_AT_ONCE])


def _keep(path: Path, content: dict[str, Any]) -> None:
    """Writes the cache, as other jobs may at the same time. A failure costs only time."""
    with suppress(OSError), replacing(path, side_by_side=True) as unfinished:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))
