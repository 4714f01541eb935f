"""Conversations from JSON Lines, JSON and Parquet files, in the usual spellings."""

import codecs
import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from maester.data.formats.base import BadRecord, Block, Rules, reading
from maester.data.formats.lines import Lines, codec_of, place_of
from maester.data.formats.text import check_line_ends, parse_json
from maester.data.listing import format_of
from maester.errors import UserError, suggest

Turns = list[dict[str, str]]
"""Each has a `role` and its `content`."""

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


class Record(NamedTuple):
    place: Callable[[], str]
    """Names it in a message."""
    turns: Callable[[], Turns]
    """Raises `BadRecord`."""


def read_records(path: str, column: str, rules: Rules) -> Iterator[Record]:
    readers = {"parquet": _parquet_records, "jsonl": _json_records}
    if (reader := readers.get(format_of(path) or "")) is None:
        raise UserError(f"{path} cannot hold conversations. Give JSON Lines, JSON or Parquet.")
    with reading(path):
        yield from reader(path, column, rules)


def _parquet_records(path: str, column: str, rules: Rules) -> Iterator[Record]:
    with pq.ParquetFile(path) as file:
        try:
            key = _key(file.schema_arrow.names, column)
        except BadRecord as problem:
            raise UserError(f"{path}: {problem}.") from None
        batches = file.iter_batches(1024, columns=[key])
        for number, value in enumerate(x for batch in batches for x in batch[key].to_pylist()):
            yield Record(partial("{}, row {}".format, path, number + 1), partial(_turns, value))


def _json_records(path: str, column: str, rules: Rules) -> Iterator[Record]:
    def of_line(line: bytes) -> Turns:
        Block(rules).refuse_above_limit(len(line))
        return _in_record(parse_json(line), column)

    with closing(Lines(path)) as lines:
        check_line_ends(lines)
        name = path.rpartition(".")[0] if codec_of(path) else path
        if not (name.lower().endswith(".json") and (whole := _as_one_value(path))):
            for at, line in lines.between(0, math.inf, rules.most_bytes):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield Record(partial(place_of, path, at), partial(of_line, line))
            return
    for number, value in enumerate(whole, start=1):
        place = partial("{}, entry {}".format, path, number)
        yield Record(place, partial(_in_record, value, column))


def _as_one_value(path: str) -> list[Any] | None:
    """The records of a `.json` file, or None if it has one on each line, as many do."""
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
    is_list_of_records = isinstance(value, list) and not (value and _is_turn(value[0]))
    return value if is_list_of_records else [value]


def _key(names: list[str], column: str) -> str:
    for key in (column, "messages"):
        if key in names:
            return key
    raise BadRecord(
        f"there is no {column!r} and no 'messages'.{suggest(column, names)} Set "
        f"sft.conversation_column to one of {', '.join(names[:30])}"
    )


def _in_record(record: Any, column: str) -> Turns:
    return _turns(record[_key(list(record), column)] if isinstance(record, dict) else record)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def _turns(value: Any) -> Turns:
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRecord("the conversation is text, but not a list of turns in JSON") from None
    if not (isinstance(value, list) and all(map(_is_turn, value))):
        raise BadRecord("this is not a list of turns with role and content, or from and value")
    turns = list(map(_turn, value))
    if not any(turn["role"] == "assistant" and turn["content"].strip() for turn in turns):
        raise BadRecord("the conversation has no answer: no turn of the assistant with text")
    return turns


def _turn(turn: dict[str, Any]) -> dict[str, str]:
    keys = ("role", "content") if turn.get("role") else ("from", "value")
    role, content = str(turn[keys[0]]), turn.get(keys[1])
    if role.lower() not in _ROLES:
        raise BadRecord(f"the role {role!r} is unknown. The roles are {', '.join(_ROLES)}")
    for key in ("tool_calls", "function_call", "reasoning_content"):
        if turn.get(key):
            raise BadRecord(f"a turn has {key}, which would be lost. Write that into its text")
    if turn.get("weight") not in (None, 1):
        raise BadRecord("a turn has a weight, but only sft.mask_strategy says what is trained on")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecord(f"a turn of {role!r} has no text as its {keys[1]!r}")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise BadRecord("the text has half of a surrogate pair") from None
    return {"role": _ROLES[role.lower()], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
