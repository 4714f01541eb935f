"""`maester eval`"""

from maester.cli.weights import run_on_weights, weights_parser


def run(words: list[str]) -> int:
    about = "Print a model's validation loss, task scores and samples as one JSON object."
    parser = weights_parser("eval", about)
    return run_on_weights(parser, words, "maester.cli.evaluating:evaluate_job")
