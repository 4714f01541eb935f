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


def cached_map(find: Callable[[str], Any], files: list[str], key: object) -> list[Any]:
    """`find` gives what JSON can hold, and depends on nothing but the file and the `key`."""
    digest = hashlib.sha256(repr((_FORMAT_VERSION, key)).encode()).hexdigest()[:32]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path, known = Path(home, "maester", f"{digest}.json.gz"), {}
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
    """It changes whenever the file does, or its index."""
    paths, name = [Path(file)], file.lower()
    if name.endswith((".bin", ".ds")):
        index = index_of(file) if name.endswith(".bin") else Path(f"{file}.index")
        paths += [index] if index.exists() else []
    with reading(file):
        found = (each.stat() for each in paths)
        return " ".join(f"{x.st_size} {x.st_mtime_ns} {x.st_ctime_ns}" for x in found)


def spread(work: Callable[[str], T], files: list[str]) -> Iterator[T]:
    """Threads help where files are slow to open, as on a cluster. Else they take twice as long."""
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(files), 1024):
            began, worked = time.perf_counter(), time.thread_time()
            yield from map(work, files[start : start + 16])
            waits = time.perf_counter() - began > 3 * (time.thread_time() - worked)
            yield from (pool.map if waits else map)(work, files[start + 16 : start + 1024])


def _keep(path: Path, content: dict[str, Any]) -> None:
    """Jobs may do so side by side. A cache that cannot be written costs only time."""
    with suppress(OSError), replacing(path, side_by_side=True) as partial:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))
