"""The `maester` command. Each module here is one of its commands."""

import importlib
import os
import sys

from maester.errors import UserError, suggest
from maester.errors import report as report_error  # `report` is a command here.

# Imported when they run, so that help and mistakes need not wait for torch.
_COMMANDS = {
    "train": "Train a job, or resume it",
    "demo": "Train, export and sample from a small model, with no network",
    "hardware": "Say which devices this machine has",
    "plan": "Estimate memory and time, and suggest a layout",
    "submit": "Check a job and submit it to SLURM",
    "status": "Say how a job or a sweep stands",
    "cancel": "Let a job or a sweep save, and end it",
    "sweep": "Run a grid of jobs",
    "preflight": "Test each rank's device, network and disk",
    "export": "Write a checkpoint as a Hugging Face folder",
    "eval": "Print the validation loss of a job's newest checkpoint",
    "report": "Plot jobs' metrics on one HTML page",
    "verify": "Check checkpoints against their checksums",
    "data inspect": "Check the sources, and say what they hold",
    "data dump": "Print the samples of some steps",
    "data tokenize": "Write the sources as files of token ids",
    "data pack": "Write conversations as a file of packed sequences",
}


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad settings or bad input."""
    words = sys.argv[1:] if argv is None else argv
    try:
        for name in [*_COMMANDS, "attempt"]:
            if words[: len(name.split())] == name.split():
                command = importlib.import_module(f"maester.cli.{name.replace(' ', '_')}")
                return command.run(words[len(name.split()) :])
        if words and not {"-h", "--help"} & set(words):
            hint = suggest(" ".join(words[:2]), _COMMANDS) or " `maester --help` lists them."
            raise UserError(f"There is no command {words[0]!r}.{hint}")
        lines = (f"  {name:<15}{summary}" for name, summary in _COMMANDS.items())
        print("usage: maester COMMAND [--help] ...\n\ncommands:", *lines, sep="\n")
        return 0 if words else 2
    except UserError as error:
        return report_error(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `maester data dump ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
