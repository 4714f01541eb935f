"""Imports what the `plugins` setting names: Python files, packages' folders, or modules."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from maester.errors import UserError, first_line

_loaded: dict[str, None] = {}
"""This is used as a set that keeps its order."""


def load_plugins(names: Iterable[str]) -> None:
    """Imports each plug-in that this process has not imported yet."""
    for name in absolute_plugins(names):
        if name in _loaded:
            continue
        if _is_path(name) and not _first_file(Path(name)).is_file():
            raise UserError(f"plugins: {name} is neither a Python file nor a package's folder.")
        try:
            if _is_path(name):
                _import_path(Path(name))
            else:
                importlib.import_module(name)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if each.filename.startswith(name)]
            where = f"{own[-1].filename}, line {own[-1].lineno}" if own else name
            reason = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            raise UserError(
                f"plugins: cannot import {where}: {reason}{first_line(error)}"
            ) from None
        _loaded[name] = None


def loaded_plugins() -> list[str]:
    """Returns the names of the loaded plug-ins, so that a child process can load them too."""
    return list(_loaded)


def absolute_plugins(names: Iterable[str]) -> list[str]:
    return [str(Path(name).absolute()) if _is_path(name) else name for name in names]


def source_of(name: str) -> Path | None:
    """Returns a loaded plug-in's file or folder, unless it is installed with Python's packages."""
    if _is_path(name):
        return Path(name)
    package = sys.modules[name.partition(".")[0]]
    if hasattr(package, "__path__"):
        path = Path(next(iter(package.__path__)))
    else:
        path = Path(str(getattr(package, "__file__", None)))
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return None if is_installed or not path.exists() else path


def _is_path(name: str) -> bool:
    return name.endswith(".py") or "/" in name or Path(name, "__init__.py").is_file()


def _first_file(path: Path) -> Path:
    return path if path.suffix == ".py" else path / "__init__.py"


def _import_path(path: Path) -> None:
    """Imports a Python file or a package's folder by its path.

    A package keeps its name, by which its modules import each other. A file gets a prefixed name,
    so that it cannot hide a library.
    """
    name = f"maester_plugin_{path.stem.replace('.', '_')}" if path.suffix == ".py" else path.name
    if path.is_dir() and name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, _first_file(path))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
