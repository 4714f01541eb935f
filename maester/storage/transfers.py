"""Copying whole files to and from a bucket, or a folder that stands in for one."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from maester.background import in_background
from maester.errors import UserError
from maester.files import replacing, writing
from maester.storage import ranges
from maester.storage.paths import path_of
from maester.storage.retrying import retried
from maester.storage.services import service_of
from maester.urls import is_url

_FILES_AT_ONCE = 4
_BUFFER_SIZE = 2**25
"""So much is read at a time, which takes several requests side by side."""


def upload(source: Path | bytes, url: str) -> None:
    """Writes an object. `FileNotFoundError` means that the source is gone, and nothing else."""
    try:
        retried(url, lambda: service_of(url).upload(source, url))
    except FileNotFoundError:
        if isinstance(source, Path) and not source.exists():
            raise
        raise UserError(f"Cannot write {url}, as its bucket does not exist. Create it.") from None


def remove(url: str) -> None:
    retried(url, lambda: service_of(url).remove(url))


def download(url: str, target: Path) -> None:
    """Writes one version of an object to a file, which appears whole or not at all."""

    def copy() -> None:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with (
                replacing(target, side_by_side=True) as partial,
                path_of(url).open("rb") as source,
                partial.open("wb") as file,
            ):
                shutil.copyfileobj(source, file, _BUFFER_SIZE)
        ranges.release(url)

    with suppress(ranges.Changed):  # A running job replaces its records.
        return copy()
    return copy()


@contextmanager
def as_local_file(name: str) -> Iterator[str]:
    """Yields a file's own path, or that of an object's temporary copy."""
    if not is_url(name):
        yield name
        return
    with TemporaryDirectory(prefix="maester-") as folder:
        download(name, copy := Path(folder, path_of(name).name))
        yield str(copy)


def for_each(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """Transfers several files at a time. After an error it begins no more, and raises that.

    Unlike an executor's, its threads do not keep a job that has crashed from exiting.
    """
    waiting = iter(list(names))  # Threads can share a list's iterator.

    def work() -> None:
        try:
            for name in waiting:
                transfer(name)
        finally:
            deque(waiting, maxlen=0)

    workers = [in_background(work) for _ in range(_FILES_AT_ONCE)]
    if errors := [error for each in workers if (error := each.exception())]:
        raise errors[0]
