"""The order of the samples, which does not depend on the ranks or the workers.

Sample n comes from lane n mod lanes, and from one source. A lane takes its chunks of that source in
turn, and cuts their tokens into samples without padding. A step of B sequences takes the next B
samples, of which data-parallel rank r gets those with n % dp == r (`stream.py`).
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
from maester.data.text.chunks import ChunkQueues, Cursor, LaneChunk
from maester.data.text.slices import SliceReader, prepare_for
from maester.data.text.source import Source
from maester.data.tokenizer import Tokenizer
from maester.seeds import derive_seed, permutation

_TURN = 2**64
_GOLDEN = 0x9E3779B97F4A7C15  # Steps of this share of a turn cover it most evenly.

_HELD_CHARACTERS = 2**27
"""A rank's lanes hold this much text in all. A lane whose share of that is too small for its chunk
keeps a part, and reads the chunk again for the rest."""
_SLICES_AHEAD = 128
"""A process fetches up to this many slices of objects ahead, or one for each lane and source."""
_OWN_CACHE_BYTES = 2**26
"""A source up to this size gets a reader and a cache of its own. Its slices are so small that one
sample may take several, and other sources would evict its row groups in between."""


Cursors = dict[tuple[int, int], Cursor]
"""The keys are a source's number and a lane. A cursor that is missing is at its start."""


@dataclass(frozen=True)
class Corpus:
    """Holds all that decides the samples."""

    sources: list[Source]
    weights: list[float]
    tokenizer: Tokenizer
    rules: Rules
    lanes: int
    seq_len: int
    seed: int

    @property
    def files(self) -> list[DataFile]:
        """Returns the files of the sources that have any weight."""
        read = itertools.compress(self.sources, self.weights)
        return [file for source in read for file in source.data_files]

    def source_of(self, sample: int) -> int:
        """Returns the source of a sample.

        The sources share a circle by their weights. The lanes start evenly spread over it, and each
        moves on by the golden angle with every sample. So each lane, and each round of all lanes,
        has the sources close to their shares.
        """
        count, lane = divmod(sample, self.lanes)
        return bisect.bisect_right(self._bounds, (self._angles[lane] + count * _GOLDEN) % _TURN)

    def seed_of(self, source: int) -> int:
        """Returns the seed that shuffles a source.

        It must not depend on the source's place, so that others can come and go. Different sources
        can share a seed, and only a source that is listed twice needs a second one.
        """
        fingerprints = [each.fingerprint for each in self.sources]
        earlier_copies = fingerprints[:source].count(fingerprints[source])
        return derive_seed(self.seed, "source", earlier_copies)

    @cached_property
    def _angles(self) -> list[int]:
        order = permutation(self.lanes, derive_seed(self.seed, "mix"))
        return [position * _TURN // self.lanes for position in order]

    @cached_property
    def _bounds(self) -> list[int]:
        sums = list(itertools.accumulate(self.weights))
        return [int(each / sums[-1] * _TURN) for each in sums]


class Samples(NamedTuple):
    """Holds some samples, with the numbers that they have in the job."""

    numbers: list[int]
    tokens: Ids
    """Its shape is (samples, seq_len + 1). A row's last token is only a label here, and begins
    the lane's next sample of that source."""
    lengths: list[list[int]]
    """These say how many of a row's tokens each of its documents has."""
    sources: list[int]
    origins: list[list[int]]
    cursors: Cursors
    """These are the cursors that have moved, after the samples."""


class Sampler:
    """Makes the samples of some lanes. Those of one lane must be asked for in order."""

    def __init__(self, corpus: Corpus, cursors: Cursors, lanes: range, lanes_of_rank: int):
        self._corpus = corpus
        self._start = cursors
        self._own_lanes = lanes
        self._reader = SliceReader(corpus.rules, len(lanes) * len(corpus.sources) + 8)
        self._room = _HELD_CHARACTERS // (lanes_of_rank * len(corpus.sources))
        self._ahead = max(1, _SLICES_AHEAD // (len(lanes) * len(corpus.sources)))
        for source in corpus.sources:
            prepare_for(source, corpus.rules)
        self._queues: dict[int, ChunkQueues] = {}
        self._lanes: dict[tuple[int, int], _Lane] = {}

    def make(self, numbers: list[int]) -> Samples:
        """Returns the samples that have those numbers in the job."""
        corpus = self._corpus
        tokens = np.empty((len(numbers), corpus.seq_len + 1), np.int32)
        made = Samples(numbers, tokens, lengths=[], sources=[], origins=[], cursors={})
        for number, row in zip(numbers, tokens, strict=True):
            lane = number % corpus.lanes
            source = corpus.source_of(number)
            documents, origins, cursor = self._lane(source, lane).take(len(row))
            np.concatenate(documents, out=row)
            made.lengths.append(list(map(len, documents)))
            made.sources.append(source)
            made.origins.append(origins)
            made.cursors[source, lane] = cursor
        return made

    def _lane(self, source: int, lane: int) -> "_Lane":
        """Makes a lane's reader when it first reads from the source, which most may never do."""
        if (source, lane) not in self._lanes:
            next_chunk = partial(self._queues_of(source).next_of, lane)
            start = self._start_of(source, lane)
            self._lanes[source, lane] = _Lane(next_chunk, start, self._corpus.tokenizer)
        return self._lanes[source, lane]

    def _queues_of(self, source: int) -> ChunkQueues:
        if source not in self._queues:
            corpus = self._corpus
            reader = self._reader
            if corpus.sources[source].slicing.total <= _OWN_CACHE_BYTES:
                reader = SliceReader(corpus.rules, len(self._own_lanes) + 8)
            self._queues[source] = ChunkQueues(
                corpus.sources[source],
                seed=corpus.seed_of(source),
                lanes=self._own_lanes,
                start_of=partial(self._start_of, source),
                reader=reader,
                room=self._room,
                most_ahead=self._ahead,
            )
        return self._queues[source]

    def _start_of(self, source: int, lane: int) -> Cursor:
        return self._start.get((source, lane), Cursor())


class _Lane:
    """Reads one source for one lane, and tokenizes only as far as the next sample needs."""

    _chunk: LaneChunk
    _document: int

    def __init__(self, next_chunk: Callable[[], LaneChunk], start: Cursor, tokenizer: Tokenizer):
        self._next_chunk = next_chunk
        self._tokenizer = tokenizer
        self._token_offset = start.token
        self._tokens_read, self._empty, self._bad = start.tokens, start.empty, start.bad
        # A resumed lane has already counted the skipped records of the chunk that it is in.
        self._is_counted = start.tokens > 0
        self._tokenized: deque[Ids] = deque()
        self._untokenized: deque[Document] = deque()

    def take(self, count: int) -> tuple[list[Ids], list[int], Cursor]:
        """Returns the next `count` tokens by document, the documents' origins, and the cursor.

        The cursor stays on the last token, which is also the first of the next sample.
        """
        documents, origins = [], []
        self._tokens_read += count - 1
        while True:
            if not self._tokenized:
                self._tokenize(count)
            ids = self._tokenized[0][self._token_offset : self._token_offset + count]
            if len(ids):
                documents.append(ids)
                origins.append(self._chunk.origins[self._document - self._chunk.start.document])
                count -= len(ids)
            else:
                self._empty += 1
            if not count:
                break
            self._tokenized.popleft()
            self._document += 1
            self._token_offset = 0
        self._token_offset += len(ids) - 1
        return documents, origins, self._cursor()

    def _cursor(self) -> Cursor:
        chunk = self._chunk
        documents_done = self._document + self._token_offset / len(self._tokenized[0])
        share_of_slice = min(1, chunk.done + documents_done / chunk.size * chunk.span)
        return Cursor(
            slice=chunk.start.slice,
            chunk=chunk.start.chunk,
            document=self._document,
            token=self._token_offset,
            tokens=self._tokens_read,
            empty=self._empty,
            bad=self._bad,
            progress=round(chunk.start.slice + share_of_slice, 4),
        )

    def _tokenize(self, count: int) -> None:
        """Tokenizes at least one document, and about as many as make `count` tokens."""
        while not self._untokenized:
            chunk = self._next_chunk()
            if not (self._is_counted or chunk.start.document):
                self._empty += chunk.empty
                self._bad += chunk.bad
            self._is_counted = False
            self._document = chunk.start.document
            self._untokenized.extend(chunk.documents)
            self._chunk = chunk._replace(documents=[])
        documents = []
        characters_wanted = 3 * count
        while self._untokenized and characters_wanted > 0:
            documents.append(self._untokenized.popleft())
            characters_wanted -= len(documents[-1])
        self._tokenized.extend(self._tokenizer.encode(documents))
