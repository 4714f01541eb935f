"""Looking at a fair sample of a source, to say what it holds."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from maester.data.formats.base import Chunk, Document, Ids, Rules
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.seeds import permutation, shuffled

_SAMPLED_SLICES, _SAMPLED_TOKENS = 256, 2**13


FileOrder = tuple[int, ...]
"""This key sorts chunks or documents as the files have them."""


def draw(source: Source, rules: Rules) -> Iterator[tuple[FileOrder, Chunk]]:
    """Yields all of a source's chunks once, in an order that is random but always the same."""
    if source.whole:
        documents = source.whole.documents
        for number in permutation(len(documents), 0):
            yield (number,), Chunk(rules, [documents[number]])
        return
    reader = SliceReader(rules)
    count = source.slice_count
    indices: Iterator[int] = (shuffled(turn, count, 0) for turn in range(count))
    for number in itertools.count():
        longer = []
        for index in indices:
            chunk = reader.read(source, index, number)
            yield (source.file_of(index), number, index), chunk
            if not chunk.is_last:
                longer.append(index)
        if not longer:
            return
        indices = iter(longer)


def draw_documents(
    source: Source, rules: Rules, tokens: int
) -> Iterator[tuple[FileOrder, Document]]:
    """Yields all of a source's documents once, so that the first `tokens` are of many slices."""
    quota = tokens / min(source.slice_count, 64)  # In characters, of which a token has a few.
    for done, share in itertools.pairwise([0, 1, 2, 4, 8, math.inf]):
        has_more = False
        for key, chunk in draw(source, rules):
            order = permutation(len(chunk.documents), key[-1])
            starts = [0, *itertools.accumulate(len(chunk.documents[row]) for row in order[:-1])]
            first, end = (bisect.bisect_left(starts, each * quota) for each in (done, share))
            has_more |= end < len(order)
            for row in order[first:end]:
                yield (*key, row), chunk.documents[row]
        if not has_more:
            return


def require_tokens(source: Source, rules: Rules, tokenizer: Tokenizer, setting: str) -> None:
    """Refuses a source without any tokens, in which a lane would search for ever."""
    bad = source.whole.bad if source.whole else 0
    for count, (_, chunk) in enumerate(draw(source, rules)):
        if any(len(tokenizer.encode([document])[0]) for document in chunk.documents):
            return
        bad += chunk.bad
        if count > 10_000:
            break
    hint = " Without dataset.skip_bad_records, it says what is wrong with them." if bad else ""
    raise UserError(
        f"{setting}: {source.name} has no text or tokens: its records are "
        f"{'bad' if bad else 'empty, or there are none'}.{hint}"
    )


@dataclass(frozen=True)
class Survey:
    is_exact: bool
    documents: float
    tokens: float
    empty: float
    bad: float
    lengths: Ids
    """These are the tokens of each document that was looked at."""


def estimated_tokens(
    source: Source, rules: Rules, tokenizer: Tokenizer, slices: int | None = None
) -> float:
    """Returns about how many tokens a source has, and at least 1."""
    # A bad record is for the lane that meets it to report.
    lenient = replace(rules, settings=rules.settings.changed(skip_bad_records=True))
    return max(1.0, float(survey(source, lenient, tokenizer, slices).tokens))


def survey(source: Source, rules: Rules, tokenizer: Tokenizer, slices: int | None = None) -> Survey:
    """Counts a small source. Of a large one it reads some slices, and tokenizes some of each."""
    if source.whole:
        documents = source.whole.documents
        runs = (documents[start : start + 256] for start in range(0, len(documents), 256))
        lengths = np.array([len(ids) for run in runs for ids in tokenizer.encode(run)])
        empty = source.whole.empty + (lengths == 0).sum()
        lengths = lengths[lengths > 0]
        return Survey(
            is_exact=True,
            documents=len(lengths),
            tokens=lengths.sum(),
            empty=empty,
            bad=source.whole.bad,
            lengths=lengths,
        )

    reader = SliceReader(rules)
    count = source.slice_count
    totals = np.zeros(4)
    size = 0.0
    seen = []
    for turn in range(min(count, slices or _SAMPLED_SLICES)):
        index = shuffled(turn, count, 0)
        chunk = reader.read(source, index)
        size += reader.slice_bytes(source, index)
        characters = [len(document) for document in chunk.documents]
        # Every nth, as the longest or the first are not typical.
        some = chunk.documents[:: sum(characters) // (4 * _SAMPLED_TOKENS) or 1]
        found = [len(ids) for ids in tokenizer.encode(some)]
        delimiters = tokenizer.delimiter_count
        rate = (sum(found) - delimiters * len(some)) / (sum(map(len, some)) or 1)
        tokens = rate * sum(characters) + delimiters * len(characters)
        totals += np.array([len(characters), tokens, chunk.empty, chunk.bad]) / chunk.span
        seen += [round(rate * each) + delimiters for each in characters]
    totals *= source.slicing.total / size
    return Survey(
        is_exact=False,
        documents=totals[0],
        tokens=totals[1],
        empty=totals[2],
        bad=totals[3],
        lengths=np.array(seen),
    )
