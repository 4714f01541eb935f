"""The one exception for mistakes that a user can mend, and the wording of messages."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

# Control characters but tab and newline, Unicode's line breaks and changes of direction, and the
# surrogates that stand for a file name's bytes where those are not UTF-8.
_UNPRINTABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Warn = Callable[[str], None]


class UserError(Exception):
    """Reports bad settings or bad input. The command prints no traceback, and exits with 2.

    The message names the file or setting, and the fix.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class SharedError(UserError):
    """Every rank raises this at once, so only one of them needs to print it."""


class NodeError(UserError):
    """The rank's own node is unfit, so the job may well run on another."""


class Outage(UserError):
    """A storage service has failed for so long that the job gives up for now."""

    MARK = "has been unavailable for"
    """A message with these words tells of an outage, even where only its text has been kept."""

    @classmethod
    def of(cls, url: str, seconds: float, reason: str) -> "Outage":
        return cls(
            f"{url} {cls.MARK} {seconds:g} s ({reason}). Try again later. If this machine has no "
            "network or the endpoint is wrong, see docs/data.md."
        )


def printable(text: str) -> str:
    """Escapes, as Python does, the characters that a terminal would obey or a log cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return printable(lines[0]) if lines else type(error).__name__


def tell(text: str) -> None:
    """Prints a line to stderr, if that can be written."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        drop_unwritten_output()


def warn(text: str) -> None:
    tell(f"Warning: {text}")


def report(error: UserError) -> int:
    """Prints the error, and returns the exit status for it."""
    tell(f"Error: {error}")
    return 2


def drop_unwritten_output() -> None:
    """Discards buffered output that cannot be written, or Python would exit with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            kept = os.dup(stream.fileno())
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, stream.fileno())
            with suppress(OSError):
                stream.flush()
            os.dup2(kept, stream.fileno())
            os.close(kept)
            os.close(nowhere)
