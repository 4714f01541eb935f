"""A rank's batches, each with the position in the data after it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from maester.config.settings import DatasetSettings
from maester.data.lanes import Corpus, Cursors
from maester.data.workers import NoWorker, Pending, Worker

_STEPS_AHEAD = 4


@dataclass(frozen=True)
class Position:
    samples: int = 0
    """How many all ranks together have taken."""
    cursors: Cursors = field(default_factory=dict)

    @classmethod
    def merged(cls, positions: list["Position"]) -> "Position":
        """The job's position, from each rank's."""
        cursors = {key: cursor for each in positions for key, cursor in each.cursors.items()}
        return cls(positions[0].samples, cursors)


@dataclass(frozen=True)
class Batch:
    """A rank's sequences of one step. The arrays are (sequences, seq_len)."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """The target at each position: the next token."""
    position_ids: NDArray[np.int64]
    document_ids: NDArray[np.int64]
    after: Position
    """Has the cursors of the rank's own lanes."""


class BatchStream:
    """Rank r of `ranks` takes every sample, and so every lane, whose number is r mod `ranks`."""

    def __init__(
        self,
        corpus: Corpus,
        settings: DatasetSettings,
        start: Position,
        global_batch_size: int,
        document_masking: bool,
        rank: int = 0,
        ranks: int = 1,
    ):
        self._lanes, self._size, self._masking = corpus.lanes, global_batch_size, document_masking
        self._rank, self._ranks = rank, ranks
        own = {key: cursor for key, cursor in start.cursors.items() if key[1] % ranks == rank}
        self._position, self._ordered = Position(start.samples, own), start.samples
        count = min(settings.num_data_workers, corpus.lanes // ranks)
        kind = Worker if count else NoWorker
        self._workers = [kind(corpus, own, settings.cache_row_groups) for _ in range(count or 1)]
        self._pending = deque(self._order_step() for _ in range(_STEPS_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        samples = [sample for wait in self._pending.popleft() for sample in wait()]
        samples.sort(key=lambda sample: sample.number)
        self._pending.append(self._order_step())
        moved = {(each.source, each.number % self._lanes): each.cursor for each in samples}
        self._position = Position(
            self._position.samples + self._size, self._position.cursors | moved
        )

        tokens = np.stack([sample.tokens for sample in samples])
        documents = np.stack([sample.documents[:-1] for sample in samples])
        positions = _positions(documents if self._masking else np.zeros_like(documents))
        return Batch(
            tokens[:, :-1].copy(), tokens[:, 1:].copy(), positions, documents, self._position
        )

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _order_step(self) -> list[Pending]:
        first = self._ordered + (self._rank - self._ordered) % self._ranks
        self._ordered += self._size
        shares: list[list[int]] = [[] for _ in self._workers]
        for number in range(first, self._ordered, self._ranks):
            shares[number % self._lanes // self._ranks % len(shares)].append(number)
        return [worker.order(share) for worker, share in zip(self._workers, shares, strict=True)]


def _positions(documents: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each token's distance from the start of its document."""
    places = np.arange(documents.shape[1])
    starts = np.where(np.diff(documents, prepend=-1) != 0, places, 0)
    return places - np.maximum.accumulate(starts, axis=1)
