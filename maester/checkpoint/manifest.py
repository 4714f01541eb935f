"""The sizes and checksums of a checkpoint's files."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from maester.errors import UserError, first_line
from maester.files import pop_format_version, write_stored
from maester.job.folder import MANIFEST_FILE

FORMAT_VERSION = 1

Entries = dict[str, dict[str, Any]]
"""`bytes` and `xxh128` by each file's path in the checkpoint."""


class Checksum:
    """Of bytes as they pass, so that a writer need not read its file again."""

    def __init__(self) -> None:
        self._hash, self._size = xxhash.xxh3_128(), 0

    def add(self, data: Any) -> None:
        self._hash.update(data)
        self._size += memoryview(data).nbytes

    def entry(self) -> dict[str, Any]:
        return {"bytes": self._size, "xxh128": self._hash.hexdigest()}


def require_present(folder: Path, written: Entries) -> None:
    for name, entry in written.items():
        if damage := _damage(folder, name, entry, reads=False):
            raise UserError(f"Rank 0 finds that {damage}. All nodes must share dump_dir.")


def write_manifest(folder: Path, known: Entries) -> None:
    """List every file in the folder. Those that are not `known` are read."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = known | {name: _entry(folder / name) for name in names if name not in known}
    write_stored(folder / MANIFEST_FILE, FORMAT_VERSION, {"files": dict(sorted(files.items()))})


def identity(folder: Path) -> str:
    """Differs between any two checkpoints that do."""
    return _entry(folder / MANIFEST_FILE)["xxh128"]


def find_damage(folder: Path, share: int = 0, shares: int = 1, tensors: bool = True) -> list[str]:
    """What is wrong with the checkpoint, or with one of `shares` shares of its files.

    Without `tensors`, their files are only measured, which takes no time.
    A file that is there but cannot be read now is no damage, but a `UserError`.
    """
    try:
        files = _read_manifest(folder / MANIFEST_FILE)
        if files is None:
            return [f"{MANIFEST_FILE} is missing or unreadable"]
        by_size = sorted(files, key=lambda name: (files[name]["bytes"], name))
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(
                lambda name: _damage(folder, name, files[name], tensors or ".distcp" not in name),
                by_size[share::shares],
            )
            return [each for each in found if each]
    except OSError as error:
        raise UserError(f"Cannot verify {folder}: {first_line(error)}.") from None


def summary(damage: Iterable[str]) -> str:
    first, *rest = damage
    return f"{first}, and {len(rest)} more files are damaged" if rest else first


def _read_manifest(path: Path) -> Entries | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not (isinstance(content, dict) and isinstance(content.get("format_version"), int)):
        return None
    files = content.get("files")
    pop_format_version(content, FORMAT_VERSION, path)
    return (
        files if isinstance(files, dict) and files and all(map(_is_entry, files.items())) else None
    )


def _is_entry(item: tuple[str, Any]) -> bool:
    name, entry = PurePosixPath(item[0]), item[1]
    inside = not name.is_absolute() and ".." not in name.parts
    return inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int)


def _damage(folder: Path, name: str, expected: dict[str, Any], reads: bool) -> str | None:
    try:
        size = (folder / name).stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    if size != expected["bytes"]:
        return f"{name} has {size:,} bytes, not {expected['bytes']:,}"
    return f"{name} has a wrong checksum" if reads and _entry(folder / name) != expected else None


def _entry(path: Path) -> dict[str, Any]:
    checksum, buffer = Checksum(), memoryview(bytearray(2**22))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum.add(buffer[:count])
    return checksum.entry()
