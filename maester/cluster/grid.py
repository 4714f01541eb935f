"""Turns a config's `[sweep]` table into points, each of which has some settings by dotted names."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from maester.config.cluster import ClusterSettings
from maester.errors import UserError

Point = dict[str, Any]

_SHARED = {
    *(ClusterSettings.model_fields.keys() - {"num_nodes", "time"}),
    *("job_name", "dump_dir", "checkpoint_mirror", "load_config", "plugins"),
}
"""All points have one script and one folder, and so the same values of these."""
_MOST_POINTS = 1000


def points_of(grid: Any, source: str) -> list[Point]:
    """Checks a `[sweep]` table, and crosses each of its `points` with all values of its lists."""
    lists = dict(grid) if isinstance(grid, dict) else {}
    tables = lists.pop("points", [{}])
    if not (isinstance(tables, list) and tables and all(isinstance(x, dict) for x in tables)):
        raise UserError(f"{source}: sweep.points should be tables, each under [[sweep.points]].")
    axes = dict(_flattened(lists))
    listed = [dict(_flattened(table)) for table in tables]
    if not (axes or any(listed)):
        raise UserError(
            f"{source} needs a [sweep] table of settings with lists, as seed = [1, 2], or tables "
            "under [[sweep.points]]."
        )
    for name, values in axes.items():
        if not (isinstance(values, list) and values):
            raise UserError(f"{source}: sweep.{name} should be a list of the values to try.")
        if any(name in point for point in listed):
            raise UserError(f"{source}: {name} is in [sweep] and in [[sweep.points]]. Remove one.")
    if shared := _SHARED & set().union(*map(names_of, [axes, *listed])):
        raise UserError(f"{source}: sweep.{min(shared)} must be the same for all points.")
    if len(listed) * math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise UserError(f"{source} has over {_MOST_POINTS} points, the usual limit of a job array.")
    return [
        point | dict(zip(axes, values, strict=True))
        for point in listed
        for values in itertools.product(*axes.values())
    ]


def names_of(point: Point) -> set[str]:
    """Returns the names of a point's settings, which it may have spelled with dashes."""
    return {name.replace("-", "_") for name in point}


def describe(point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in point.items())


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a table's values by dotted names. An empty table, such as `lora = {}`, is a value."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
