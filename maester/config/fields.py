"""The base of every settings group, and the value types that several of them use."""

import json
import os
import re
import sys
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from maester.config.reading import check_shape, parse_toml
from maester.urls import BUCKETS, HUB, checked_url

_LONGEST_NAME, _LONGEST_PATH = 255, 4095
VARIABLE = re.compile(r"\$\{(\w+)\}", re.ASCII)


def parse_literal(text: str) -> Any:
    """Returns the value that `text` spells in JSON or TOML, or else the text itself."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        check_shape(value)
        return value
    with suppress(ValueError):
        return parse_toml(f"value = {text}")["value"]
    return {"True": True, "False": False, "None": None}.get(text, text)


def kinds_of(annotation: Any) -> set[Any]:
    """Returns the plain types that an annotation admits: {list, NoneType} for `list[str] |
    None`."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return kinds_of(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    return {origin or annotation}


G = TypeVar("G", bound="Group")


class Group(BaseModel):
    """Holds a frozen set of settings. A field's docstring is its description in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def part(self, group: type[G]) -> G:
        """Returns the settings that belong to `group`, as an instance of that class."""
        values = {name: getattr(self, name) for name in group.model_fields if hasattr(self, name)}
        return cast(G, group.model_construct(self.model_fields_set & values.keys(), **values))

    def changed(self, **settings: Any) -> Self:
        """Returns a copy with those values, which are not validated and count as set."""
        return self.model_copy(update=settings)

    def without_effect(self, needs: Mapping[str, tuple[object, str]], table: str = "") -> list[str]:
        """Returns a warning for each setting that was changed though what it needs is off.

        Each key of `needs` is some settings' names, separated by spaces. Its value says whether
        their need is met, and describes the need. `table` is put before each name.
        """
        return [
            f"{table}{name} has no effect without {need}."
            for names, (is_met, need) in needs.items()
            for name in names.split()
            if not is_met and getattr(self, name) != type(self).model_fields[name].default
        ]

    @field_validator("*", mode="before")
    @classmethod
    def _from_text(cls, value: Any, info: ValidationInfo) -> Any:
        """Parses lists, tables and "none", which the command line and environment give as text."""
        kinds = kinds_of(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in kinds and kinds & {int, float}:
            raise ValueError("should be a number, not true or false")
        if not isinstance(value, str):
            return [value] if list in kinds and type(value) in (int, float) else value
        if type(None) in kinds and means_none(value):
            return None
        if str not in kinds and value.lstrip().startswith(("[", "{")):
            return parse_literal(value)
        if list in kinds:
            return [part.strip() for part in value.split(",") if part.strip()]
        return value


def means_none(value: Any) -> bool:
    """Returns whether a value that is not yet validated leaves an optional setting unset."""
    return value is None or (isinstance(value, str) and value.lower() in ("", "none", "null"))


def _expand(path: str) -> str:
    """Replaces `${VARIABLE}` and `~` in a path."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"uses ${{{match[1]}}}, which is not set. Export it first")
        return os.environ[match[1]]

    return os.path.expanduser(VARIABLE.sub(value_of, path))  # noqa: PTH111


def _expand_unless_url(name: str) -> str:
    """Expands a path, but leaves the variables of a URL until it is used.

    They may hold an access token, and settings are written to the job's folder.
    """
    try:
        path = _expand(name)
    except ValueError:
        return name
    return name if "://" in path else path


def _check_path(path: str) -> str:
    if "\0" in path:
        raise ValueError("has a null character, which no path can. Remove it")
    size, unit = (len, "characters") if sys.platform == "darwin" else (_bytes_in, "bytes")
    if (longest := max(map(size, path.split("/")))) > _LONGEST_NAME:
        raise ValueError(
            f"has a name of {longest} {unit}, and a file's can have {_LONGEST_NAME}. Shorten it"
        )
    if _bytes_in(path) > _LONGEST_PATH:
        raise ValueError(f"is longer than the {_LONGEST_PATH} bytes of a path. Shorten it")
    return path


def _bytes_in(text: str) -> int:
    return len(os.fsencode(text))


def _check_inside_job(name: str) -> str:
    path = PurePath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError("must be a name, or a relative path without '..'")
    return name


def precision_name(name: Any) -> str:
    spelling = str(name).lower()
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(spelling, spelling)


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


PathText = Annotated[
    str,
    StringConstraints(min_length=1),
    BeforeValidator(_path_as_text),
    AfterValidator(_expand),
    AfterValidator(_check_path),
]
PathOrUrl = Annotated[
    str,
    StringConstraints(min_length=1),
    BeforeValidator(_path_as_text),
    AfterValidator(_expand_unless_url),
    AfterValidator(_check_path),
]
PathOrBucket = Annotated[PathText, AfterValidator(partial(checked_url, schemes=BUCKETS))]
SourceName = Annotated[PathText, AfterValidator(partial(checked_url, schemes=[*BUCKETS, HUB]))]
Fraction = Annotated[float, Field(ge=0, le=1)]
FolderName = Annotated[PathText, AfterValidator(_check_inside_job)]
Precision = Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(precision_name)]
PRECISIONS = typing.get_args(typing.get_args(Precision)[0])
