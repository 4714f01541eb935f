"""Makes a `Config` from a TOML file, a recipe's name or a job folder, and from overrides.

Each source of settings is a `Layer`: first the files that a config extends, then the config itself,
and last the command line. `_load` merges the layers in that order, and validates the result once. A
mistake is reported with the name of the layer that made it.
"""

import copy
import re
from collections.abc import Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_settings import SettingsError

from maester.config import rlrs
from maester.config.explaining import Layer, explain, origin_of, problem
from maester.config.fields import Group, PathText, kinds_of, means_none, parse_literal
from maester.config.reading import MOST_BYTES, MOST_DEPTH, check_shape, read_toml
from maester.config.settings import Config, OptimizerSettings, with_peak_lr
from maester.errors import UserError, first_line
from maester.files import read_json, read_stored, write_stored

CONFIG_FILE = "config.json"
GIVEN_CONFIG_FILE = "given-config.json"
FORMAT_VERSION = 1
_STORED_BYTES = 16 * MOST_BYTES
"""A stored config has absolute paths, and so may be longer than what the user wrote."""
_MOST_ERRORS = 20
_STAGE = "the stage"
"""This is the origin of the layers that make a stage's config."""
_COMMAND_LINE = "the command line"

Table = dict[str, Any]

LENGTHS = ("train_num_steps", "train_num_tokens", "num_epochs")
"""Each of these settings gives the run's length."""

# Setting the first of a pair withdraws what an earlier layer said of the second.
_SUPERSEDES = [
    *permutations(("warmup_steps", "warmup_ratio"), 2),
    *permutations(("cooldown_steps", "cooldown_ratio"), 2),
    *permutations(LENGTHS, 2),
    ("global_batch_size", "gradient_accumulation_steps"),
    ("scheduler", "scheduler_cfg"),
    ("objective", "objective_cfg"),
]
_FREE_FORM = {"opt_cfg", "scheduler_cfg", "objective_cfg", "options"}
"""The entries of these tables have no declared types, so their text is parsed as a literal."""


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a TOML file, a packaged recipe or a job folder.

    `overrides` maps dotted names to values, or to their text as typed on a command line:
    `{"dataset.num_data_workers": 2, "optimizer_groups.0.opt_cfg.lr": "0.01"}`.
    """
    return _load(_read_layers(_locate(str(source), Path()), ()), overrides)


def load_with_grid(source: str, overrides: Mapping[str, Any]) -> tuple[Config, Any]:
    """Loads a config whose file may have a `[sweep]` table, and returns that table beside it.

    A file without one has that of the file that it extends.
    """
    layers = _read_layers(_locate(source, Path()), ())
    grids = [table.pop("sweep") for _, table in layers if "sweep" in table]
    return _load(layers, overrides), grids[-1] if grids else None


def extended(config: Config, stage: Table) -> Config:
    """Returns the config with a stage's settings on top.

    The stage may change part of an optimizer group by a dotted name, as the command line does:
    `"optimizer_groups.0.opt_cfg.lr"`.
    """
    of_groups = {key: value for key, value in stage.items() if key.startswith("optimizer_groups.")}
    others = {key: value for key, value in stage.items() if key not in of_groups}
    if config.lr and (of_groups or "optimizer_groups" in others):
        # `lr` is refused beside groups that are written out, so it is worked into them.
        groups = with_peak_lr(config.optimizer_groups, config.lr)
        config = config.changed(optimizer_groups=groups, lr=None)
    inherited: Table = config.model_dump(exclude_unset=True) | {"stages": []}
    if of_groups:
        inherited |= config.model_dump(include={"optimizer_groups"})
    try:
        return _load([Layer(_STAGE, inherited), Layer(_STAGE, others)], of_groups)
    except UserError as error:
        # The caller names the stage, so the origin is cut from the start of each line.
        raise UserError(re.sub(rf"(?im)^({_STAGE}|{_COMMAND_LINE}): ", "", str(error))) from None


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Returns the config with overrides on top, which are given as to `load_config`."""
    return _load([_layer_of(config)], overrides)


def on_top_of(stored: Table, config: Config) -> Config:
    """Returns the config with what it leaves unset taken from those settings of a job."""
    return _load([Layer(CONFIG_FILE, stored), _layer_of(config)])


def restored(table: Table, origin: str) -> Config:
    """Makes a config from all the settings that a job once ran with, as its history has them."""
    return _load([Layer(origin, _without_derived(dict(table)))])


def flattened(table: Any, prefix: str = "") -> Table:
    """Returns the values of nested tables by dotted names. Tables in a list are numbered."""
    if isinstance(table, list) and table and isinstance(table[0], dict):
        table = dict(enumerate(table))
    if not isinstance(table, dict):
        return {prefix.removesuffix("."): table}
    flat: Table = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.")
    return flat


def _layer_of(config: Config) -> Layer:
    return Layer("the config", config.model_dump(exclude_unset=True))


def _load(layers: list[Layer], overrides: Mapping[str, Any] | None = None) -> Config:
    """Merges the layers and then the overrides, and validates the result."""
    values: Table = {}
    for layer in layers:
        _merge(values, layer.settings)
    command_line = _command_line_layer(overrides or {}, values)
    _merge(values, command_line.settings)
    return _validated(values, [*layers, command_line])


def _command_line_layer(overrides: Mapping[str, Any], earlier: Table) -> Layer:
    settings = _nested(overrides, earlier)
    _require_shape(settings, "The command line")
    if "load_config" in settings:
        raise UserError("load_config belongs in a TOML file. Pass that file as CONFIG instead.")
    names = {name.replace("-", "_") for name in overrides}
    changes_a_group = any(name.startswith("optimizer_groups.") for name in names)
    has_groups = "optimizer_groups" in earlier or "optimizer_groups" in names
    has_weights = not means_none((earlier | settings).get("forced_load_path"))
    if changes_a_group and not has_groups and has_weights:
        raise UserError(
            "The config has no optimizer_groups to change, and with forced_load_path their default "
            "follows from the weights. Set lr, or write the groups out."
        )
    return Layer(_COMMAND_LINE, settings)


def _validated(values: Table, layers: list[Layer]) -> Config:
    """Makes the `Config` from the merged `values`. The `layers` only say who wrote what."""
    for key in values:
        if key.startswith("_"):  # BaseSettings would take it as one of its own options.
            raise UserError(f"{origin_of((key,), layers)}: unknown setting {key!r}.")
    given_lr = values.pop("lr", None) if _lr_may_scale_the_groups(values, layers) else None
    try:
        config = Config(**values)
        if lr := OptimizerSettings(lr=given_lr).lr:
            return config.changed(optimizer_groups=with_peak_lr(config.optimizer_groups, lr))
        return config
    except ValidationError as error:
        lines = [explain(each, layers) for each in error.errors()[:_MOST_ERRORS]]
        if more := error.error_count() - len(lines):
            lines.append(f"There are {more:,} more mistakes.")
        raise UserError("\n".join(lines)) from None
    except (SettingsError, UnicodeError) as error:
        raise UserError(f"Cannot read the environment or .env: {first_line(error)}") from None


def _lr_may_scale_the_groups(values: Table, layers: list[Layer]) -> bool:
    """Says whether `optimizer_groups` comes from a stored config or from a job's stages.

    `lr` is refused beside groups that a user wrote. But these may be just the default groups,
    which Maester has written out, so `lr` scales them.
    """
    if "optimizer_groups" not in values:
        return False
    origin = origin_of(("optimizer_groups",), layers)
    return origin == _STAGE or origin.endswith(CONFIG_FILE)


def save_config(config: Config, folder: Path) -> None:
    write_stored(folder / CONFIG_FILE, FORMAT_VERSION, config.model_dump(mode="json"))


def save_given_config(config: Config, folder: Path) -> None:
    """Stores only the settings that the user wrote. A job that was started by its folder has them
    all, and keeps the file of its last start by a config."""
    if "load_config" not in config.model_fields_set:  # Only a stored config has that key.
        given = config.model_dump(mode="json", exclude_unset=True)
        write_stored(folder / GIVEN_CONFIG_FILE, FORMAT_VERSION, given)


def is_job_folder(path: Path) -> bool:
    """Says whether a folder has a job's config.json, and not a Hugging Face model's."""
    return (path / CONFIG_FILE).is_file() and "job_name" in read_json(
        path / CONFIG_FILE, _STORED_BYTES
    )


def recipes() -> dict[str, Path]:
    """Returns the packaged configs by name. A wheel has them in the package, a checkout beside
    it."""
    package = Path(__file__).parent.parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _locate(name: str, base: Path) -> Path:
    """Finds the file that `name` stands for: itself, a job folder's config, or a recipe."""
    path = base / name
    if path.exists() and not path.is_dir():
        return path
    if (path / CONFIG_FILE).is_file():
        return path / CONFIG_FILE
    if name in recipes():
        return recipes()[name]
    raise UserError(
        f"{path} is not a config file, a job folder with a {CONFIG_FILE}, or a recipe "
        f"({', '.join(recipes())})."
    )


def _read_layers(path: Path, extended_by: tuple[Path, ...]) -> list[Layer]:
    """Returns a layer for each file that this one extends, and last the file's own."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself through load_config. Remove one of those lines.")
    if len(extended_by) > MOST_DEPTH:
        raise UserError(f"{extended_by[0]} extends more than {MOST_DEPTH} configs. Join some.")
    table = _read_json_config(path) if path.suffix == ".json" else read_toml(path)
    if (parent := table.get("load_config")) is None:
        return [Layer(str(path), table)]
    del table["load_config"]
    try:
        parent_path = _locate(TypeAdapter(PathText).validate_python(parent), path.parent)
    except ValidationError as error:
        raise UserError(f"{path}: load_config: {problem(error.errors()[0])}") from None
    except UserError as error:
        raise UserError(f"{path}: load_config: {error}") from None
    return [*_read_layers(parent_path, (*extended_by, path.resolve())), Layer(str(path), table)]


def _read_json_config(path: Path) -> Table:
    """Reads a stored config. That of a job which has been moved is pointed at its new folder."""
    table = read_json(path, _STORED_BYTES)
    _require_shape(table, str(path))
    if rlrs.is_theirs(table):
        return rlrs.translated(table, path)
    table = _without_derived(read_stored(path, FORMAT_VERSION))
    if path.name != CONFIG_FILE:
        return table
    folder, old_folder = path.resolve().parent, Path(table["dump_dir"], table["job_name"])
    if folder != old_folder:
        table |= {"dump_dir": str(folder.parent), "job_name": folder.name}
        table["plugins"] = [
            _moved_plugin(name, old_folder, folder) for name in table.get("plugins", [])
        ]
    return table


def _require_shape(table: Table, origin: str) -> None:
    try:
        check_shape(table)
    except ValueError as error:
        raise UserError(f"{origin} {error}.") from None


def _without_derived(table: Table) -> Table:
    """Drops the stored settings that follow from others, so that each start derives them again."""
    # The global batch is what defines the run; on other hardware the accumulation differs.
    if table.get("global_batch_size"):
        table.pop("gradient_accumulation_steps", None)
    if table.get("num_epochs") or table.get("train_num_tokens"):
        table.pop("train_num_steps", None)
    return table


def _moved_plugin(plugin: str, was: Path, now: Path) -> str:
    """Returns the new path of a plug-in's copy in a submitted job's folder, or in its sweep's."""
    for old, new in ((was, now), (was.parent, now.parent)):
        if Path(plugin).is_relative_to(old) and (new / Path(plugin).relative_to(old)).exists():
            return str(new / Path(plugin).relative_to(old))
    return plugin


def _merge(values: Table, layer: Table) -> None:
    """Puts a layer's settings on top of `values`, in place. Tables merge entry by entry."""
    for key, superseded in _SUPERSEDES:
        if not means_none(layer.get(key)) and layer[key] != values.get(key):
            values.pop(superseded, None)
    for key, value in layer.items():
        earlier = values.get(key)
        if isinstance(value, dict) and isinstance(earlier, dict):
            values[key] = earlier | {
                name: _merged_entry(name, earlier.get(name), entry) for name, entry in value.items()
            }
        else:
            values[key] = value


def _merged_entry(name: str, earlier: Any, later: Any) -> Any:
    """Returns a table's entry after a later layer has set it, which is usually the later value.

    Two tables within `[model]` merge: `options`, and a `rope_scaling` that names no `rope_type`.
    """
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    is_same_scaling = name == "rope_scaling" and bool(later) and "rope_type" not in later
    return earlier | later if name == "options" or is_same_scaling else later


def _nested(overrides: Mapping[str, Any], earlier: Table) -> Table:
    """Turns dotted names into nested tables. `earlier` has the lists that an index refers to."""
    settings: Table = {}
    names = [name.replace("-", "_") for name in overrides]
    pairs = zip(names, overrides.values(), strict=True)
    # A whole table comes before its entries, which would otherwise be lost under it.
    for name, value in sorted(pairs, key=lambda pair: pair[0].count(".")):
        *parents, key = name.split(".")
        if parents and parents[0] in ("optimizer_groups", "stages"):
            # Lists do not merge, so a change of one entry starts from a copy of the whole list.
            lists: Table = OptimizerSettings().model_dump() | {"stages": []} | earlier
            settings.setdefault(parents[0], copy.deepcopy(lists[parents[0]]))
        is_untyped = any(parent in _FREE_FORM or parent == "stages" for parent in parents)
        has_entries = any(other.startswith(f"{name}.") for other in names)
        if is_untyped or has_entries or (not parents and _is_table(key)):
            value = parse_literal(value) if isinstance(value, str) else copy.deepcopy(value)
        _set_dotted(settings, name, value)
    return settings


def _set_dotted(settings: Table, name: str, value: Any) -> None:
    *parents, key = name.split(".")
    node: Any = settings
    try:
        for part in parents:
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node[int(key) if isinstance(node, list) else key] = value
    except (ValueError, IndexError, AttributeError, TypeError):
        why = "Entries of a list are numbered from 0, as in optimizer_groups.0.opt_cfg.lr."
        if not isinstance(node, list | dict):
            why = f"It would be part of {node!r}, which is not a table in JSON or TOML."
        raise UserError(f"The command line: there is no {name}. {why}") from None


def _is_table(name: str) -> bool:
    field = Config.model_fields.get(name)
    kinds = kinds_of(field.annotation) if field else ()
    return any(isinstance(kind, type) and issubclass(kind, dict | Group) for kind in kinds)
