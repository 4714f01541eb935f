"""From a TOML file, a recipe's name or a job folder, plus overrides, to a `Config`."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_settings import SettingsError

from maester.config import rlrs
from maester.config.explaining import Layer, explain, origin_of, problem
from maester.config.fields import Group, PathText, kinds_of, parse_literal
from maester.config.reading import MOST_BYTES, MOST_DEPTH, check_shape, read_toml
from maester.config.settings import Config, OptimizerSettings, with_peak_lr
from maester.errors import UserError, first_line
from maester.files import read_json, read_stored, write_stored

CONFIG_FILE, GIVEN_CONFIG_FILE = "config.json", "given-config.json"
FORMAT_VERSION = 1
_STORED_BYTES = 16 * MOST_BYTES
"""A stored config has absolute paths, and so may be longer than what the user wrote."""
_MOST_ERRORS = 20

Table = dict[str, Any]

# Setting the first of a pair withdraws what an earlier layer said of the second.
_SUPERSEDES = [
    ("warmup_steps", "warmup_ratio"),
    ("warmup_ratio", "warmup_steps"),
    ("train_num_steps", "num_epochs"),
    ("num_epochs", "train_num_steps"),
    ("global_batch_size", "gradient_accumulation_steps"),
    ("scheduler", "scheduler_cfg"),
    ("objective", "objective_cfg"),
]
_FREE_FORM = {"opt_cfg", "scheduler_cfg", "objective_cfg", "options"}
"""Tables whose entries have no types to convert text by."""


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a TOML file, a packaged recipe or a job folder.

    `overrides` maps dotted names to values, or to their text as typed on a command line:
    `{"dataset.num_data_workers": 2, "optimizer_groups.0.opt_cfg.lr": "0.01"}`.
    """
    return _load(_read_layers(_locate(str(source), Path()), ()), overrides)


def load_with_grid(source: str, overrides: Mapping[str, Any]) -> tuple[Config, Any]:
    """The same for a file that may have a `[sweep]` table, which is returned beside it."""
    layers = _read_layers(_locate(source, Path()), ())
    grids = [table.pop("sweep", None) for _, table in layers]
    return _load(layers, overrides), grids[-1]


def extended(config: Config, table: Table) -> Config:
    """With those settings on top. A name with dots reaches into `optimizer_groups`."""
    dotted = {key: value for key, value in table.items() if key.startswith("optimizer_groups.")}
    plain = {key: value for key, value in table.items() if key not in dotted}
    if config.lr and (dotted or "optimizer_groups" in plain):
        groups = with_peak_lr(config.optimizer_groups, config.lr)
        config = config.changed(optimizer_groups=groups, lr=None)
    base: Table = config.model_dump(exclude_unset=True) | {"stages": []}
    if dotted:
        base |= config.model_dump(include={"optimizer_groups"})
    layers = [("it", base), ("it", plain)]
    try:
        return _load(layers, dotted)
    except UserError as error:
        raise UserError(re.sub(r"(?im)^(it|the command line): ", "", str(error))) from None


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    return _load([("the config", config.model_dump(exclude_unset=True))], overrides)


def on_top_of(stored: Table, config: Config) -> Config:
    """Returns the config with what it leaves unset taken from those settings of a job."""
    return _load(
        [(CONFIG_FILE, stored), ("the config", config.model_dump(exclude_unset=True))], None
    )


def restored(table: Table, origin: str) -> Config:
    """From all the settings that a job once ran with."""
    return _load([(origin, _portable(dict(table)))], None)


def flattened(table: Any, prefix: str = "") -> Table:
    """By dotted names, also within a list of tables."""
    if isinstance(table, list) and table and isinstance(table[0], dict):
        table = dict(enumerate(table))
    if not isinstance(table, dict):
        return {prefix[:-1]: table}
    return {
        x: y for key, each in table.items() for x, y in flattened(each, f"{prefix}{key}.").items()
    }


def _load(layers: list[Layer], overrides: Mapping[str, Any] | None) -> Config:
    values: Table = {}
    for _, table in layers:
        _merge(values, table)
    typed = _override_layer(overrides or {}, values)
    _require_shape(typed, "The command line")
    if "load_config" in typed:
        raise UserError("load_config belongs in a TOML file. Pass that file as CONFIG instead.")
    is_in_a_group = any(re.match(r"optimizer.groups\.", name) for name in overrides or {})
    has_groups = "optimizer_groups" in {*values, *(x.replace("-", "_") for x in overrides or {})}
    if is_in_a_group and not has_groups and (values | typed).get("forced_load_path"):
        raise UserError(
            "The config has no optimizer_groups to change, and with forced_load_path their default "
            "follows from the weights. Set lr, or write the groups out."
        )
    layers.append(("the command line", typed))
    _merge(values, typed)
    # BaseSettings takes arguments with a leading underscore as its own options.
    for key in (key for key in values if key.startswith("_")):
        raise UserError(f"{origin_of((key,), layers)}: unknown setting {key!r}.")
    # A job's stored groups, and those before a stage, may be the default ones written out.
    origin = origin_of(("optimizer_groups",), layers) if "optimizer_groups" in values else ""
    lr = values.pop("lr", None) if origin == "it" or origin.endswith(CONFIG_FILE) else None
    try:
        config, lr = Config(**values), OptimizerSettings(lr=lr).lr
        groups = config.optimizer_groups
        return config.changed(optimizer_groups=with_peak_lr(groups, lr)) if lr else config
    except ValidationError as error:
        lines = [explain(each, layers) for each in error.errors()[:_MOST_ERRORS]]
        if more := error.error_count() - len(lines):
            lines.append(f"There are {more:,} more mistakes.")
        raise UserError("\n".join(lines)) from None
    except (SettingsError, UnicodeError) as error:
        raise UserError(f"Cannot read the environment or .env: {first_line(error)}") from None


def save_config(config: Config, folder: Path) -> None:
    write_stored(folder / CONFIG_FILE, FORMAT_VERSION, config.model_dump(mode="json"))


def save_given_config(config: Config, folder: Path) -> None:
    """Stores only the settings that the user wrote. A job that was started by its folder has them
    all, and keeps the file of its last start by a config."""
    if "load_config" not in config.model_fields_set:  # Only a stored config has that key.
        given = config.model_dump(mode="json", exclude_unset=True)
        write_stored(folder / GIVEN_CONFIG_FILE, FORMAT_VERSION, given)


def is_job_folder(path: Path) -> bool:
    """A Hugging Face model has a config.json too."""
    return (path / CONFIG_FILE).is_file() and "job_name" in read_json(
        path / CONFIG_FILE, _STORED_BYTES
    )


def recipes() -> dict[str, Path]:
    """The packaged configs by name. A wheel has them inside the package, a checkout beside it."""
    package = Path(__file__).parent.parent
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _locate(name: str, base: Path) -> Path:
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
    """The file's settings, after those of the files that it extends."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself through load_config. Remove one of those lines.")
    if len(extended_by) > MOST_DEPTH:
        raise UserError(f"{extended_by[0]} extends more than {MOST_DEPTH} configs. Join some.")
    table = _read_resolved(path) if path.suffix == ".json" else read_toml(path)
    if (parent := table.get("load_config")) is None:
        return [(str(path), table)]
    del table["load_config"]
    try:
        parent_path = _locate(TypeAdapter(PathText).validate_python(parent), path.parent)
    except ValidationError as error:
        raise UserError(f"{path}: load_config: {problem(error.errors()[0])}") from None
    except UserError as error:
        raise UserError(f"{path}: load_config: {error}") from None
    return [*_read_layers(parent_path, (*extended_by, path.resolve())), (str(path), table)]


def _read_resolved(path: Path) -> Table:
    table = read_json(path, _STORED_BYTES)
    _require_shape(table, str(path))
    if rlrs.is_theirs(table):
        return rlrs.translated(table, path)
    table, folder = _portable(read_stored(path, FORMAT_VERSION)), path.resolve().parent
    if path.name == CONFIG_FILE and folder != (was := Path(table["dump_dir"], table["job_name"])):
        table |= {"dump_dir": str(folder.parent), "job_name": folder.name}  # It has been moved.
        table["plugins"] = [_moved(name, was, folder) for name in table.get("plugins", [])]
    return table


def _require_shape(table: Table, origin: str) -> None:
    try:
        check_shape(table)
    except ValueError as error:
        raise UserError(f"{origin} {error}.") from None


def _portable(table: Table) -> Table:
    # The global batch is what defines the run; on other hardware the accumulation differs.
    if table.get("global_batch_size"):
        table.pop("gradient_accumulation_steps", None)
    if table.get("num_epochs"):
        table.pop("train_num_steps", None)
    return table


def _moved(plugin: str, was: Path, now: Path) -> str:
    """A submitted job has copies of its plug-ins in its own folder, or in its sweep's."""
    for old, new in ((was, now), (was.parent, now.parent)):
        if Path(plugin).is_relative_to(old) and (new / Path(plugin).relative_to(old)).exists():
            return str(new / Path(plugin).relative_to(old))
    return plugin


def _merge(values: Table, layer: Table) -> None:
    for key, other in _SUPERSEDES:
        if layer.get(key) not in (None, values.get(key), "none"):
            values.pop(other, None)
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(values.get(key), dict):
            inner = {x: values[key][x] | y for x, y in value.items() if _adds(values[key], x, y)}
            values[key] = values[key] | value | inner
        else:
            values[key] = value


def _adds(table: Table, key: str, value: Any) -> bool:
    """Whether a table within [model] adds to the earlier one. Another kind of scaling does not."""
    if not (isinstance(value, dict) and isinstance(table.get(key), dict)):
        return False
    return key == "options" or (key == "rope_scaling" and bool(value) and "rope_type" not in value)


def _override_layer(overrides: Mapping[str, Any], values: Table) -> Table:
    layer: Table = {}
    # A whole table comes before its entries, which would otherwise be lost under it.
    for name, value in sorted(overrides.items(), key=lambda item: item[0].count(".")):
        *parents, key = path = name.replace("-", "_").split(".")
        if parents and parents[0] in ("optimizer_groups", "stages"):
            groups: Table = OptimizerSettings().model_dump() | {"stages": []} | values
            layer.setdefault(parents[0], copy.deepcopy(groups[parents[0]]))
        is_free_form = _FREE_FORM & set(parents)
        has_entries = any(x.replace("-", "_").startswith(f"{'.'.join(path)}.") for x in overrides)
        is_free_form |= {"stages"} & set(parents)
        if is_free_form or has_entries or (not parents and _is_table(key)):
            value = parse_literal(value) if isinstance(value, str) else copy.deepcopy(value)
        node: Any = layer
        try:
            for part in parents:
                node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
            node[int(key) if isinstance(node, list) else key] = value
        except (ValueError, IndexError, AttributeError, TypeError):
            why = "Entries of a list are numbered from 0, as in optimizer_groups.0.opt_cfg.lr."
            if not isinstance(node, list | dict):
                why = f"It would be part of {node!r}, which is not a table in JSON or TOML."
            raise UserError(f"The command line: there is no {'.'.join(path)}. {why}") from None
    return layer


def _is_table(name: str) -> bool:
    field = Config.model_fields.get(name)
    kinds = kinds_of(field.annotation) if field else ()
    return any(isinstance(kind, type) and issubclass(kind, dict | Group) for kind in kinds)
