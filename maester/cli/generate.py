"""`maester generate`"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from maester.cli.arguments import positive
from maester.cli.ranks import RankMain
from maester.cli.weights import run_on_weights, weights_parser


def run(words: list[str]) -> int:
    about = "Print how a model continues a text. A chat model answers it."
    parser = weights_parser("generate", about)
    parser.add_argument("--prompt", metavar="TEXT")
    parser.add_argument("--audio", type=Path, metavar="FILE", help="or a spoken question")
    parser.add_argument("--out", type=Path, metavar="FILE", help="for the spoken answer")
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="default: the job's, or 64; aloud, its seq_len",
    )
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy; default: the job's, or 0"
    )
    arguments, _ = parser.parse_with_overrides(words)
    if (arguments.prompt is None) == (arguments.audio is None):
        parser.error("give either --prompt or --audio")
    if bool(arguments.audio) != bool(arguments.out):
        parser.error("--audio and --out go together")
    return run_on_weights(parser, words, partial(_import_main, arguments), _settings(arguments))


def _import_main(arguments: Namespace, overrides: dict[str, Any]) -> RankMain:
    if arguments.audio:
        from maester.cli.answering import answer_aloud

        return partial(answer_aloud, overrides=overrides, audio=arguments.audio, out=arguments.out)

    from maester.cli.evaluating import print_continuation

    return partial(print_continuation, overrides=overrides)


def _settings(arguments: Namespace) -> dict[str, Any]:
    """Returns the settings that the arguments stand for: one prompt, and nothing to score."""
    settings = {
        # A spoken question takes the place of this prompt, and keeps its way of sampling.
        "evaluation.prompts": ["-" if arguments.audio else arguments.prompt],
        "evaluation.tasks": [],
        "evaluation.max_new_tokens": arguments.max_new_tokens,
        "evaluation.temperature": arguments.temperature,
        "dataset.eval_dirs": [],
    }
    return {name: value for name, value in settings.items() if value is not None}
