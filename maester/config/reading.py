"""Reads a config's TOML, within limits that keep a malformed file from exhausting memory."""

import re
import tomllib
from pathlib import Path
from typing import Any

from maester.errors import UserError
from maester.files import read_text

MOST_BYTES = 4 * 2**20
MOST_DEPTH = 32
"""Tables and lists may nest this deep, and so may configs that extend each other."""
MOST_VALUES = 100_000
LONGEST_KEY = 1024

# tomllib's memory grows with the square of the dots in a key, so those are counted beforehand.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{2 * MOST_DEPTH}}}", re.MULTILINE)
_TOO_DEEP = f"nests more than {MOST_DEPTH} tables or lists. Flatten it"


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MOST_BYTES)
    try:
        return parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        last_line = f"line {len(text.splitlines())}, the end of the file"
        reason = str(error).replace("end of document", last_line)
        raise UserError(f"{path} is not valid TOML: {reason}.") from None
    except ValueError as error:
        raise UserError(f"{path} {error}.") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. A `ValueError`'s message goes on from the name of the text's source."""
    if _DEEP_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    check_shape(table)
    return table


def check_shape(value: Any) -> None:
    """Raises `ValueError` if a value nests too deep, or has too many entries or too long a key."""
    level = [value]
    count = 0
    for _ in range(MOST_DEPTH + 1):
        tables = [each for each in level if isinstance(each, dict)]
        if any(len(str(key)) > LONGEST_KEY for table in tables for key in table):
            raise ValueError(f"has a key of more than {LONGEST_KEY:,} characters. Shorten it")
        containers = [each for each in level if isinstance(each, list)]
        containers += [list(table.values()) for table in tables]
        level = [entry for container in containers for entry in container]
        count += len(level)
        if count > MOST_VALUES:
            raise ValueError(f"has more than {MOST_VALUES:,} values. Name many files by a glob")
    if level:
        raise ValueError(_TOO_DEEP)
