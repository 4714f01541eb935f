"""The `maester` command. Each module here is one of its commands."""

import argparse
import errno
import importlib
import os
import sys
import traceback
from types import TracebackType
from typing import Any, NoReturn

from maester.errors import UserError, suggest, tell
from maester.errors import report as report_error  # `report` is a command here.

# Imported when they run, so that help and mistakes need not wait for torch.
_COMMANDS = {
    "train": "Train a job, or resume it",
    "demo": "Train, export and sample from a small model, with no network",
    "hardware": "Say which devices this machine has",
    "plan": "Estimate memory and time, and suggest a layout",
    "tune": "Time the speed settings here, and print the fastest",
    "submit": "Check a job and submit it to SLURM",
    "status": "Say how a job or a sweep stands",
    "cancel": "Let a job or a sweep save, and end it",
    "rollback": "Take a job back to a checkpoint, and skip some data",
    "sweep": "Run a grid of jobs",
    "preflight": "Test each rank's device, network and disk",
    "export": "Write a checkpoint as a Hugging Face folder",
    "eval": "Print a model's validation loss and task scores",
    "generate": "Print how a model continues a text, or let it answer aloud",
    "report": "Plot jobs' metrics on one HTML page",
    "verify": "Check checkpoints against their checksums",
    "data inspect": "Check the sources, and say what they hold",
    "data dump": "Print the samples of some steps",
    "data tokenize": "Write the sources as files of token ids",
    "data pack": "Write fine-tuning data as a file of packed sequences",
    "data speech": "Write recordings as features and codes to train on",
}


class _Dispatcher(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad settings or bad input."""
    words, parser = sys.argv[1:] if argv is None else argv, _dispatcher()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    try:
        chosen, rest = parser.parse_known_args(words)
        if chosen.module:
            return importlib.import_module(f"maester.cli.{chosen.module}").run(rest)
        parser.print_help()
        return 0 if {"-h", "--help"} & set(rest) else 2
    except argparse.ArgumentError:
        hint = suggest(" ".join(words[:2]), _COMMANDS) or " `maester --help` lists them."
        return report_error(UserError(f"There is no command {words[0]!r}.{hint}"))
    except UserError as error:
        return report_error(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `maester data dump ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # Of any path, among the arguments or in the data.
        if error.errno != errno.ENAMETOOLONG:
            raise
        return report_error(UserError(f"The path {error.filename} is too long. Shorten it."))


def _print_traceback(_: object, error: BaseException, __: TracebackType | None) -> None:
    """A library's or a plug-in's error may quote the data."""
    tell("".join(traceback.format_exception(error)).rstrip())


def _dispatcher() -> _Dispatcher:
    """It has no options, so that each command gets all the words after its name."""
    parser = _Dispatcher(
        "maester",
        usage="maester COMMAND [--help] ...",
        epilog="commands:\n" + "\n".join(f"  {k:<15}{v}" for k, v in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.set_defaults(module=None)
    groups: dict[str, Any] = {"": parser.add_subparsers(help=argparse.SUPPRESS)}
    groups["data"] = groups[""].add_parser("data", add_help=False).add_subparsers()
    for name in [*_COMMANDS, "attempt", "trial"]:
        group, _, word = name.rpartition(" ")
        groups[group].add_parser(word, add_help=False).set_defaults(module=name.replace(" ", "_"))
    return parser
