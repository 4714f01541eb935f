"""Maester, through `train.py`. It reads and tokenizes Parquet as it goes."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks.job import Job
from maester.hardware.device import device_type
from maester.models.layers.parameters import ParameterSpec
from maester.parallel.shards import Part


def train(job: Job) -> None:
    script, steps = Path(__file__).parents[2] / "train.py", f"--train-num-steps={job.all_steps}"
    sys.argv = [str(script), str(job.path("maester.toml")), steps, *job.overrides]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def train_from_weights_drawn_on_the_device(job: Job) -> None:
    """A job's own weights are the same on any device, and one CPU takes long to draw them all."""

    def draw(seed: int, name: str, spec: ParameterSpec, part: Part) -> torch.Tensor:
        sizes = [each.stop - each.start for each in part]
        return torch.randn(sizes, device=device_type()).mul_(spec.std).add_(spec.mean)

    with mock.patch("maester.training.loading.initial_weights", draw):
        train(job)
