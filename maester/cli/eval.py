"""`maester eval`"""

from functools import partial
from typing import Any

from maester.cli.ranks import RankMain
from maester.cli.weights import run_on_weights, weights_parser


def run(words: list[str]) -> int:
    about = "Print a model's validation loss, task scores and samples as one JSON object."
    return run_on_weights(weights_parser("eval", about), words, _import_main)


def _import_main(overrides: dict[str, Any]) -> RankMain:
    from maester.cli.evaluating import evaluate_job

    return partial(evaluate_job, overrides=overrides)
