"""Classes that a config names by their import path."""

import importlib
from typing import Any

from maester.errors import UserError, first_line, suggest


def import_class(path: str, base: type, setting: str) -> Any:
    """Imports a subclass of `base` from a dotted path. Its errors begin with the `setting`."""
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(
            f"{setting}: cannot import {path!r} ({first_line(error)}). Give a full import path, "
            "and install its package."
        ) from None
    found = getattr(module, name, None)
    if found is None:
        raise UserError(f"{setting}: {module_name} has no {name!r}.{suggest(name, dir(module))}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}: {path} is not a subclass of torch's {base.__name__}.")
    return found
