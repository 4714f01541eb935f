"""Finding files with the same content, whether by a link, another path or a copy."""

import filecmp
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maester.errors import UserError

_COMPARED = 2**28
"""Files of up to this many bytes are compared whole, and larger ones by their digests alone."""


class DataFile(NamedTuple):
    path: str
    digest: str
    is_exact: bool = False
    """This says whether the digest covers all of the content."""
    source: str = ""
    """Where sources are pooled, this is the entry of the config that has the file."""


def sample_of(path: str) -> tuple[int, bytes]:
    """Returns a file's size, and a digest of that and of its start, middle and end."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        offsets = (0, size // 2, max(0, size - 2**12))
        samples = [os.pread(file.fileno(), 2**12, offset) for offset in offsets]
    if samples[0].startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return size, hashlib.sha256(b"".join([b"%d " % size, *samples])).digest()


def repeats(files: list[DataFile]) -> list[str]:
    """Returns a warning if training reads a file more than once."""
    firsts: dict[str, int] = {}
    pairs = [
        (files[first], file)
        for number, file in enumerate(files)
        if (first := firsts.setdefault(file.digest, number)) != number
    ]
    pairs = [pair for pair in pairs if not pair[0].is_exact] or pairs
    for number, pair in enumerate(pairs):
        if _are_equal(*pair):
            others = len(pairs) - number - 1
            more = f" So are {others:,} more files." if others else ""
            return [f"{_name_both(*pair)} is trained on twice.{more}"]
    return []


def check_held_out(held_out: Iterable[DataFile], trained: Iterable[DataFile]) -> None:
    """Refuses validation data that is also trained on."""
    by_digest = {file.digest: file for file in trained}
    for file in held_out:
        same = by_digest.get(file.digest)
        if same and _are_equal(file, same):
            raise UserError(
                f"dataset.eval_dirs: {_name_both(file, same)} is both trained and validated on. "
                "Take it out of dataset.data_dirs, or validate on other data."
            )


def empty_files(name: str, paths: list[str]) -> list[str]:
    """Returns a warning if there are any such paths, as a failed download leaves empty files."""
    return [f"{name} has {len(paths):,} empty file(s), such as {path}." for path in paths[:1]]


def _name_both(first: DataFile, second: DataFile) -> str:
    same = first.path == second.path
    return first.path if same else f"{first.path}, which holds the same as {second.path},"


def _are_equal(first: DataFile, second: DataFile) -> bool:
    with suppress(OSError):  # The files of a packed one may be gone.
        path = Path(first.path)
        if not (first.is_exact or path.samefile(second.path) or path.stat().st_size > _COMPARED):
            return filecmp.cmp(path, second.path, shallow=False)
    return True
