"""Reading users' text files, and writing ours so that a kill leaves no half of one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from maester.errors import UserError, first_line


class Readable(Protocol):
    """Is a `Path`, or what stands for one in a bucket."""

    def open(self, mode: Literal["rb"]) -> Any: ...


def read_text(path: Readable, most_bytes: int | None = None) -> str:
    """Returns the text of a UTF-8 file, without a byte order mark and with LF line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1 if most_bytes else -1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if most_bytes and len(raw) > most_bytes:
        raise UserError(f"{path} is longer than {most_bytes >> 20} MiB, which no config can be.")
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Readable, most_bytes: int | None = None) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, most_bytes))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def tail(path: Path) -> str:
    """Returns the last MiB of a log, or "" if there is no such file."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**20))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def pop_format_version(content: dict[str, Any], newest: int, path: Readable) -> None:
    """Takes the version out of a stored file's content, and refuses one from a later release."""
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by Maester: it has no format_version.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this Maester reads up to {newest}. "
            "Upgrade Maester."
        )


def read_stored(path: Readable, newest: int) -> dict[str, Any]:
    """Returns what `write_stored` wrote, in a format version up to `newest`."""
    content = read_json(path)
    pop_format_version(content, newest, path)
    return content


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full disk or a missing permission as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {first_line(error)}.") from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path, side_by_side: bool = False) -> Iterator[Path]:
    """Yields a hidden file to write, which is renamed to `path` once all of it is on disk.

    With `side_by_side`, other processes may be writing the same file.
    """
    suffix = f".{uuid.uuid4().hex[:8]}" if side_by_side else ""
    partial = path.with_name(f".{path.name}{suffix}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_stored(path: Path, version: int, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": version, **content})


def is_vacant(folder: Path) -> bool:
    """Tells whether `commit_folder` can take this name without destroying anything."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def commit_folder(partial: Path, final: Path, replace: bool = False) -> None:
    """Gives a finished folder its name, once all of it is on disk. Only then does an old one go."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    old = final.with_name(f".{final.name}.old")
    if replace and final.exists():
        shutil.rmtree(old, ignore_errors=True)
        final.rename(old)
    try:
        partial.rename(final)
    except OSError:
        if replace and old.exists():
            old.rename(final)
        raise
    sync(final.parent)
    if replace:
        shutil.rmtree(old, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def absolute_if_local(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).exists() else name


def nearest_existing(path: Path) -> Path:
    """Returns the path or its nearest parent that exists, and so is on the same file system."""
    return next(each for each in (path, *path.parents) if each.exists())
