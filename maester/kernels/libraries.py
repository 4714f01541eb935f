"""Kernel libraries, which are slow to import and so are imported when they are needed."""

import importlib
import logging
from typing import Any


def import_torchao(module: str) -> Any:
    """Without its notices about compiled extensions, none of which is used here."""
    logging.disable(logging.WARNING)
    try:
        return importlib.import_module(f"torchao.{module}")
    finally:
        logging.disable(logging.NOTSET)
