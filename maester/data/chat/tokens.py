"""From a templated text to its ids, and from its characters to its tokens."""

import bisect
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from maester.data.formats.base import Ids
from maester.data.tokenizer.files import Files, backend_of

CUT = "\ud800"
"""This is put inside a marker that a message spells out. No valid text has this character."""
_TAG = r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]"
_LONGEST_TAG = 128
_WORD = re.compile(r"\w+")


class Encoded(NamedTuple):
    ids: Ids
    trained: NDArray[np.bool_]


class EncodedSpan(NamedTuple):
    """Holds a part of the text that was tokenized on its own."""

    start: int
    length: int
    encoding: Any


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of those texts, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def defused(text: str, markers: re.Pattern[str]) -> str:
    """Puts a `CUT` inside each marker in the text, so that it is tokenized as plain text."""
    while markers.search(text):  # Again, as two may overlap.
        text = markers.sub(lambda found: found[0][0] + CUT + found[0][1:], text)
    return text


def common_length(first: str, second: str) -> int:
    """Returns the length of two texts' common start."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


class Encoder:
    """Tokenizes templated text, in which added tokens get their own ids."""

    def __init__(self, files: Files):
        self.backend = backend_of(files)
        self.backend.post_processor = None  # It may trim the offsets.
        self.added = {x.content: x for x in self.backend.get_added_tokens_decoder().values()}
        self.any_added = any_of(self.added)
        self.any_end = any_of(filter(str.strip, self.added))
        """These may end a turn. Gemma has a line break as an added token, and that ends none."""
        self.next_end = re.compile(rf"\s*?({self.any_end.pattern})").match
        """This matches such a token at an offset, after any whitespace."""
        self._tags = re.compile(f"{self.any_added.pattern}|{_TAG}")

    def shared(self, first: str, second: str) -> int:
        """Returns the length of two texts' common start.

        That never ends within a token or tag of either, nor within a word of the first.
        """
        if second.startswith(first):
            return len(first)
        length = common_length(first, second)
        near = max(0, length - _LONGEST_TAG), length + _LONGEST_TAG
        searches = (self._tags, first), (self._tags, second), (_WORD, first)
        spans = (
            each.span() for pattern, text in searches for each in pattern.finditer(text, *near)
        )
        return min((start for start, stop in spans if start < length < stop), default=length)

    def encode(self, texts: list[str]) -> list[list[EncodedSpan]]:
        """Tokenizes each text, as one span unless it has cuts."""
        parts = [text.split(CUT) for text in texts]
        firsts = self.backend.encode_batch([each[0] for each in parts], add_special_tokens=False)
        return [
            [EncodedSpan(0, len(text), first), *self._continued(len(text), rest)]
            for (text, *rest), first in zip(parts, firsts, strict=True)
        ]

    def _continued(self, start: int, texts: list[str]) -> Iterator[EncodedSpan]:
        """Tokenizes the texts after cuts, without the space that may go before a whole text."""
        for text in texts:
            start += len(CUT)
            end = found.start() if (found := self.any_added.search(text)) else len(text)
            for backend, part in ((self._spaceless, text[:end]), (self.backend, text[end:])):
                yield EncodedSpan(start, len(part), backend.encode(part, add_special_tokens=False))
                start += len(part)

    @cached_property
    def _spaceless(self) -> Any:
        """Returns a copy of the backend that puts no space before a text."""

        def changed(step: dict[str, Any]) -> dict[str, Any]:
            if step.get("type") == "Prepend":
                return {"type": "Sequence", "normalizers": []}
            never = {"prepend_scheme": "never", "add_prefix_space": False}
            return step | {key: never[key] for key in never if "type" in step and key in step}

        content = json.loads(self.backend.to_str())
        for key in ("normalizer", "pre_tokenizer"):
            content[key] = json.loads(json.dumps(content[key]), object_hook=changed)
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def ids_of(encoded: list[EncodedSpan]) -> Ids:
    return np.concatenate([np.array(part.encoding.ids, np.int32) for part in encoded])


def trained_tokens(
    text: str, wanted: NDArray[np.bool_], encoded: list[EncodedSpan]
) -> NDArray[np.bool_]:
    """Returns whether each token is trained on, given whether each character is `wanted`.

    A token that lies across the edge of what is wanted is trained on only if all that it has
    outside is whitespace, and not all that it has inside.
    """
    padded = np.zeros(len(wanted) + 2, np.bool_)
    padded[1:-1] = wanted
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    return np.concatenate([_trained_in(text, spans, part) for part in encoded])


def _trained_in(text: str, spans: list[tuple[int, int]], part: EncodedSpan) -> NDArray[np.bool_]:
    chars = part.encoding.token_to_chars
    text = text[part.start : part.start + part.length]
    tokens = range(len(part.encoding))
    trained = np.zeros(len(tokens), np.bool_)
    for start, stop in ((start - part.start, stop - part.start) for start, stop in spans):
        first = bisect.bisect_right(tokens, start, key=lambda token: chars(token)[1])
        end = bisect.bisect_left(tokens, stop, key=lambda token: chars(token)[0])
        trained[first:end] = True
        if first >= end:
            continue
        for token in {first, end - 1}:
            token_start, token_stop = chars(token)
            outside = text[token_start : max(start, 0)] + text[stop:token_stop]
            inside = text[max(token_start, start) : min(token_stop, stop)]
            trained[token] = not outside or (outside.isspace() and not inside.isspace())
    return trained
