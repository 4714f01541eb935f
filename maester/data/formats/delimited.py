"""The records of CSV and TSV files, whose first line names the columns."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from maester.data.formats.base import BadRecord, Rules
from maester.data.formats.json_records import Record
from maester.data.formats.lines import Lines, codec_of
from maester.errors import UserError

_DELIMITERS = {"csv": ",", "tsv": "\t"}


def delimiter_of(path: str) -> str | None:
    name = path.rpartition(".")[0] if codec_of(path) else path
    return _DELIMITERS.get(name.rpartition(".")[2].lower())


def delimited_records(path: str, rules: Rules, typed: Collection[str]) -> Iterator[Record]:
    """Yields a file's rows. A cell is text, unless its column is `typed` and it holds JSON."""
    csv.field_size_limit(max(csv.field_size_limit(), int(rules.most_bytes)))
    with closing(Lines(path)) as lines:
        text = io.TextIOWrapper(lines.file, "utf-8-sig", newline="")
        rows = csv.reader(text, delimiter=delimiter_of(path) or ",", strict=True)
        line = 1
        try:
            names = [name.strip() for name in next(rows, [])]
            line = rows.line_num + 1
            for cells in rows:
                if any(cells):
                    location = partial("{}, line {}".format, path, line)
                    yield Record(location, partial(_record, names, cells, typed))
                line = rows.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: {error}. Put a cell that has quotes in quotes, and double "
                "those within it."
            ) from None
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _record(names: list[str], cells: list[str], typed: Collection[str]) -> dict[str, Any]:
    if len(cells) != len(names):
        raise BadRecord(
            f"the row has {len(cells)} cells, and the first line names {len(names)} columns. Put "
            "a cell that has the delimiter or a line break in quotes"
        )
    return {x: _value(cell) if x in typed else cell for x, cell in zip(names, cells, strict=True)}


def _value(cell: str) -> Any:
    """Parses a cell that is JSON. Spreadsheets and pandas write true and false in capitals."""
    with suppress(ValueError):
        return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell, strict=False)
    return cell
