"""The whole records of a file of JSON Lines or JSON, for conversations and speech."""

import codecs
import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from maester.data.formats.base import Chunk, Rules
from maester.data.formats.json_array import is_array
from maester.data.formats.lines import Lines, codec_of, location_of
from maester.data.formats.text import check_line_ends, parse_json
from maester.errors import UserError


class Record(NamedTuple):
    location: Callable[[], str]
    """This names the record in a message."""
    value: Callable[[], Any]
    """This parses the record, or raises `BadRecord`."""
    origin: int = 0
    """This is its number in its file times the count of the files, plus its file's number."""


def json_records(
    path: str, rules: Rules, is_part: Callable[[Any], bool] = lambda _: False
) -> Iterator[Record]:
    """Yields a file's records. One array is one record if its first entry `is_part` of a record."""

    def of_line(line: bytes) -> Any:
        Chunk(rules).refuse_above_limit(len(line))
        return parse_json(line)

    with closing(Lines(path)) as lines:
        check_line_ends(lines)
        name = path.rpartition(".")[0] if codec_of(path) else path
        may_be_whole = lines.file.peek() and (name.lower().endswith(".json") or is_array(lines))
        whole = _as_one_value(path, is_part) if may_be_whole else None
        if whole is None:
            for at, line in lines.between(0, math.inf, rules.most_bytes):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield Record(partial(location_of, path, at), partial(of_line, line))
            return
    for index in range(len(whole)):
        location = partial("{}, entry {}".format, path, index + 1)
        yield Record(location, partial(whole.__getitem__, index))


def _as_one_value(path: str, is_part: Callable[[Any], bool]) -> list[Any] | None:
    """Returns the records of a `.json` file, or None if it has one on each line, as many do."""
    with closing(Lines(path)) as lines:
        content = lines.file.read()
    try:
        value = json.loads(content, strict=False)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    except (UnicodeError, RecursionError):
        raise UserError(f"{path} is not JSON in UTF-8.") from None
    is_list_of_records = isinstance(value, list) and not (value and is_part(value[0]))
    return value if is_list_of_records else [value]
