"""Settings: `Config`, and `load_config` to read one from a file."""

from maester.config.loading import load_config
from maester.config.settings import Config

__all__ = ["Config", "load_config"]
