"""Turns pydantic's errors about a config into sentences that name the file and the fix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails

from maester.config import rlrs
from maester.config.architecture import RopeScaling
from maester.config.catalog import all_settings
from maester.config.settings import OptimizerGroup
from maester.errors import suggest


class Layer(NamedTuple):
    """Holds the settings that one source gives. A later layer overrides an earlier one."""

    origin: str
    """Messages name the source by this, which is usually a file's path."""
    settings: dict[str, Any]


def problem(error: ErrorDetails) -> str:
    """Says what is wrong with a value, in a sentence that goes on from the setting's name."""
    if error["type"] == "missing":
        return "is required."
    if error["type"] == "value_error":
        return f"{error['msg'].removeprefix('Value error, ')}."
    if error["type"] == "less_than_equal":
        most = f"{error['ctx']['le']:,}".removesuffix(".0")
        return f"should be at most {most}, but is {error['input']!r}. Lower it."
    return f"{error['msg'].removeprefix('Input ')}, but is {error['input']!r}."


def explain(error: ErrorDetails, layers: list[Layer]) -> str:
    """Returns the whole message for one error, with the layer that has the mistake."""
    name = ".".join(map(str, error["loc"]))
    if not name:  # The error is about several settings.
        return problem(error)
    where = origin_of(error["loc"], layers, is_missing=error["type"] == "missing")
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
    """Names the last layer that sets a setting. For one that is missing, it names the last layer
    that has the setting's table."""
    for origin, table in reversed(layers):
        if location[0] in table:
            inner = table[str(location[0])]
            if len(location) == 1 or not isinstance(inner, dict) or location[1] in inner:
                return origin
    with_the_table = [origin for origin, table in layers if location[0] in table]
    return with_the_table[-1] if is_missing and with_the_table else "the environment or .env"
