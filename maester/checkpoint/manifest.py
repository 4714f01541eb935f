"""The sizes and checksums of a checkpoint's files."""

import json
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from maester.errors import UserError, first_line
from maester.files import pop_format_version, sync, write_stored, writing
from maester.job.folder import MANIFEST_FILE
from maester.storage.paths import AnyPath

FORMAT_VERSION = 1

Entries = dict[str, dict[str, Any]]
"""This gives each file's `bytes` and `xxh128`, by its path in the checkpoint."""


class Checksum:
    """Sums up bytes as they pass, so that a writer need not read its file again."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._size = 0

    def add(self, data: Any) -> None:
        self._hash.update(data)
        self._size += memoryview(data).nbytes

    def entry(self) -> dict[str, Any]:
        return {"bytes": self._size, "xxh128": self._hash.hexdigest()}


def require_present(folder: Path, written: Entries) -> None:
    """Checks on rank 0 that it sees all the files that the ranks have written, at their sizes."""
    for name, entry in written.items():
        if damage := _damage(folder, name, entry, checks_content=False):
            raise UserError(f"Rank 0 finds that {damage}. All nodes must share dump_dir.")


def write_manifest(folder: Path, known: Entries) -> None:
    """Lists every file in the folder. It reads those whose entries are not already `known`."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = known | {name: _entry(folder / name) for name in names if name not in known}
    write_stored(folder / MANIFEST_FILE, FORMAT_VERSION, {"files": dict(sorted(files.items()))})


def identity(folder: Path) -> str:
    """Returns a checksum of the whole checkpoint, which is that of its manifest."""
    return _entry(folder / MANIFEST_FILE)["xxh128"]


def find_damage(
    folder: AnyPath, share: int = 0, shares: int = 1, tensors: bool = True
) -> list[str]:
    """Lists what is wrong with the checkpoint, or with one of `shares` shares of its files.

    Without `tensors`, their files are only measured, which takes no time.
    A file that is there but cannot be read now is no damage, but a `UserError`.
    """
    try:
        files = _read_manifest(folder / MANIFEST_FILE)
        if files is None:
            return [f"{MANIFEST_FILE} is missing or unreadable"]
        by_size = sorted(files, key=lambda name: (files[name]["bytes"], name))

        def damage_of(name: str) -> str | None:
            has_tensors = ".distcp" in name or PurePosixPath(name).match("*/*.safetensors")
            return _damage(folder, name, files[name], checks_content=tensors or not has_tensors)

        with ThreadPoolExecutor(4) as pool:
            return [damage for damage in pool.map(damage_of, by_size[share::shares]) if damage]
    except OSError as error:
        raise UserError(f"Cannot verify {folder}: {first_line(error)}.") from None


def files_of(folder: AnyPath) -> dict[str, int]:
    """Returns the sizes of the files that a checkpoint's manifest lists, by their paths in it."""
    files = _read_manifest(folder / MANIFEST_FILE) or {}
    return {name: entry["bytes"] for name, entry in files.items()}


def entries_of(folder: Path) -> Entries:
    """Returns the entries of all files in a folder that has a manifest, including that one."""
    if (files := _read_manifest(folder / MANIFEST_FILE)) is None:
        raise UserError(f"{folder / MANIFEST_FILE} is missing or unreadable.")
    return files | {MANIFEST_FILE: _entry(folder / MANIFEST_FILE)}


def copy_checked(original: Path, copy: Path, expected: dict[str, Any]) -> dict[str, Any]:
    """Copies a file, and returns the copy's entry, which must be the `expected` one."""
    with writing(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
        sync(copy)
        if _entry(copy) != expected:
            raise UserError(f"{original} has a wrong checksum.")
    return expected


def summary(damage: Iterable[str]) -> str:
    first, *rest = damage
    return f"{first}, and {len(rest)} more files are damaged" if rest else first


def _read_manifest(path: AnyPath) -> Entries | None:
    """Returns None if the manifest is missing or malformed. It refuses one of a later version."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not (isinstance(content, dict) and isinstance(content.get("format_version"), int)):
        return None
    files = content.get("files")
    pop_format_version(content, FORMAT_VERSION, path)
    if not (isinstance(files, dict) and files):
        return None
    return files if all(_is_entry(name, entry) for name, entry in files.items()) else None


def _is_entry(name: str, entry: Any) -> bool:
    path = PurePosixPath(name)
    is_inside = not path.is_absolute() and ".." not in path.parts
    return is_inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int)


def _damage(
    folder: AnyPath, name: str, expected: dict[str, Any], checks_content: bool
) -> str | None:
    try:
        size = (folder / name).stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    if size != expected["bytes"]:
        return f"{name} has {size:,} bytes, not {expected['bytes']:,}"
    if checks_content and _entry(folder / name) != expected:
        return f"{name} has a wrong checksum"
    return None


def _entry(path: AnyPath) -> dict[str, Any]:
    checksum = Checksum()
    buffer = memoryview(bytearray(2**22))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum.add(buffer[:count])
    return checksum.entry()
