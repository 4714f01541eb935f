"""The records of CSV and TSV files, whose first line names the columns."""

import csv
import io
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

from maester.data.formats.base import BadRecord, Rules
from maester.data.formats.json_records import Record
from maester.data.formats.lines import Lines, codec_of
from maester.errors import UserError

_DELIMITERS = {"csv": ",", "tsv": "\t"}


def delimiter_of(path: str) -> str | None:
    name = path.rpartition(".")[0] if codec_of(path) else path
    return _DELIMITERS.get(name.rpartition(".")[2].lower())


def delimited_records(
    path: str, rules: Rules, columns: Collection[str], may_be_json: Callable[[str, Any], bool]
) -> Iterator[Record]:
    """Yields a file's rows. The first line may spell the `columns` with capitals.

    A cell is text, unless it holds JSON that `may_be_json` accepts for one of those columns.
    """

    def record(names: list[str], cells: list[str]) -> dict[str, Any]:
        _require_one_row(names, cells, delimiter)
        return {
            name: value if name in columns and may_be_json(name, value := _value(cell)) else cell
            for name, cell in zip(names, cells, strict=True)
        }

    csv.field_size_limit(max(csv.field_size_limit(), int(rules.most_bytes)))
    with closing(Lines(path)) as lines:
        text = io.TextIOWrapper(lines.file, "utf-8-sig", newline="")
        line = 1
        try:
            header = text.readline()
            # Excel writes semicolons in much of Europe, and people call any table a CSV file.
            named = delimiter_of(path) or ","
            delimiter = next((each for each in (named, ";", "\t") if each in header), named)
            rows = csv.reader(
                chain([header], text),
                delimiter=delimiter,
                skipinitialspace=f"{delimiter} " in header,
                strict=True,
            )
            given = [name.strip() for name in next(rows, [])]
            in_lower_case = set(columns) - set(given)
            names = [name.lower() if name.lower() in in_lower_case else name for name in given]
            line = rows.line_num + 1
            for cells in rows:
                if any(map(str.strip, cells)):
                    location = partial("{}, line {}".format, path, line)
                    yield Record(location, partial(record, names, cells))
                line = rows.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: {error}. Put a cell that has quotes in quotes, and double "
                "those within it."
            ) from None
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _require_one_row(names: list[str], cells: list[str], delimiter: str) -> None:
    if len(cells) != len(names):
        raise BadRecord(
            f"the row has {len(cells)} cells, and the first line names {len(names)} columns, "
            f"starting with {''.join(names[:1])[:40]!r}. Remove any line above the names, and put "
            "a cell that has the delimiter or a line break in quotes"
        )
    if delimiter == "\t" and len(names) > 1:  # Many programs write TSV without any quoting.
        lines = "\t".join(cells).split("\n")
        if len(lines) > 1 and all(each.count("\t") == len(names) - 1 for each in lines):
            raise BadRecord(
                f"a quote joins {len(lines)} lines that could each be a row. Put a cell that "
                "begins with a quote in quotes, and double those within it"
            )


def _value(cell: str) -> Any:
    """Parses a cell that is JSON. Spreadsheets and pandas write true and false in capitals."""
    with suppress(ValueError):
        return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell, strict=False)
    return cell
