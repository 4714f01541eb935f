"""The order of the data. Nothing here knows of ranks or workers.

The data is a fixed number of lanes, and sample n comes from lane n mod lanes. Each epoch shuffles a
source's slices and deals them out to the lanes. A lane shuffles the documents of a slice, and cuts
its stream of tokens into samples without padding. A sample is of one source.

Checkpoints hold positions in this order, so it is part of the stored format.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data.source import SliceReader, Source
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.seeds import derive_seed, shuffled

_TURN = 2**64
_GOLDEN = 0x9E3779B97F4A7C15  # Steps of this share of a turn cover it most evenly.


class Cursor(NamedTuple):
    """A lane's next token in a source."""

    slice: int = 0
    """Counts the lane's slices through all epochs."""
    document: int = 0
    token: int = 0


Cursors = dict[tuple[int, int], Cursor]
"""By source and lane. A missing one is at its start."""


@dataclass(frozen=True)
class Corpus:
    """All that decides the samples."""

    sources: list[Source]
    weights: list[float]
    tokenizer: Tokenizer
    lanes: int
    seq_len: int
    seed: int

    def source_of(self, sample: int) -> int:
        """Each lane, and each round of all lanes, has the sources close to their shares."""
        count, lane = divmod(sample, self.lanes)
        place = shuffled(lane, self.lanes, derive_seed(self.seed, "mix"))
        angle = (place * _TURN // self.lanes + count * _GOLDEN) % _TURN
        bounds = list(itertools.accumulate(self.weights))
        return bisect.bisect_right([int(bound / bounds[-1] * _TURN) for bound in bounds], angle)


@dataclass(frozen=True)
class Sample:
    number: int
    tokens: NDArray[np.int64]
    """(seq_len + 1,). The last is only a label, and is the next sample's first input."""
    documents: NDArray[np.int64]
    """(seq_len + 1,): which of the sample's documents each token is of."""
    source: int
    cursor: Cursor
    """Of its source and lane, after it."""


class Sampler:
    """Makes samples. Those of one lane must be asked for in order."""

    def __init__(self, corpus: Corpus, cursors: Cursors, cache: bool):
        self._corpus, self._start = corpus, cursors
        self._reader = SliceReader(cache)
        self._lanes: dict[tuple[int, int], _Lane] = {}

    def sample(self, number: int) -> Sample:
        key = source, lane = self._corpus.source_of(number), number % self._corpus.lanes
        if key not in self._lanes:
            cursor = self._start.get(key, Cursor())
            self._lanes[key] = _Lane(self._corpus, source, lane, cursor, self._reader)
        pieces = self._lanes[key].take(self._corpus.seq_len + 1)
        documents = np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])
        return Sample(number, np.concatenate(pieces), documents, source, self._lanes[key].cursor)


class _Lane:
    def __init__(self, corpus: Corpus, source: int, lane: int, cursor: Cursor, reader: SliceReader):
        self._corpus, self._source, self._lane = corpus, corpus.sources[source], lane
        self._seed, self._reader = derive_seed(corpus.seed, "source", source), reader
        self.cursor = cursor
        self._texts: Any = None
        self._open_slice()
        self._tokenize()

    def take(self, count: int) -> list[NDArray[np.int64]]:
        """That many tokens, a piece for each document. The cursor stays on the last of them."""
        pieces, last_fruitful = [], self.cursor.slice
        while True:
            piece = self._tokens[self.cursor.token : self.cursor.token + count]
            if len(piece):
                pieces.append(piece)
                count, last_fruitful = count - len(piece), self.cursor.slice
            if not count:
                self.cursor = self.cursor._replace(token=self.cursor.token + len(piece) - 1)
                return pieces
            if self.cursor.document + 1 < len(self._texts):
                self.cursor = Cursor(self.cursor.slice, self.cursor.document + 1)
            elif self.cursor.slice - last_fruitful > 50 * self._source.slice_count:
                raise UserError(f"The tokenizer finds no tokens in {self._source.name}.")
            else:
                self.cursor = Cursor(self.cursor.slice + 1)
                self._open_slice()
            self._tokenize()

    def _open_slice(self) -> None:
        count = self._source.slice_count
        epoch, place = divmod(self.cursor.slice * self._corpus.lanes + self._lane, count)
        index = shuffled(place, count, derive_seed(self._seed, epoch))
        self._texts = self._reader.read(self._source, index)
        self._slice_seed = derive_seed(self._seed, epoch, index)

    def _tokenize(self) -> None:
        row = shuffled(self.cursor.document, len(self._texts), self._slice_seed)
        ids = self._corpus.tokenizer.document(self._texts[row].as_py() or "")
        self._tokens = np.array(ids, dtype=np.int64)
