"""The lines that begin in a range of bytes, of a plain or compressed file."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

from maester import progress
from maester.storage.paths import path_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODECS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd"}

BUFFER_SIZE = 2**16


def codec_of(path: str) -> str | None:
    return CODECS.get(path.rpartition(".")[2].lower())


class _Zstd(io.RawIOBase):
    """Decodes zstd. pyarrow refuses a window above 128 MiB, which `zstd --long` may write."""

    def __init__(self, file: Any):
        window = zstd.DecompressionParameter.window_log_max
        self._file = zstd.ZstdFile(file, options={window: window.bounds()[1]})

    @staticmethod
    def stated_size(head: bytes) -> int:
        with suppress(zstd.ZstdError):
            return zstd.get_frame_info(head).decompressed_size or 0
        return 0

    @staticmethod
    def window_of(head: bytes) -> int:
        """Returns the decoder's window in bytes, by the first frame's header if possible."""
        if not (head.startswith(b"\x28\xb5\x2f\xfd") and len(head) == 18):
            return 2**23
        is_one_segment = head[4] & 32
        exponent, eighths = divmod(head[5], 8)
        return _Zstd.stated_size(head) if is_one_segment else 2 ** (7 + exponent) * (8 + eighths)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto(buffer)
        except zstd.ZstdError as error:
            raise OSError(error) from None


class Lines:
    """Reads a file forwards only. Offsets count bytes after decompressing."""

    def __init__(self, path: str):
        self.path = path
        self.offset = 0
        self.has_ended = False
        self._codec = codec_of(path)
        self._in_a_line = False
        self._last = (-1, b"")
        self.raw = path_of(path).open("rb", buffering=0)
        self.window = _Zstd.window_of(self.raw.read(18)) if self._codec == "zstd" else 0
        size = self.raw.seek(0, io.SEEK_END) if self._codec else 0
        self.raw.seek(0)
        decoded = _decoder(self._codec, self.raw) if self._codec and size else self.raw
        self.file = io.BufferedReader(decoded, BUFFER_SIZE)

    @property
    def memory(self) -> int:
        """Returns about how many bytes it holds. zstd keeps a window of what it has read."""
        return 2**18 + min(self.offset, self.window)

    def between(self, start: int, stop: float, limit: int) -> Iterator[tuple[int, bytes]]:
        """Yields each line that begins in that range with its offset, cut just beyond `limit`."""
        if self._last[0] >= start:  # The previous range read on beyond its end.
            if self._last[0] < stop:
                yield self._last
        elif self.offset < start:
            self._skip_to(start - 1)
        while self.offset < stop:
            is_rest = self._in_a_line
            at = self.offset
            if not (line := self.file.readline(BUFFER_SIZE if is_rest else limit + 1)):
                self.has_ended = True
                return
            self.offset += len(line)
            self._in_a_line = not line.endswith(b"\n")
            if not is_rest:
                self._last = at, line
                yield self._last

    def close(self) -> None:
        self.file.close()
        self.raw.close()

    def _skip_to(self, offset: int) -> None:
        if not self._codec:
            self.offset = self.file.seek(offset)
        while self.offset < offset and (read := self.file.read(min(offset - self.offset, 2**20))):
            self.offset += len(read)
            progress.report()
        self._in_a_line = True


def _decoder(codec: str, file: Any) -> Any:
    return _Zstd(file) if codec == "zstd" else gzip.open(file)


def measured_size(path: str, sampled: int) -> tuple[int, bool]:
    """Returns a file's decoded size by its first `sampled` bytes, and whether that is exact."""
    size = path_of(path).stat().st_size
    decoded = 0
    if not (codec := codec_of(path)):
        return size, True
    with path_of(path).open("rb") as file:
        head = file.read(sampled)
        file.seek(max(0, size - 4))
        trailer = int.from_bytes(file.read(), "little")
    # The head may end anywhere. Damage is for the lane that meets it to report.
    with suppress(EOFError, OSError, zlib.error), _decoder(codec, io.BytesIO(head)) as stream:
        while decoded < 2**8 * sampled and (more := stream.read(2**14)):
            decoded += len(more)
    if size <= sampled:
        return decoded, True
    guess = decoded * size // sampled
    # A file states the size of one of its members or frames, and gzip only modulo 4 GiB.
    stated = trailer if head.startswith(b"\x1f\x8b") and guess < 2**31 else _Zstd.stated_size(head)
    return (stated, True) if 0.9 * guess < stated < 2**10 * size else (guess, False)


@lru_cache(1024)
def decompressed_size(path: str) -> float:
    """Estimates a file's decoded size from its first 8 MiB."""
    with closing(Lines(path)) as lines:
        read = sum(len(lines.file.read(2**20)) for _ in range(8))
        return read if read < 2**23 else read * path_of(path).stat().st_size / lines.raw.tell()


def location_of(path: str, offset: int) -> str:
    """Names the line at that offset for a message. Lines are counted only where that is quick."""
    if offset > 2**30:
        return f"{path}, the line at byte {offset:,}"
    with closing(Lines(path)) as lines:
        buffers = (lines.file.read(min(2**20, offset - at)) for at in range(0, offset, 2**20))
        breaks = sum(buffer.count(b"\n") for buffer in buffers)
    return f"{path}, line {breaks + 1}"
