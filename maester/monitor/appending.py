"""Records of a job that must cope with a full disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maester.errors import Warn, first_line


class AppendOnlyFile:
    """Grows by whole records: what a failed write has left is cut off again."""

    def __init__(self, path: Path):
        self._path, self._has_folder = path, path.parent.exists()
        self._cut_at: int | None = None

    def append(self, record: bytes) -> None:
        self._cut()
        if not self._has_folder:  # Only once: a folder that has moved must not come back.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._has_folder = True
        try:
            # Closed each time, as that is when a network file system reports a full disk.
            with self._path.open("ab") as file:
                self._cut_at = file.tell()
                file.write(record)
        except OSError:
            with suppress(OSError):
                self._cut()
            raise
        self._cut_at = None

    def replace_from(self, start: int, record: bytes) -> None:
        """The room is taken first, so that a full disk leaves the old record."""
        self._cut()
        self.append(b" " * (start + len(record) - self._path.stat().st_size))
        with self._path.open("r+b") as file:
            file.seek(start)
            file.write(record)
            file.truncate()

    def truncate(self, size: int) -> None:
        """Some file systems need room even for this. Then it is done before the next record."""
        self._cut_at = size
        self._cut()

    def _cut(self) -> None:
        if self._cut_at is not None:
            with suppress(FileNotFoundError):
                if self._path.stat().st_size > self._cut_at:
                    os.truncate(self._path, self._cut_at)
            self._cut_at = None


class Gaps:
    """Turns the first failure to write to a place into a warning, and ignores later ones."""

    def __init__(self, place: Path | str, warn: Warn):
        self._place, self._warn, self._has_warned = place, warn, False

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"Cannot write {self._place}: {error.strerror or first_line(error)}. "
                    "It has a gap until that is mended, and the job goes on."
                )
