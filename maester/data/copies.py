"""Files that hold the same, whether by a link, another spelling of the path, or a copy."""

import filecmp
import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from maester.errors import UserError

_COMPARED = 2**28
"""Bytes. Of larger files the digests alone are compared."""


class DataFile(NamedTuple):
    path: str
    digest: str
    is_exact: bool = False
    """Whether the digest covers all of it."""
    source: str = ""
    """Where sources are pooled, the entry of the config that has it."""


def sample_of(path: str) -> tuple[int, bytes]:
    """The file's size, and a digest of that and of its start, middle and end."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        places = (0, size // 2, max(0, size - 2**12))
        samples = [os.pread(file.fileno(), 2**12, place) for place in places]
    if samples[0].startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return size, hashlib.sha256(b"".join([b"%d " % size, *samples])).digest()


def repeats(files: list[DataFile]) -> list[str]:
    """A warning if training reads a file more than once."""
    firsts: dict[str, int] = {}
    pairs = [
        (files[first], file)
        for number, file in enumerate(files)
        if (first := firsts.setdefault(file.digest, number)) != number
    ]
    pairs = [pair for pair in pairs if not pair[0].is_exact] or pairs
    for number, pair in enumerate(pairs):
        if _are_equal(*pair):
            more = f" So are {x:,} more files." if (x := len(pairs) - number - 1) else ""
            return [f"{_both(*pair)} is trained on twice.{more}"]
    return []


def check_held_out(
    held_out: Iterable[DataFile], trained: Iterable[DataFile], is_allowed: bool
) -> list[str]:
    """Refuse validation data that is trained on, or warn of it if that `is_allowed`."""
    by_digest = {file.digest: file for file in trained}
    for file in held_out:
        if (same := by_digest.get(file.digest)) and _are_equal(file, same):
            problem = f"{_both(file, same)} is both trained and validated on."
            if is_allowed:
                return [problem]
            raise UserError(
                f"dataset.eval_dirs: {problem} Take it out of dataset.data_dirs, or validate on "
                "other data."
            )
    return []


def empty_files(name: str, paths: list[str]) -> list[str]:
    """A warning, as a failed download or job leaves such files."""
    return [f"{name} has {len(paths):,} empty file(s), such as {path}." for path in paths[:1]]


def _both(first: DataFile, second: DataFile) -> str:
    same = first.path == second.path
    return first.path if same else f"{first.path}, which holds the same as {second.path},"


def _are_equal(first: DataFile, second: DataFile) -> bool:
    with suppress(OSError):  # The files of a packed one may be gone.
        path = Path(first.path)
        if not (first.is_exact or path.samefile(second.path) or path.stat().st_size > _COMPARED):
            return filecmp.cmp(path, second.path, shallow=False)
    return True
