"""Appending to a job's log and metrics, which must stay readable if the disk fills up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maester.errors import Warn, first_line


class AppendOnlyFile:
    """Appends whole records to a file, and cuts off what a failed write has left."""

    def __init__(self, path: Path):
        self._path = path
        self._has_folder = path.parent.exists()
        self._cut_at: int | None = None
        """If set, the file must be truncated to this size before the next record."""

    def append(self, record: bytes) -> None:
        self._cut()
        if not self._has_folder:  # Only once: a folder that has moved must not come back.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._has_folder = True
        try:
            # The file is closed each time, as only then does NFS report a full disk.
            with self._path.open("ab") as file:
                self._cut_at = file.tell()
                file.write(record)
        except OSError:
            with suppress(OSError):
                self._cut()
            raise
        self._cut_at = None

    def replace_from(self, start: int, record: bytes) -> None:
        """Replaces all from the offset `start` on by the record.

        It takes the room first, so that a full disk leaves the old record.
        """
        self._cut()
        self.append(b" " * (start + len(record) - self._path.stat().st_size))
        with self._path.open("r+b") as file:
            file.seek(start)
            file.write(record)
            file.truncate()

    def truncate(self, size: int) -> None:
        """Cuts the file to that size now, or before the next record if even that needs room."""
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
        self._place = place
        self._warn = warn
        self._has_warned = False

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
