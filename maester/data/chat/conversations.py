"""The records of files of conversations: JSON Lines, JSON, Parquet and Arrow."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from maester.data.chat.verdicts import VERDICT_KEYS
from maester.data.copies import DataFile, sample_of
from maester.data.formats.base import Rules, reading
from maester.data.formats.json_records import Record, json_records
from maester.data.formats.tables import open_arrow
from maester.data.listing import format_of, list_files
from maester.errors import UserError, first_line

MEDIA = [
    kind + ending
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_data", "_bytes")
]
_READ = {"messages", "prompt", "completion", "system", "tools", "functions", "documents", *MEDIA}
_READ |= {"chat_template_kwargs", "enable_thinking", *VERDICT_KEYS}
"""These columns of a table are read. Of the others, only the names count."""


def conversation_files(
    names: list[str], setting: str, as_begun: bool = False
) -> tuple[list[DataFile], list[str]]:
    """Returns the files of all those sources, and warnings. See `list_files` for `as_begun`."""
    sources = [str(Path(name).absolute()) for name in names]
    listed = [list_files(each, setting, json_is_data=True, as_begun=as_begun) for each in sources]
    files = []
    for source, (paths, _) in zip(sources, listed, strict=True):
        for path in paths:
            with reading(path):
                _, digest = sample_of(path)
            files.append(DataFile(path, digest[:8].hex(), source=source))
    return files, [warning for _, warnings in listed for warning in warnings]


def read_records(path: str, column: str, rules: Rules) -> Iterator[Record]:
    with reading(path):
        match format_of(path):
            case "parquet":
                with pq.ParquetFile(path) as file:
                    yield from _numbered(path, _rows(file.iter_batches(256), column))
            case "arrow":
                batches = open_arrow(path).read_all().to_batches(256)
                yield from _numbered(path, _rows(batches, column))
            case "jsonl":
                yield from json_records(path, rules, is_turn)
            case _:
                raise UserError(
                    f"{path} cannot hold conversations. Give JSON Lines, JSON, Parquet or Arrow."
                )


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def _numbered(path: str, rows: Iterator[Any]) -> Iterator[Record]:
    try:
        for number, row in enumerate(rows, start=1):
            yield Record(partial("{}, row {}".format, path, number), partial(copy.copy, row))
    except ValueError as error:  # Python has no type for a value.
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def _rows(batches: Iterable[Any], column: str) -> Iterator[Any]:
    for batch in batches:
        columns = {
            name: values.to_pylist(maps_as_pydicts="lossy")
            if name in _READ or name == column
            else [each or None for each in values.is_valid().to_pylist()]
            for name, values in zip(batch.schema.names, batch.columns, strict=True)
        }
        for row in zip(*columns.values(), strict=True):
            yield _without_nulls(dict(zip(columns, row, strict=True)))


def _without_nulls(value: Any) -> Any:
    """Drops null keys. A table gives each record, and each call, all others' keys as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
