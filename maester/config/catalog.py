"""The settings as a flat list, for `--help`, the reference page and "did you mean"."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel

from maester.config.fields import Group, kinds_of
from maester.config.settings import Config


@dataclass(frozen=True)
class Setting:
    section: str
    name: str
    """A setting in a table has a dotted name, such as `dataset.data_dirs`."""
    default: str
    """This is spelled as in TOML. It is "" if the setting is unset, required or too long to
    show."""
    description: str
    is_switch: bool


def all_settings() -> list[Setting]:
    """Lists the settings in the manual's order. A group's docstring is its section's title."""
    groups = [base for base in reversed(Config.__bases__) if issubclass(base, Group)]
    return [setting for group in groups for setting in _settings_of(group, str(group.__doc__), "")]


def _settings_of(group: type[BaseModel], section: str, prefix: str) -> Iterator[Setting]:
    for name, field in group.model_fields.items():
        kinds = kinds_of(field.annotation)
        if not isinstance(field.default, Group):  # A table that is always there only has entries.
            is_hidden = field.default is None or field.default_factory or field.is_required()
            yield Setting(
                section=section,
                name=prefix + name,
                default="" if is_hidden else json.dumps(field.default),
                description=" ".join(str(field.description).split()),
                is_switch=bool in kinds,
            )
        for table in filter(_is_group, kinds):
            yield from _settings_of(table, section, f"{prefix}{name}.")


def _is_group(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Group)
