"""Reading documents from Parquet files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maester.errors import UserError, first_line, suggest

_BATCH_ROWS = 256
_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class FileSummary:
    row_groups: list[tuple[int, int]]
    """The rows of each, and its bytes of text."""
    digest: bytes
    """Of the file's size and its end, where Parquet describes its contents."""


def summarize(path: Path, column: str) -> FileSummary:
    with _opened(path) as file:
        _check_column(path, file.schema_arrow, column)
        leaf = [file.schema.column(i).path for i in range(len(file.schema))].index(column)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        sizes = [(group.num_rows, group.column(leaf).total_uncompressed_size) for group in groups]
        size = path.stat().st_size
        with path.open("rb") as raw:
            raw.seek(max(0, size - _TAIL_BYTES))
            return FileSummary(sizes, hashlib.sha256(b"%d %b" % (size, raw.read())).digest())


def read_rows(path: Path, column: str, row_group: int, start: int, stop: int) -> Any:
    """Those rows of the row group, as an Arrow array. Memory follows them, not the group."""
    pieces, seen = [], 0
    with _opened(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, [row_group], [column], use_threads=False):
            if seen + len(batch) > start:
                texts = batch.column(0)
                for field in column.split(".")[1:] if batch.schema.names != [column] else []:
                    texts = texts.flatten()[texts.type.get_field_index(field)]
                pieces.append(texts[max(0, start - seen) : stop - seen].cast(pa.large_string()))
            seen += len(batch)
            if seen >= stop:
                break
        rows = pa.concat_arrays(pieces)
        rows.validate(full=True)  # That it is UTF-8.
        return rows


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path} as Parquet text: {first_line(error)} Replace or remove the file."
        ) from None


def _check_column(path: Path, schema: Any, column: str) -> None:
    def leaves(fields: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for field in fields:
            if pa.types.is_struct(field.type):
                yield from leaves(field.type, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name, field.type

    kinds = dict(leaves(schema, ""))
    if column not in kinds:
        raise UserError(
            f"{path} has no column {column!r}. Set dataset.text_column to one of "
            f"{', '.join(kinds)}.{suggest(column, kinds)}"
        )
    kind = kinds[column].value_type if pa.types.is_dictionary(kinds[column]) else kinds[column]
    if not any(word in str(kind).split("<")[0] for word in ("string", "binary", "null")):
        raise UserError(
            f"{path}: the column {column!r} holds {kind}, not text. Set dataset.text_column."
        )
