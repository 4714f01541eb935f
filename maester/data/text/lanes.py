"""The order of the data. Nothing here knows of ranks or workers.

The data is a fixed number of lanes, and sample n comes from lane n mod lanes. A lane takes its
blocks of a source in turn, and cuts their tokens into samples without padding. A sample is of one
source.

Checkpoints hold positions in this order, so it is part of the stored format.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from maester.data.copies import DataFile
from maester.data.formats.base import Document, Ids, Rules
from maester.data.text.blocks import Blocks, Held, Place
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.tokenizer import Tokenizer
from maester.seeds import derive_seed, permutation

_TURN = 2**64
_GOLDEN = 0x9E3779B97F4A7C15  # Steps of this share of a turn cover it most evenly.

_HELD_CHARACTERS = 2**27
"""Of all of a rank's lanes. One that cannot hold its whole block reads it again for the rest."""
_OWN_CACHE_BYTES = 2**26
"""A sample may take several slices of so small a source, so no other's row groups evict its own."""


class Cursor(NamedTuple):
    """A lane's next token in a source, and what it has passed."""

    slice: int = 0
    """Counts the lane's slices through all epochs."""
    block: int = 0
    document: int = 0
    token: int = 0
    tokens: int = 0
    empty: int = 0
    bad: int = 0
    progress: float = 0.0
    """`slice`, plus about the share of it that is done."""


Cursors = dict[tuple[int, int], Cursor]
"""By source and lane. A missing one is at its start."""


@dataclass(frozen=True)
class Corpus:
    """All that decides the samples."""

    sources: list[Source]
    weights: list[float]
    tokenizer: Tokenizer
    rules: Rules
    lanes: int
    seq_len: int
    seed: int

    @property
    def files(self) -> list[DataFile]:
        """Those that it trains on."""
        read = itertools.compress(self.sources, self.weights)
        return [file for source in read for file in source.data_files]

    def source_of(self, sample: int) -> int:
        """Each lane, and each round of all lanes, has the sources close to their shares."""
        count, lane = divmod(sample, self.lanes)
        return bisect.bisect_right(self._bounds, (self._angles[lane] + count * _GOLDEN) % _TURN)

    def identity(self, source: int) -> tuple[str, int]:
        """A source is known by its content, so that others can come and go around it."""
        prints = [each.fingerprint for each in self.sources]
        return prints[source], prints[:source].count(prints[source])

    @cached_property
    def _angles(self) -> list[int]:
        places = permutation(self.lanes, derive_seed(self.seed, "mix"))
        return [place * _TURN // self.lanes for place in places]

    @cached_property
    def _bounds(self) -> list[int]:
        sums = list(itertools.accumulate(self.weights))
        return [int(each / sums[-1] * _TURN) for each in sums]


class Samples(NamedTuple):
    numbers: list[int]
    tokens: Ids
    """(samples, seq_len + 1). A row's last is only a label, and its lane's next first input."""
    lengths: list[list[int]]
    """How many of a row's tokens each of its documents has."""
    sources: list[int]
    origins: list[list[int]]
    cursors: Cursors
    """Those that moved."""


class Sampler:
    """Makes samples. Those of one lane must be asked for in order."""

    def __init__(self, corpus: Corpus, cursors: Cursors, lanes: range, lanes_of_rank: int):
        self._corpus, self._start, self._own = corpus, cursors, lanes
        self._reader = SliceReader(corpus.rules, len(lanes) * len(corpus.sources) + 8)
        self._room = _HELD_CHARACTERS // (lanes_of_rank * len(corpus.sources))
        self._blocks: dict[int, Blocks] = {}
        self._lanes: dict[tuple[int, int], _Lane] = {}

    def make(self, numbers: list[int]) -> Samples:
        corpus = self._corpus
        made = Samples(
            numbers, np.empty((len(numbers), corpus.seq_len + 1), np.int32), [], [], [], {}
        )
        for number, row in zip(numbers, made.tokens, strict=True):
            source, lane = corpus.source_of(number), number % corpus.lanes
            pieces, origins, at = self._lane(source, lane).take(len(row))
            made.cursors[source, lane] = at
            made.sources.append(source)
            made.origins.append(origins)
            np.concatenate(pieces, out=row)
            made.lengths.append(list(map(len, pieces)))
        return made

    def _lane(self, source: int, lane: int) -> "_Lane":
        """Makes a lane's reader when it first reads from the source, which most may never do."""
        if (source, lane) not in self._lanes:
            next_block = partial(self._blocks_of(source).next_of, lane)
            at = self._start_of(source, lane)
            self._lanes[source, lane] = _Lane(next_block, at, self._corpus.tokenizer)
        return self._lanes[source, lane]

    def _blocks_of(self, source: int) -> Blocks:
        if source not in self._blocks:
            corpus, reader = self._corpus, self._reader
            seed = derive_seed(corpus.seed, "source", corpus.identity(source)[1])
            if corpus.sources[source].cut.total <= _OWN_CACHE_BYTES:
                reader = SliceReader(corpus.rules, len(self._own) + 8)

            def start_of(lane: int) -> Place:
                return Place(*self._start_of(source, lane)[:3])

            self._blocks[source] = Blocks(
                corpus.sources[source], seed, self._own, start_of, reader, self._room
            )
        return self._blocks[source]

    def _start_of(self, source: int, lane: int) -> Cursor:
        return self._start.get((source, lane), Cursor())


class _Lane:
    _block: Held
    _document: int

    def __init__(self, next_block: Callable[[], Held], at: Cursor, tokenizer: Tokenizer):
        self._next_block, self._tokenizer, self._is_counted = next_block, tokenizer, at.tokens > 0
        self._token, self._tokens, self._empty, self._bad = at.token, at.tokens, at.empty, at.bad
        # The block's next documents: first those that are tokenized, and then the others.
        self._ready: deque[Ids] = deque()
        self._held: deque[Document] = deque()

    def take(self, count: int) -> tuple[list[Ids], list[int], Cursor]:
        """That many tokens, as each document's piece and origin. The cursor stays on the last."""
        pieces, origins = [], []
        self._tokens += count - 1
        while True:
            if not self._ready:
                self._tokenize(count)
            if len(piece := self._ready[0][self._token : self._token + count]):
                pieces.append(piece)
                origins.append(self._block.origins[self._document - self._block.place.document])
                count -= len(piece)
            else:
                self._empty += 1
            if not count:
                break
            self._ready.popleft()
            self._document, self._token = self._document + 1, 0
        self._token += len(piece) - 1
        block, documents = self._block, self._document + self._token / len(self._ready[0])
        progress = block.place.slice + min(1, block.done + documents / block.size * block.span)
        place = block.place.slice, block.place.block, self._document, self._token
        at = Cursor(*place, self._tokens, self._empty, self._bad, round(progress, 4))
        return pieces, origins, at

    def _tokenize(self, count: int) -> None:
        """At least one document, and about as many as make `count` tokens."""
        while not self._held:
            block = self._next_block()
            if not (self._is_counted or block.place.document):
                self._empty, self._bad = self._empty + block.empty, self._bad + block.bad
            self._is_counted, self._document = False, block.place.document
            self._held.extend(block.documents)
            self._block = block._replace(documents=[])
        run, wanted = [], 3 * count  # In characters.
        while self._held and wanted > 0:
            run.append(self._held.popleft())
            wanted -= len(run[-1])
        self._ready.extend(self._tokenizer.encode(run))
