"""The settings of a job: `Config` holds them, and `load_config` reads them from a file."""

from maester.config.loading import load_config
from maester.config.settings import Config

__all__ = ["Config", "load_config"]
