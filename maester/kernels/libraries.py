"""Kernel libraries, which are slow to import and so are imported when they are needed."""

import importlib
import logging
from typing import Any


def import_quietly(module: str) -> Any:
    """Without torchao's notices about compiled extensions, none of which is used here."""
    logging.disable(logging.WARNING)
    try:
        return importlib.import_module(module)
    finally:
        logging.disable(logging.NOTSET)
