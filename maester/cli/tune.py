"""`maester tune`"""

import argparse
import math
import os
from functools import partial

from maester.cli.ranks import RankMain, rank_parser, run_on_ranks
from maester.launcher import SUBMITTED, threads_to_use


def run(words: list[str]) -> int:
    about = "Time the settings that change only the speed, and print the fastest as TOML."
    parser = rank_parser("tune", about)
    parser.add_argument(
        "--minutes", type=_minutes, default=20, metavar="M", help="at most; default: 20"
    )

    def import_main() -> RankMain:
        arguments, _ = parser.parse_with_overrides(words)
        environment = _leave_the_gpus_to_the_trials()  # This must come before torch is imported.

        from maester.autotune.search import tune

        return partial(tune, minutes=arguments.minutes, environment=environment)

    return run_on_ranks(parser, words, import_main, on_the_cpu=True)


def _leave_the_gpus_to_the_trials() -> dict[str, str]:
    """Hides the GPUs from this process, whose context would take some of their memory.

    Returns the environment for the trials, in which they are still visible.
    """
    environment = dict(os.environ)
    if threads := threads_to_use():  # A trial cannot tell that torchrun has set the variable.
        environment["OMP_NUM_THREADS"] = str(threads)
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    os.environ.pop(SUBMITTED, None)
    return environment


def _minutes(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"should be a number above 0, but is {text!r}")
