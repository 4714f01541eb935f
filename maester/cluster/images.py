"""The name of a container image, which may be a URL with a token in it."""

import os
import re
import shlex
from pathlib import Path

from maester.config.fields import VARIABLE
from maester.errors import UserError


def is_url(image: str) -> bool:
    """Returns whether the image is a URL. One with variables is, as a path's have been expanded."""
    return "://" in image or bool(VARIABLE.search(image))


def as_shell_word(image: str) -> str:
    """Quotes the image for the script, which expands a URL's variables only when it runs."""
    if re.search(r"[\x00-\x1f]", image) or not (is_url(image) or Path(image).exists()):
        raise UserError(f"container: {image!r} does not exist, or has a line break in its name.")
    if re.search(r"://[^/:@]*:(?!\$\{\w+\}@)[^/@]+@(?!sha256:)", image):
        raise UserError(
            "container: its password would be written into the job folder. Export it, and write "
            "${NAME} in its place, in single quotes on a command line."
        )
    if unset := [name for name in VARIABLE.findall(image) if name not in os.environ]:
        raise UserError(f"container: uses ${{{unset[0]}}}, which is not set. Export it first.")
    word = ""
    for number, part in enumerate(VARIABLE.split(image)):  # Text and variables' names alternate.
        if number % 2:
            word += f'"${{{part}}}"'
        elif part:
            word += shlex.quote(part)
    return word
