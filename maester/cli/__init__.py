"""The `maester` command.

Each of its commands is a module here with a function `run(words)`. Those modules import torch and
other heavy libraries only inside functions, so that help and mistakes need not wait for them.
"""

import argparse
import errno
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from maester.cli import (
    attempt,
    cancel,
    data_dump,
    data_inspect,
    data_pack,
    data_speech,
    data_tokenize,
    demo,
    eval,
    export,
    generate,
    hardware,
    plan,
    preflight,
    report,
    rollback,
    status,
    submit,
    sweep,
    train,
    trial,
    tune,
    verify,
)
from maester.errors import UserError, suggest, tell
from maester.errors import report as report_error  # `report` is a command here.


class _Command(NamedTuple):
    run: Callable[[list[str]], int]
    summary: str


_COMMANDS = {
    "train": _Command(train.run, "Train a job, or resume it"),
    "demo": _Command(demo.run, "Train, export and sample from a small model, with no network"),
    "hardware": _Command(hardware.run, "Say which devices this machine has"),
    "plan": _Command(plan.run, "Estimate memory and time, and suggest a layout"),
    "tune": _Command(tune.run, "Time the speed settings here, and print the fastest"),
    "submit": _Command(submit.run, "Check a job and submit it to SLURM"),
    "status": _Command(status.run, "Say how a job or a sweep stands"),
    "cancel": _Command(cancel.run, "Let a job or a sweep save, and end it"),
    "rollback": _Command(rollback.run, "Take a job back to a checkpoint, and skip some data"),
    "sweep": _Command(sweep.run, "Run a grid of jobs"),
    "preflight": _Command(preflight.run, "Test each rank's device, network and disk"),
    "export": _Command(export.run, "Write a checkpoint as a Hugging Face folder"),
    "eval": _Command(eval.run, "Print a model's validation loss and task scores"),
    "generate": _Command(
        generate.run, "Print how a model continues a text, or let it answer aloud"
    ),
    "report": _Command(report.run, "Plot jobs' metrics on one HTML page"),
    "verify": _Command(verify.run, "Check checkpoints against their checksums"),
    "data inspect": _Command(data_inspect.run, "Check the sources, and say what they hold"),
    "data dump": _Command(data_dump.run, "Print the samples of some steps"),
    "data tokenize": _Command(data_tokenize.run, "Write the sources as files of token ids"),
    "data pack": _Command(data_pack.run, "Write fine-tuning data as a file of packed sequences"),
    "data speech": _Command(data_speech.run, "Write recordings as features and codes to train on"),
}
_INTERNAL_COMMANDS = {
    "attempt": _Command(attempt.run, "Record the beginning or the end of a SLURM attempt"),
    "trial": _Command(trial.run, "Run one rank of a trial of `maester tune`"),
}


class _Dispatcher(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def main(argv: list[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 2 for bad settings or bad input."""
    words = sys.argv[1:] if argv is None else argv
    parser = _dispatcher()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    try:
        chosen, rest = parser.parse_known_args(words)
        if chosen.command:
            return chosen.command.run(rest)
        parser.print_help()
        return 0 if {"-h", "--help"} & set(rest) else 2
    except argparse.ArgumentError:
        hint = suggest(" ".join(words[:2]), _COMMANDS) or " `maester --help` lists them."
        return report_error(UserError(f"There is no command {words[0]!r}.{hint}"))
    except UserError as error:
        return report_error(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as in `maester data dump ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # Any path may be too long, among the arguments or in the data.
        if error.errno != errno.ENAMETOOLONG:
            raise
        return report_error(UserError(f"The path {error.filename} is too long. Shorten it."))


def _print_traceback(_: object, error: BaseException, __: TracebackType | None) -> None:
    """Prints a traceback with control characters escaped, as an error may quote the data."""
    tell("".join(traceback.format_exception(error)).rstrip())


def _dispatcher() -> _Dispatcher:
    """Returns a parser without options, so that each command gets all the words after its name."""
    summaries = [f"  {name:<15}{command.summary}" for name, command in _COMMANDS.items()]
    parser = _Dispatcher(
        "maester",
        usage="maester COMMAND [--help] ...",
        epilog="\n".join(["commands:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.set_defaults(command=None)
    groups: dict[str, Any] = {"": parser.add_subparsers(help=argparse.SUPPRESS)}
    groups["data"] = groups[""].add_parser("data", add_help=False).add_subparsers()
    for name, command in (_COMMANDS | _INTERNAL_COMMANDS).items():
        group, _, word = name.rpartition(" ")
        groups[group].add_parser(word, add_help=False).set_defaults(command=command)
    return parser
