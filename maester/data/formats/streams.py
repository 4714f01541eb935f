"""Keeping streams open, as an offset in one is only reached by decoding up to it.

A stream is a file that can only be read forwards: a compressed file, a JSON array or a plug-in's.
"""

import math
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

OPEN_BYTES = 2**31
"""A process gives at most this much memory to its open streams, unless it has few."""
FEW_STREAMS = 64


class Stream(Protocol):
    path: str
    offset: int
    has_ended: bool

    @property
    def memory(self) -> int:
        """Returns about how many bytes its decoder holds."""

    def close(self) -> None: ...


class OpenStreams:
    """Keeps up to `most` streams open where they stopped, and closes the longest unused."""

    def __init__(self, most: int):
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(most, files // 2) if files > 0 else most
        self._memory = 0
        self._kept: dict[Stream, None] = {}  # The longest unused is the first.
        self._reached: dict[str, dict[Stream, int]] = {}
        self._sizes: dict[str, int] = {}

    def is_over(self, path: str, start: int) -> bool:
        """Tells whether the file is known to end before that offset."""
        return start >= self._sizes.get(path, math.inf)

    def passed(self, path: str, start: int) -> range:
        """Returns the offsets that would be decoded on the way to `start`."""
        behind = (at for at in self._reached.get(path, {}).values() if at <= start)
        return range(max(behind, default=0), start + 1)

    @contextmanager
    def at(self, path: str, start: int, stop: int, new: Callable[[str], Stream]) -> Iterator[Any]:
        """Lends the open stream that is nearest before that range, or else a `new` one."""
        behind = {at: each for each, at in self._reached.get(path, {}).items() if at <= start}
        stream = self._take(behind[max(behind)]) if behind else new(path)
        yield stream
        if stream.has_ended:
            self._sizes[path] = stream.offset
            stream.close()
            return
        self._kept[stream] = None
        self._reached.setdefault(path, {})[stream] = stop
        self._memory += stream.memory
        while len(self._kept) > self._limit():
            self._take(next(iter(self._kept))).close()

    def _limit(self) -> int:
        return self._most if self._memory <= OPEN_BYTES else min(self._most, FEW_STREAMS)

    def _take(self, stream: Stream) -> Stream:
        del self._kept[stream], self._reached[stream.path][stream]
        self._memory -= stream.memory
        return stream
