"""The records of files of conversations: JSON Lines, JSON, Parquet, Arrow, CSV and TSV."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maester.data.chat.verdicts import VERDICT_KEYS
from maester.data.copies import DataFile, sample_of
from maester.data.formats.base import BadRecord, Rules, reading
from maester.data.formats.delimited import delimited_records, delimiter_of
from maester.data.formats.json_records import Record, json_records
from maester.data.formats.tables import arrow_input, open_arrow
from maester.data.listing import format_of, list_files
from maester.errors import UserError, first_line
from maester.urls import absolute

MEDIA = [
    kind + ending
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_data", "_bytes")
]
_READ = {"messages", "prompt", "completion", "system", "tools", "functions", "documents", *MEDIA}
_READ |= {"chat_template_kwargs", "enable_thinking", *VERDICT_KEYS}
_READ |= {"instruction", "input", "output", "history", "train", "weight", "rejected"}
"""These columns of a table are read. Of the others, only the names count."""
_TEXT_CELLS = {"prompt", "completion", "instruction", "input", "output", "system"}
"""These cells of a CSV file are text, even if they read like JSON other than turns."""


def conversation_files(
    names: list[str], setting: str, as_begun: bool = False
) -> tuple[list[DataFile], list[str]]:
    """Returns the files of all those sources, and warnings. See `list_files` for `as_begun`."""
    sources = [absolute(name) for name in names]
    listed = [
        list_files(each, setting, json_is_data=True, takes_csv=True, as_begun=as_begun)
        for each in sources
    ]
    files = []
    for source, (paths, _) in zip(sources, listed, strict=True):
        for path in paths:
            with reading(path):
                _, digest = sample_of(path)
            files.append(DataFile(path, digest[:8].hex(), source=source))
    return files, [warning for _, warnings in listed for warning in warnings]


def read_records(
    path: str, columns: Collection[str], rules: Rules, texts: Collection[str] = ()
) -> Iterator[Record]:
    """Yields a file's records. Of a table it reads the usual columns, those `columns`, and the
    `texts`, whose cells in a CSV file stay text."""
    read = {*_READ, *columns, *texts}
    with reading(path):
        match "csv" if delimiter_of(path) else format_of(path):
            case "parquet":
                with pq.ParquetFile(arrow_input(path)) as file:
                    yield from _numbered(path, _rows(file.iter_batches(256), read))
            case "arrow":
                batches = open_arrow(path).read_all().to_batches(256)
                yield from _numbered(path, _rows(batches, read))
            case "jsonl":
                yield from json_records(path, rules, is_turn)
            case "csv":
                yield from delimited_records(path, rules, read, partial(_may_be_json, texts))
            case _:
                raise UserError(
                    f"{path} cannot hold conversations. Give JSON Lines, JSON, Parquet, Arrow, CSV "
                    "or TSV."
                )


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def _may_be_json(texts: Collection[str], column: str, value: Any) -> bool:
    """Tells whether a CSV file's cell stands for that value, and not for its own text."""
    if column in texts:
        return False
    has_turns = isinstance(value, list) and bool(value) and all(map(is_turn, value))
    return column not in _TEXT_CELLS or (has_turns and column in ("prompt", "completion"))


def _numbered(path: str, rows: Iterator[Callable[[], Any]]) -> Iterator[Record]:
    try:
        for number, row in enumerate(rows, start=1):
            yield Record(partial("{}, row {}".format, path, number), row)
    except ValueError as error:  # Python has no type for a value.
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def _rows(batches: Iterable[Any], read: set[str]) -> Iterator[Callable[[], Any]]:
    """Yields for each row a function that gives its record."""
    for batch in batches:
        columns = {
            name: values.to_pylist(maps_as_pydicts="lossy")
            if name in read
            else [each or None for each in values.is_valid().to_pylist()]
            for name, values in zip(batch.schema.names, batch.columns, strict=True)
        }
        convert = _converter(pa.struct([each for each in batch.schema if each.name in read]))
        for row in zip(*columns.values(), strict=True):
            yield partial(convert, dict(zip(columns, row, strict=True)))


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that makes a value of that Arrow type what JSON Lines would give.

    It parses Arrow's JSON type, and drops null keys: a table gives each record, and each call, all
    others' keys as nulls.
    """
    if isinstance(kind, pa.BaseExtensionType):
        return _from_json if kind.extension_name == "arrow.json" else _converter(kind.storage_type)
    if pa.types.is_struct(kind) or pa.types.is_map(kind):
        is_map = pa.types.is_map(kind)
        fields = {} if is_map else {each.name: _converter(each.type) for each in kind}
        other = _converter(kind.item_type) if is_map else _unchanged
        return lambda value: {
            key: fields.get(key, other)(each) for key, each in value.items() if each is not None
        }
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type)
    if hasattr(kind, "value_type"):
        convert = _converter(kind.value_type)
        return lambda value: [None if each is None else convert(each) for each in value]
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _from_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        raise BadRecord(f"{text[:40]!r} has Arrow's JSON type, but is not JSON") from None
