"""Which files a source has, and in which formats."""

import codecs
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from maester.data.formats.base import reading
from maester.data.formats.custom import FORMATS
from maester.data.formats.delimited import delimiter_of
from maester.data.formats.foreign import refuse_foreign
from maester.data.formats.lines import codec_of
from maester.data.formats.megatron import index_of
from maester.data.splits import of_one_split
from maester.errors import UserError
from maester.storage import catalog
from maester.storage.paths import AnyPath, path_of
from maester.urls import HubUrl, is_url

TOKENIZED_FILE = "maester-tokens.json"
"""Each folder that `maester data tokenize` writes has this file."""

_BINARY = {"parquet": "parquet", "pq": "parquet", "arrow": "arrow", "bin": "megatron"}
_BINARY |= {"npy": "flat", "ds": "flat"}
_TEXT = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "txt": "text"}
_KNOWN = ".parquet, .arrow, .bin, .npy, .ds, or .jsonl, .json or .txt (also as .gz or .zst)"
# What people and their tools leave beside data. `datasets` caches copies of it as cache-*.arrow.
_STRAY = re.compile(
    r"(readme|licen[cs]e|notice|changelog|(md5|sha\d+)sums?)(\.txt|\.md)?|_\w+|cache-\w+\.arrow"
    rf"|.*\.crc|(dataset_infos?|dataset_dict|state)\.json|{re.escape(TOKENIZED_FILE)}",
    re.IGNORECASE,
)
_RECORDS = re.compile(rb"\s*(\[\s*\{|\{.*\}\s*\n\{)")
"""Matches the start of a JSON array of objects, or of JSON Lines."""


def format_of(path: str) -> str | None:
    """Returns a file's format by its name. A plug-in's format is called by its ending."""
    endings = (each for each in FORMATS if path.lower().endswith(each))
    return max(endings, key=len, default=None) or built_in_format(path)


def built_in_format(path: str) -> str | None:
    name = path.lower()
    if codec_of(name):
        return _TEXT.get(name.rpartition(".")[0].rpartition(".")[2])
    return (_BINARY | _TEXT).get(name.rpartition(".")[2])


def list_files(
    name: str,
    setting: str,
    json_is_data: bool = False,
    as_begun: bool = False,
    takes_csv: bool = False,
) -> tuple[list[str], list[str]]:
    """Returns the data files of a folder, file or glob, and warnings.

    `setting` names the source in messages. With `json_is_data`, a plain `.json` file is read even
    beside other data. With `takes_csv`, CSV and TSV files are read where there is nothing else.
    See `of_one_split` for `as_begun`.
    """
    name = catalog.pinned(name)
    objects = _objects_in(name) if is_url(name) else None
    is_folder = objects is not None or Path(name).is_dir()
    for path in (name, f"{name.removesuffix('.idx')}.bin"):  # Megatron names a pair by its stem.
        if format_of(path) and not is_folder and path_of(path).is_file():
            if not as_begun:
                _require_nothing_masked([path])
            return [path], []
    found = _files_in(name, setting) if objects is None else objects
    known = f"{_KNOWN}, or .csv or .tsv" if takes_csv else _KNOWN
    data = {path for path in found if format_of(path)}
    if takes_csv and not data:
        data = set(filter(delimiter_of, found))
    if not as_begun:
        refuse_foreign(f"{setting}: {name}", data, found - data, known)
    # Beside other data, a plain .json file most often describes it, and an array belongs to it.
    plain_json = {path for path in data if path.lower().endswith(".json")}
    flat = {path for path in data if format_of(path) == "flat"}
    other_data = data - flat if json_is_data else data - flat - plain_json
    if other_data:
        data -= flat
    if not json_is_data and set(map(format_of, data - plain_json)) - {"text"}:
        data -= plain_json

    others = _without_indexes(found - data, data)
    if not data:
        raise UserError(f"{setting}: {name} has no data files. They are {known}.")
    for_validation = setting.endswith("eval_dirs")
    data, warnings = of_one_split(name, data, for_validation, as_begun)
    if not as_begun:
        _require_nothing_masked(data & flat)
        _require_no_records(plain_json.intersection(others), data, setting)
    formats = set(map(format_of, data))
    _require_indexes([path for path in data if format_of(path) == "megatron"])
    copies = [path for path in data if codec_of(path) and path.rpartition(".")[0] in data]
    copies += [path for path in data if format_of(path) == "megatron" and len(formats) > 1]
    if copies:
        raise UserError(
            f"{setting}: {min(copies)} may be a copy of other data in {name}. Choose with a glob, "
            f"such as {name}/**/*{PurePath(min(copies)).suffix}."
        )
    if others:
        warnings.append(f"{name} has {len(others)} file(s) that are not read, such as {others[0]}.")
    if len(formats) > 1:
        examples = sorted({format_of(path): path for path in sorted(data)}.values())
        warnings.append(f"{name} has several formats, and all are read: {', '.join(examples)}.")
    return sorted(data), warnings


def _files_in(name: str, setting: str) -> set[str]:
    matches = [name] if path_of(name).exists() else []
    if not (matches or is_url(name)):
        matches = glob.glob(name, recursive=True)  # noqa: PTH207
    if not matches:
        raise UserError(f"{setting}: {name} does not exist. Give a folder, a file or a glob.")
    visited: set[str] = set()
    return {path for match in sorted(matches) for path in _walk(match, setting, visited)}


def _objects_in(url: str) -> set[str] | None:
    """Returns what `_walk` would find in a folder or glob of objects, or None if it is neither."""
    if not (objects := catalog.matching(url)):
        catalog.forget(f"{posixpath.splitext(url)[0]}.")  # It may be one object, with an index.
        return None
    return {
        each
        for each, names in objects.items()
        if not (any(map(_is_hidden, names)) or _STRAY.fullmatch(posixpath.basename(each)))
    }


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "_temporary"  # That is Spark's unfinished work.


def _require_nothing_masked(paths: Iterable[str]) -> None:
    """Refuses datatrove's files whose `.loss` file has a 0 for a token not to be trained on."""
    for mask in (path_of(f"{path}.loss") for path in sorted(paths)):
        if mask.is_file() and b"\0" in _start_of(mask):
            raise UserError(
                f"{mask} masks some tokens, and Maester would train on all of them. Remove it if "
                "that is meant, or give the data as conversations."
            )


def _require_no_records(ignored: set[str], data: set[str], setting: str) -> None:
    """Refuses to pass over a `.json` file that holds a sizable list of records."""
    for path in map(path_of, sorted(ignored)):
        is_sizable = path.stat().st_size > max(2**16, path_of(min(data)).stat().st_size / 10)
        if is_sizable and _RECORDS.match(_start_of(path)):
            raise UserError(
                f"{setting}: {path} holds records, and a plain .json file is not read beside other "
                "data. Choose the files with a glob, and give this one as a source of its own."
            )


def _start_of(path: AnyPath) -> bytes:
    with reading(str(path)), path.open("rb") as file:
        return file.read(2**20).removeprefix(codecs.BOM_UTF8)


def _without_indexes(others: set[str], data: set[str]) -> list[str]:
    """Returns the other files, less those that describe a data file. Refuses a lone `.idx`."""
    stems = {path.rpartition(".")[0] for path in data} | data
    indexes = {path for path in others if path.lower().endswith(".idx")}
    for path in sorted(indexes):
        if path[:-4] not in stems:
            raise UserError(f"{path} has no .bin file beside it. Restore that, or remove this.")
    indexes |= {f"{path}{ending}" for path in data for ending in (".index", ".metadata")}
    indexes |= {f"{stem}.csv.gz" for stem in stems}  # OLMo's list of a file's documents.
    return sorted(others - indexes)


def _require_indexes(paths: list[str]) -> None:
    """Refuses a `.bin` without an index among Megatron's files. Alone, it is a flat token file."""
    missing = [index for path in paths if not (index := index_of(path)).exists()]
    if 0 < len(missing) < len(paths):
        raise UserError(
            f"{min(map(str, missing))} is missing, and the other .bin files have theirs."
        )


def _walk(path: str, setting: str, visited: set[str], is_file: bool = False) -> Iterator[str]:
    """Yields the files that are not hidden or stray. It follows links, but no folder twice."""
    if is_file or not os.path.isdir(path):  # noqa: PTH112
        if not _STRAY.fullmatch(path.rpartition(os.sep)[2]):
            yield path
    elif (real := os.path.realpath(path)) not in visited:
        visited.add(real)
        try:
            # A plain file's entry spares a call to the file system.
            names = sorted((x.name, x.is_file(follow_symlinks=False)) for x in os.scandir(path))
        except OSError as error:
            raise UserError(f"{setting}: cannot list {path}: {error.strerror}.") from None
        for each, is_file in names:
            if not _is_hidden(each):
                inner = f"{path.rstrip(os.sep)}{os.sep}{each}"
                yield from _walk(inner, setting, visited, is_file)


def short_names(names: list[str]) -> list[str]:
    """Returns each source's name in metrics: its folder's, with its parents if that is shared."""
    names = [url.at(None) if (url := HubUrl.of(name)) else name for name in names]
    paths = [[part for part in PurePath(name).parts[1:] if not _is_pattern(part)] for name in names]
    shown: list[str] = []
    for parts in paths:
        others = [other for other in paths if other != parts]
        depth = 1
        while depth < len(parts) and any(other[-depth:] == parts[-depth:] for other in others):
            depth += 1
        name = "-".join(parts[-depth:]) or "data"
        if format_of(name):
            name = re.sub(r"(\.\w+)?\.\w+$" if codec_of(name) else r"\.\w+$", "", name)
        shown.append(f"{name}-{len(shown) + 1}" if name in shown else name)
    return shown


def _is_pattern(part: str) -> bool:
    return "*" in part or "?" in part
