"""`maester tune`"""

import argparse
import math
import os
from typing import Any

from maester.cli.ranks import rank_parser, run_parsed_on_ranks
from maester.launcher import SUBMITTED, threads_to_use


def run(words: list[str]) -> int:
    about = "Time the settings that change only the speed, and print the fastest as TOML."
    parser = rank_parser("tune", about)
    parser.add_argument(
        "--minutes", type=_minutes, default=20, metavar="M", help="at most; default: 20"
    )

    def prepare(arguments: argparse.Namespace) -> dict[str, Any]:
        """The GPUs are left to the trials, as a context in this process would take memory."""
        environment = dict(os.environ)
        if threads := threads_to_use():  # A trial cannot tell that torchrun has set the variable.
            environment["OMP_NUM_THREADS"] = str(threads)
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        os.environ.pop(SUBMITTED, None)
        return {"minutes": arguments.minutes, "environment": environment}

    return run_parsed_on_ranks(
        parser, words, "maester.autotune.search:tune", prepare, on_the_cpu=True
    )


def _minutes(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"should be a number above 0, but is {text!r}")
