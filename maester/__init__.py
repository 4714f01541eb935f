"""Maester: a PyTorch-native trainer for language models."""

from pathlib import Path
from typing import TYPE_CHECKING

from maester.errors import UserError

if TYPE_CHECKING:
    from maester.config import Config
    from maester.training.api import Result

__all__ = ["UserError", "train"]


def train(config: "Config | str | Path") -> "Result":
    """Trains or resumes a job, in one process or on each of torchrun's ranks.

    `config` is a `Config`, or what `load_config` takes. The result has the job's `folder`, its
    `step`, and whether it has `finished`. Bad settings or input raise `UserError`, and a job that
    stops for bad steps raises `RuntimeError`.
    """
    from maester.config import Config, load_config

    config = config if isinstance(config, Config) else load_config(config)

    from maester.training.api import train_here

    return train_here(config)
