"""Command lines that mix a command's own arguments with overrides of settings."""

import argparse
import functools
import itertools
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from maester.config import Config, load_config
from maester.config.catalog import all_settings
from maester.config.settings import DatasetSettings
from maester.errors import UserError, warn
from maester.job.folder import as_resumed, find_checkpoints
from maester.plugin_loader import load_plugins
from maester.storage.paths import AnyPath
from maester.urls import BUCKETS, checked_url

T = TypeVar("T")

CONFIG_HELP = "a TOML file, the name of a packaged recipe, or a job folder"
_TRUTHS = ("true", "false", "1", "0", "yes", "no", "on", "off")


class Parser(argparse.ArgumentParser):
    """Parses a command's arguments, and raises a `UserError` where argparse would exit."""

    def __init__(self, command: str, description: str, takes_settings: bool = False):
        self.command = command
        self._takes_settings = takes_settings
        self._flags: set[str] = set()
        super().__init__(f"maester {command}", description=description, allow_abbrev=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self._flags.update(names)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        return super().format_help() + (_settings_help() if self._takes_settings else "")

    def parse_with_overrides(
        self, words: Sequence[str]
    ) -> tuple[argparse.Namespace, dict[str, str]]:
        """Returns the command's own arguments, and the overrides of settings.

        Every `--name value` or `--name=value` that is not the command's own is such an override.
        """
        own: list[str] = []
        overrides: dict[str, str] = {}
        rest = list(words)
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            if (dashed := flag.replace("_", "-")) in self._flags:
                own.append(dashed + equals + value)
            elif not word.startswith("--"):
                own.append(word)
            else:
                name = flag.removeprefix("--").replace("-", "_")
                overrides[name] = value if equals else _take_value(name, rest)
        return self.parse_args(own), overrides


def load_with_plugins(source: str, overrides: dict[str, str]) -> Config:
    """Loads a config and its plug-ins. A job that has begun keeps the values that it began with."""
    config = load_config(source, overrides)
    load_plugins(config.plugins)
    return as_resumed(config)


def warn_once() -> Callable[[str], None]:
    """Returns a function that prints each distinct warning once."""
    return functools.cache(warn)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, but is {text!r}")
    return int(text)


def checkpoints_at(path: Path, damaged_too: bool = False) -> list[Path]:
    """Returns the checkpoints that a JOB_OR_CHECKPOINT argument names, oldest first."""
    return _require_checkpoints(find_checkpoints(path, damaged_too), path)


def checkpoints_in_bucket(url: str) -> list[AnyPath]:
    from maester.checkpoint.fetching import checkpoints_under

    return _require_checkpoints(checkpoints_under(url), url)


def _require_checkpoints(found: list[T], source: object) -> list[T]:
    if not found:
        raise UserError(
            f"{source} is neither a job folder, like jobs/demo, nor a checkpoint, like "
            "jobs/demo/checkpoints/step-100."
        )
    return found


def path_or_bucket(text: str) -> str:
    try:
        return checked_url(text, BUCKETS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def refuse_inside_the_data(out: Path, dataset: DatasetSettings) -> None:
    """Refuses an output inside a source, as the next reading would take it for a part of that."""
    for source in [*dataset.data_dirs, *dataset.eval_dirs]:
        if out.is_relative_to(Path(source).resolve()):
            raise UserError(f"{out} is inside the source {source}. Give a place outside the data.")


def _take_value(name: str, rest: list[str]) -> str:
    """Pops the value of the setting `name` from the words after it. A switch alone means true."""
    setting = next((each for each in all_settings() if each.name == name), None)
    if setting and setting.is_switch:
        return rest.pop(0) if rest and rest[0].lower() in _TRUTHS else "true"
    if rest and not rest[0].startswith("--"):
        return rest.pop(0)
    if setting:
        raise UserError(f"--{name.replace('_', '-')} needs a value.")
    return "true"  # Loading the config will say that it is unknown.


def _settings_help() -> str:
    lines = ["", "Any setting can follow, as --name VALUE or --name=VALUE. Defaults are shown."]
    for section, settings in itertools.groupby(all_settings(), key=lambda each: each.section):
        lines += ["", f"{section}:"]
        for each in settings:
            lines.append(f"  --{each.name.replace('_', '-')} {each.default}".rstrip())
            lines += textwrap.wrap(
                each.description, 96, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines) + "\n"
