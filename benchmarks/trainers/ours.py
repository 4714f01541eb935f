"""Maester, through `train.py`. It reads and tokenizes Parquet as it goes."""

import runpy
import sys
from pathlib import Path

from benchmarks.job import Job


def train(job: Job) -> None:
    script, steps = Path(__file__).parents[2] / "train.py", f"--train-num-steps={job.all_steps}"
    sys.argv = [str(script), str(job.path("maester.toml")), steps, *job.overrides]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
