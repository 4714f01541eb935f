"""What the commands share that write each source of a config anew, in a folder of its own."""

import json
from pathlib import Path

from maester.config import Config
from maester.config.stages import stage_configs
from maester.errors import UserError
from maester.urls import absolute

KINDS = ("data_dirs", "eval_dirs")
SourceKey = tuple[str, str]
"""This is a source's setting, one of `KINDS`, and its name in that."""


def with_all_sources(config: Config) -> Config:
    """Returns the config with the sources of every stage, which must be read by the same rules."""
    if not config.stages:
        return config
    stages = [each.dataset for each in stage_configs(config)]
    for name in ("text_column", "text_documents"):
        if any(getattr(each, name) != getattr(config.dataset, name) for each in stages):
            raise UserError(
                f"The stages differ in dataset.{name}. Run this for one stage at a time, with "
                "--stages '[]' and that stage's dataset settings."
            )
    given = {
        kind: list(dict.fromkeys(name for stage in stages for name in getattr(stage, kind)))
        for kind in KINDS
    }
    return config.changed(dataset=config.dataset.changed(**given))


def folders_in(out: Path, config: Config) -> list[tuple[SourceKey, Path]]:
    """Returns each of the config's sources with the folder in `out` that it is written to."""
    from maester.data.listing import short_names

    sources = [(kind, name) for kind in KINDS for name in getattr(config.dataset, kind)]
    shorts = short_names([absolute(name) for _, name in sources])
    return [(source, out / short) for source, short in zip(sources, shorts, strict=True)]


def print_new_settings(config: Config, targets: list[tuple[SourceKey, Path]]) -> None:
    """Prints the settings with which each stage reads the folders that were written."""
    print("\nTo train on them:")
    stages = [each.dataset for each in stage_configs(config)]
    folders = dict(targets)
    for number, stage in enumerate(stages):
        table = "dataset." if number else ""
        lines = [
            f"{table}{kind} = {json.dumps([str(folders[kind, x]) for x in getattr(stage, kind)])}"
            for kind in KINDS
            if getattr(stage, kind) != (getattr(stages[number - 1], kind) if number else [])
        ]
        if lines:
            print("", f"# In stage {number}:" if number else "[dataset]", *lines, sep="\n")
