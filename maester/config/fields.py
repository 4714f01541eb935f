"""The base of every settings group, and the value types that several of them use."""

import json
import os
import re
import sys
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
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

_LONGEST_NAME, _LONGEST_PATH = 255, 4095
VARIABLE = re.compile(r"\$\{(\w+)\}", re.ASCII)


def parse_literal(text: str) -> Any:
    """The value that `text` spells in JSON or TOML, or else the text itself."""
    with suppress(ValueError, RecursionError):
        check_shape(value := json.loads(text))
        return value
    with suppress(ValueError):
        return parse_toml(f"value = {text}")["value"]
    return {"True": True, "False": False, "None": None}.get(text, text)


def kinds_of(annotation: Any) -> set[Any]:
    """The plain types that an annotation admits: `list[str] | None` gives {list, NoneType}."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return kinds_of(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(kinds_of, typing.get_args(annotation)))
    return {origin or annotation}


G = TypeVar("G", bound="Group")


class Group(BaseModel):
    """A frozen set of settings. A field's docstring is its description in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def part(self, group: type[G]) -> G:
        """Only the settings of that group."""
        values = {name: getattr(self, name) for name in group.model_fields if hasattr(self, name)}
        return cast(G, group.model_construct(self.model_fields_set & values.keys(), **values))

    def changed(self, **settings: Any) -> Self:
        return self.model_copy(update=settings)

    def without_effect(self, needs: Mapping[str, tuple[object, str]], table: str = "") -> list[str]:
        """A warning for each changed setting whose need is not met.

        `needs` has, for some names with spaces between, whether it is met and what it is.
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
        """The command line and the environment spell lists, tables and "unset" as text."""
        kinds = kinds_of(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in kinds and kinds & {int, float}:
            raise ValueError("should be a number, not true or false")
        if not isinstance(value, str):
            return [value] if list in kinds and type(value) in (int, float) else value
        if type(None) in kinds and value.lower() in ("", "none", "null"):
            return None
        if str not in kinds and value.lstrip().startswith(("[", "{")):
            return parse_literal(value)
        if list in kinds:
            return [part.strip() for part in value.split(",") if part.strip()]
        return value


def _expand(path: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"uses ${{{match[1]}}}, which is not set. Export it first")
        return os.environ[match[1]]

    return os.path.expanduser(VARIABLE.sub(value_of, path))  # noqa: PTH111


def _expand_unless_url(name: str) -> str:
    """A URL may hold a token, and settings are written to the job's folder. Its variables are only
    needed where it is used."""
    with suppress(ValueError):
        return name if "://" in (path := _expand(name)) else path
    return name


def _possible_path(path: str) -> str:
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


def _inside_job(name: str) -> str:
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
    AfterValidator(_possible_path),
]
PathOrUrl = Annotated[
    str,
    StringConstraints(min_length=1),
    BeforeValidator(_path_as_text),
    AfterValidator(_expand_unless_url),
    AfterValidator(_possible_path),
]
Fraction = Annotated[float, Field(ge=0, le=1)]
FolderName = Annotated[PathText, AfterValidator(_inside_job)]
Precision = Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(precision_name)]
PRECISIONS = typing.get_args(typing.get_args(Precision)[0])
