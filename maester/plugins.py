"""Lets a user add a model family, a data format, an objective or a metrics sink, without a fork.

docs/extending.md has examples. What needs torch is imported when it is first used, so that a data
worker that only needs a format starts quickly.
"""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeVar

from maester.errors import UserError

if TYPE_CHECKING:
    from maester.models.family import Family

F = TypeVar("F", bound=Callable[..., Any])


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):  # Python's own questions, such as for `__path__`, need no torch.
        from maester import plugin_api

        if name in plugin_api.__all__:
            return getattr(plugin_api, name)
    raise AttributeError(f"maester.plugins has no {name!r}")


def register_family(name: str, family: "Family") -> None:
    """Adds a model family, which `model_name = NAME` then selects."""
    from maester.models.registry import BUILT_IN, FAMILIES

    _register(FAMILIES, name, BUILT_IN)(family)


def register_format(suffix: str) -> Callable[[F], F]:
    """Decorates a function from a file's path to its documents, each a text or a list of token ids.
    It must give the same ones in the same order each time."""
    from maester.data.formats.custom import FORMATS
    from maester.data.listing import built_in_format

    if not (suffix.startswith(".") and suffix[1:]):
        raise UserError(
            f"A format is registered by its files' ending, such as .csv, not {suffix!r}."
        )
    return _register(FORMATS, suffix.lower(), [suffix.lower()] if built_in_format(suffix) else [])


def register_objective(name: str) -> Callable[[F], F]:
    """Decorates a subclass of `Objective`. `objective = NAME` then selects it, and `objective_cfg`
    has its arguments."""
    from maester.objectives.registry import BUILT_IN, OBJECTIVES

    return _register(OBJECTIVES, name, BUILT_IN)


def register_sink(name: str) -> Callable[[F], F]:
    """Decorates a class with `__init__(config, steps_done)`, `write(step, metrics)` and
    `close(failed)`. Rank 0 of every job then makes one."""
    from maester.monitor.sinks import SINKS

    return _register(SINKS, name, [])


def _register(
    registry: dict[str, Any], name: str, built_in: Collection[str]
) -> Callable[[Any], Any]:
    """Returns a decorator that stores a value under `name`, which must not be a built-in one."""
    if name in built_in:
        raise UserError(f"{name!r} is one of Maester's own. Register yours under another name.")

    def add(value: Any) -> Any:
        registry[name] = value
        return value

    return add
