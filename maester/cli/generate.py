"""`maester generate`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from maester.cli.arguments import positive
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
    arguments = parser.parse_with_overrides(words)[0]
    if (arguments.prompt is None) == (arguments.audio is None):
        parser.error("give either --prompt or --audio")
    if bool(arguments.audio) != bool(arguments.out):
        parser.error("--audio and --out go together")
    if arguments.audio:
        files = {"audio": arguments.audio, "out": arguments.out}
        return run_on_weights(parser, words, "maester.cli.answering:answer_aloud", _settings, files)
    return run_on_weights(parser, words, "maester.cli.evaluating:print_continuation", _settings)


def _settings(arguments: Namespace) -> dict[str, Any]:
    own = {"prompts": ["-" if arguments.audio else arguments.prompt], "tasks": []}
    own |= {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature")}
    given = {f"evaluation.{name}": value for name, value in own.items() if value is not None}
    return given | {"dataset.eval_dirs": []}
