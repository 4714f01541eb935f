"""Finding files with the same content, whether by a link, another path or a copy."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import xxhash

from maester.errors import UserError
from maester.storage.paths import AnyPath, path_of, prefetch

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
    samples = []
    with path_of(path).open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        offsets = (0, size // 2, max(0, size - 2**12))
        for offset in offsets:
            prefetch(path, offset, offset + 2**12)
        for offset in offsets:
            file.seek(offset)
            samples.append(file.read(2**12))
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
        one, other = path_of(first.path), path_of(second.path)
        if not (
            first.is_exact or one.resolve() == other.resolve() or one.stat().st_size > _COMPARED
        ):
            return _digest_of(one) == _digest_of(other)
    return True


def _digest_of(path: AnyPath) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
