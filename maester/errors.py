"""The one exception for mistakes that a user can mend."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """Bad settings or bad input. The command prints the message, without a traceback, and exits 2.

    The message names the file or setting, and the fix.
    """


class SharedError(UserError):
    """A `UserError` that every rank raises at once, so that only one of them need print it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def report(error: UserError) -> int:
    """Print the error, and return the exit status for it."""
    print(f"Error: {error}", file=sys.stderr, flush=True)
    return 2
