"""What the commands share that write each source of a config anew, in a folder of its own."""

import json
from pathlib import Path

from maester.config import Config
from maester.config.stages import stage_configs
from maester.errors import UserError

KINDS = ("data_dirs", "eval_dirs")
Source = tuple[str, str]
"""Its kind, and its name in the config."""


def with_all_sources(config: Config) -> Config:
    """Those of every stage. They are read by one set of rules."""
    if not config.stages:
        return config
    stages = [each.dataset for each in stage_configs(config)]
    for name in ("text_column", "text_documents"):
        if any(getattr(each, name) != getattr(config.dataset, name) for each in stages):
            raise UserError(
                f"The stages differ in dataset.{name}. Run this for one stage at a time, with "
                "--stages '[]' and that stage's dataset settings."
            )
    given = {x: list(dict.fromkeys(y for each in stages for y in getattr(each, x))) for x in KINDS}
    return config.changed(dataset=config.dataset.changed(**given))


def folders_in(out: Path, config: Config) -> list[tuple[Source, Path]]:
    from maester.data.listing import short_names

    sources = [(kind, name) for kind in KINDS for name in getattr(config.dataset, kind)]
    shorts = short_names([str(Path(name).absolute()) for _, name in sources])
    return [(source, out / short) for source, short in zip(sources, shorts, strict=True)]


def print_new_settings(config: Config, places: list[tuple[Source, Path]]) -> None:
    print("\nTo train on them:")
    stages, folders = [each.dataset for each in stage_configs(config)], dict(places)
    for number, stage in enumerate(stages):
        table = "dataset." if number else ""
        lines = [
            f"{table}{kind} = {json.dumps([str(folders[kind, x]) for x in getattr(stage, kind)])}"
            for kind in KINDS
            if getattr(stage, kind) != (getattr(stages[number - 1], kind) if number else [])
        ]
        if lines:
            print("", f"# In stage {number}:" if number else "[dataset]", *lines, sep="\n")
