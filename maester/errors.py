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
    """Bad settings or bad input. The command prints the message, without a traceback, and exits 2.

    The message names the file or setting, and the fix.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class SharedError(UserError):
    """A `UserError` that every rank raises at once, so that only one of them need print it."""


def printable(text: str) -> str:
    """With what a terminal would obey, or a log could not hold, spelled out as Python does."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return printable(lines[0]) if lines else type(error).__name__


def tell(text: str) -> None:
    """Print a line to stderr, if that can be written."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        drop_unwritten_output()


def warn(text: str) -> None:
    tell(f"Warning: {text}")


def report(error: UserError) -> int:
    """Print the error, and return the exit status for it."""
    tell(f"Error: {error}")
    return 2


def drop_unwritten_output() -> None:
    """Python exits with status 120 if it is left with output that it cannot write."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            kept, nowhere = os.dup(stream.fileno()), os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, stream.fileno())
            with suppress(OSError):
                stream.flush()
            os.dup2(kept, stream.fileno())
            os.close(kept)
            os.close(nowhere)
