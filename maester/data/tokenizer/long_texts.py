"""Tokenizing a long text in pieces. At once, it would take 100 bytes for each character."""

import re
from collections.abc import Callable
from itertools import chain, islice

import numpy as np

from maester import progress
from maester.data.formats.base import Ids

PIECE = 2**16
_CONTEXT, _TRIES, _AGREEING = 512, 32, 8
_WORD_END = re.compile(r"(?<=\S)\s")


def in_pieces(text: str, encode: Callable[[str], Ids]) -> Ids:
    """Returns the same ids as `encode(text)`, in less memory.

    Each piece is tokenized after some of the text before it, and is cut where the text after it
    changes no token. If the pieces do not fit together, the text is tokenized at once.
    """
    parts: list[Ids] = []
    context: Ids = np.empty(0, np.int32)
    start = 0
    while start < len(text):
        stop, following = _cut(text, start + PIECE, encode)
        ids = encode(text[max(0, start - _CONTEXT) : stop])
        if not np.array_equal(ids[: len(context)], context):
            return encode(text)
        last = following[len(following) // 2 :][-_AGREEING:]
        if not np.array_equal(ids[len(ids) - len(last) :], last):  # As in a long run of digits.
            return encode(text)
        parts.append(ids[len(context) :])
        start, context = stop, following
        progress.report()
    return np.concatenate(parts)


def _cut(text: str, near: int, encode: Callable[[str], Ids]) -> tuple[int, Ids]:
    """Returns a safe offset to cut at from `near` on, and the ids of the context before it."""
    for start in range(near, len(text) - _CONTEXT, PIECE):
        gaps = (x.start() for x in _WORD_END.finditer(text, start, start + _CONTEXT))
        for at in islice(chain(gaps, range(start, start + _CONTEXT)), _TRIES):
            ids = encode(text[at - _CONTEXT : at])
            if np.array_equal(encode(text[at - _CONTEXT : at + _CONTEXT])[: len(ids)], ids):
                return at, ids
    return len(text), np.empty(0, np.int32)
