"""Kernel libraries, which are slow to import and so are imported when they are needed."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the notices that torchao logs as it loads, about parts that are not used here."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def import_quietly(module: str) -> Any:
    with quietly():
        return importlib.import_module(module)
