"""Fetching ranges of objects in the background, and keeping the latest in memory.

Every range is of the version that the catalog has, so a reader never gets a mix of two versions.
"""

import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, wait
from typing import NamedTuple

from maester import progress
from maester.background import in_background
from maester.errors import Outage, UserError
from maester.storage.catalog import info_of, look_up
from maester.storage.retrying import patience, retried
from maester.storage.services import CONNECTIONS, Info, service_of

_BLOCK_BYTES = 2**14
"""A range is widened to whole blocks, so that small reads near each other share a request."""
_BLOCKS_OF_A_REQUEST = 2**9
_CACHE_BYTES = 2**29
_MOST_PREFETCHED = 2**26


class Changed(UserError):
    """An object is no longer the version that was being read. The catalog now has the new one."""


class _Range(NamedTuple):
    """Holds the answer to one request, which may still be under way."""

    url: str
    info: Info
    blocks: range
    content: Future[bytes]


class _Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_block: dict[tuple[str, Info], dict[int, _Range]] = {}
        self._by_use: OrderedDict[_Range, None] = OrderedDict()  # The longest unused is the first.
        self._blocks = 0

    def covering(self, url: str, start: int, stop: int) -> list[_Range]:
        """Returns the ranges that have those bytes, and starts requests for what is missing."""
        if (info := info_of(url)) is None:
            raise _changed(url)
        stop = min(stop, info.size)
        block, end = start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)
        found = []
        with self._lock:
            while start < stop and block < end:
                found.append(self._range_at(url, info, block, end))
                block = found[-1].blocks.stop
            while self._blocks * _BLOCK_BYTES > _CACHE_BYTES:
                self._drop(next(iter(self._by_use)))
        return found

    def release(self, url: str) -> None:
        with self._lock:
            for each in [x for x in self._by_use if x.url == url]:
                self._drop(each)

    def _range_at(self, url: str, info: Info, block: int, end: int) -> _Range:
        if cached := self._by_block.get((url, info), {}).get(block):
            if not (cached.content.done() and cached.content.exception()):
                self._by_use.move_to_end(cached)
                return cached
            self._drop(cached)
        known = self._by_block.setdefault((url, info), {})
        end = min(end, block + _BLOCKS_OF_A_REQUEST)
        blocks = range(block, next((x for x in range(block, end) if x in known), end))
        new = _Range(url, info, blocks, in_background(_fetch, url, info, blocks))
        known |= dict.fromkeys(blocks, new)
        self._by_use[new] = None
        self._blocks += len(blocks)
        return new

    def _drop(self, old: _Range) -> None:
        known = self._by_block[old.url, old.info]
        for block in old.blocks:
            del known[block]
        if not known:
            del self._by_block[old.url, old.info]
        del self._by_use[old]
        self._blocks -= len(old.blocks)


_cache = _Cache()
_connections = threading.Semaphore(CONNECTIONS)
_answered_at = 0.0


def read(url: str, start: int, stop: int) -> bytes:
    """Returns the object's bytes in that range, or those up to its end."""
    parts = []
    for each in _cache.covering(url, start, stop):
        offset = each.blocks.start * _BLOCK_BYTES
        parts.append(memoryview(_awaited(each))[max(0, start - offset) : stop - offset])
    return b"".join(parts)


def prefetch(url: str, start: int, stop: int) -> None:
    """Starts fetching a range that will soon be read, or the beginning of a very long one."""
    _cache.covering(url, start, min(stop, start + _MOST_PREFETCHED))


def release(url: str) -> None:
    """Frees the memory of an object that will not be read again."""
    _cache.release(url)


def _awaited(wanted: _Range) -> bytes:
    """Waits for a range. That counts as progress, so that no watchdog takes an outage for a hang.

    A client may be stuck in one attempt for minutes, so the time is also limited here.
    """
    began = time.monotonic()
    while not (wanted.content.done() or wait([wanted.content], timeout=0.25).done):
        progress.report()
        if time.monotonic() - max(began, _answered_at) > patience() + 1:
            raise Outage.of(wanted.url, patience(), "no answer")
    return wanted.content.result()


def _fetch(url: str, info: Info, blocks: range) -> bytes:
    global _answered_at
    start, stop = blocks.start * _BLOCK_BYTES, min(info.size, blocks.stop * _BLOCK_BYTES)

    def request() -> bytes:
        with _connections:
            content = service_of(url).read(url, info.version, start, stop)
        if len(content) < stop - start:
            raise ConnectionError("the answer was cut short")
        if len(content) > stop - start:
            raise UserError(
                f"{url} is not served by ranges. If it is stored with a Content-Encoding, upload "
                "it again without one."
            )
        return content

    try:
        content = retried(url, request)
    except FileNotFoundError:
        look_up(url)
        raise _changed(url) from None
    _answered_at = time.monotonic()
    return content


def _changed(url: str) -> Changed:
    return Changed(f"{url} has changed or gone while it was being read. Restore it.")
