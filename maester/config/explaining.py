"""What pydantic found wrong with a config, in sentences that name the file and the fix."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import ErrorDetails

from maester.config import rlrs
from maester.config.architecture import RopeScaling
from maester.config.catalog import all_settings
from maester.config.settings import OptimizerGroup
from maester.errors import suggest

Layer = tuple[str, dict[str, Any]]
"""Where some settings were written, and those settings."""


def problem(error: ErrorDetails) -> str:
    """What pydantic found wrong with a value, as a sentence."""
    if error["type"] == "missing":
        return "is required."
    if error["type"] == "value_error":
        return f"{error['msg'].removeprefix('Value error, ')}."
    if error["type"] == "less_than_equal":
        most = f"{error['ctx']['le']:,}".removesuffix(".0")
        return f"should be at most {most}, but is {error['input']!r}. Lower it."
    return f"{error['msg'].removeprefix('Input ')}, but is {error['input']!r}."


def explain(error: ErrorDetails, layers: list[Layer]) -> str:
    if not (name := ".".join(map(str, error["loc"]))):  # It is about several settings.
        return problem(error)
    where = origin_of(error["loc"], layers, error["type"] == "missing")
    if error["type"] != "extra_forbidden":
        return f"{where}: {name}: {problem(error)}"
    if name == "sweep":
        return f"{where} has a [sweep] table. Run it with `maester sweep`."
    if name in rlrs.ONLY_THEIRS:
        return f"{where}: unknown setting {name!r}. It is rlrs/maester's: see {rlrs.PAGE}."
    names = [setting.name for setting in all_settings()]
    if len(error["loc"]) > 2:
        table = OptimizerGroup if name.startswith("optimizer_groups") else RopeScaling
        names += [f"{name.rpartition('.')[0]}.{field}" for field in table.model_fields]
    # A right name under the wrong [table] is the commonest mistake in TOML.
    misplaced = [known for known in names if known.split(".")[-1] == error["loc"][-1]]
    if misplaced and "." not in misplaced[0]:
        return f"{where}: unknown setting {name!r}. Put {misplaced[0]!r} above the first [table]."
    hint = suggest(misplaced[0] if misplaced else name, [*names, "dataset", "model"])
    return f"{where}: unknown setting {name!r}.{hint or ' `maester train --help` lists them.'}"


def origin_of(location: Sequence[str | int], layers: list[Layer], is_missing: bool = False) -> str:
    for origin, table in reversed(layers):
        if location[0] in table:
            inner = table[str(location[0])]
            if len(location) == 1 or not isinstance(inner, dict) or location[1] in inner:
                return origin
    in_part = [origin for origin, table in layers if location[0] in table]
    return in_part[-1] if is_missing and in_part else "the environment or .env"
