"""A rank's batches, each with the position in the data after it."""

from collections import deque
from dataclasses import replace
from typing import Self

import numpy as np

from maester.data.dataset import Batch, Position, own_samples
from maester.data.formats.base import Ids
from maester.data.text.lanes import Corpus
from maester.data.text.workers import NoWorker, Pending, Worker

_STEPS_AHEAD = 4


class BatchStream:
    """Streams a rank's batches, which its workers make a few steps ahead.

    Rank r of `ranks` takes every sample, and so every lane, whose number is r mod `ranks`.
    """

    def __init__(
        self,
        corpus: Corpus,
        start: Position,
        global_batch_size: int,
        document_masking: bool,
        rank: int = 0,
        ranks: int = 1,
    ):
        self._lanes = corpus.lanes
        self._size = global_batch_size
        self._masking = document_masking
        self._rank, self._ranks = rank, ranks
        cursors = {key: cursor for key, cursor in start.cursors.items() if key[1] % ranks == rank}
        self._position = replace(start, cursors=cursors)
        self._ordered = start.samples

        lanes = range(rank, corpus.lanes, ranks)
        processes = min(corpus.rules.settings.num_data_workers, corpus.lanes // ranks)
        worker_class = Worker if processes else NoWorker
        count = max(1, processes)
        self._workers = [
            worker_class(corpus, cursors, lanes[number::count], len(lanes))
            for number in range(count)
        ]
        self._pending = deque(self._order_step() for _ in range(_STEPS_AHEAD))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        parts = [wait() for wait in self._pending.popleft()]
        self._pending.append(self._order_step())
        moved = {key: cursor for part in parts for key, cursor in part.cursors.items()}
        before = self._position
        self._position = Position(
            before.samples + self._size, before.cursors | moved, before.retired
        )

        tokens = np.concatenate([part.tokens for part in parts])
        rows = [row for part in parts for row in part.lengths]
        numbering = np.array([number for row in rows for number in range(len(row))])
        documents = numbering.repeat([each for row in rows for each in row]).reshape(tokens.shape)
        sources = np.array([each for part in parts for each in part.sources], np.int32)
        origins = [each for part in parts for each in part.origins]
        if len(parts) > 1:
            order = np.argsort([number for part in parts for number in part.numbers])
            tokens, documents, sources = tokens[order], documents[order], sources[order]
            origins = [origins[number] for number in order]
        batch = make_batch(tokens, documents, self._masking, self._position)
        sources = np.broadcast_to(sources[:, None], batch["labels"].shape)
        return replace(batch, sources=sources, origins=origins)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _order_step(self) -> list[Pending]:
        """Orders each of the next step's samples from the worker that has its lane."""
        numbers = own_samples(self._ordered, self._size, self._rank, self._ranks)
        self._ordered += self._size
        shares: list[list[int]] = [[] for _ in self._workers]
        for number in numbers:
            shares[number % self._lanes // self._ranks % len(shares)].append(number)
        return [worker.order(share) for worker, share in zip(self._workers, shares, strict=True)]


def make_batch(tokens: Ids, documents: Ids, document_masking: bool, after: Position) -> Batch:
    """Makes a batch of tokens and their documents' numbers, both (sequences, seq_len + 1)."""
    documents = documents[:, :-1]
    indices = np.arange(tokens.shape[1] - 1)
    if document_masking:  # Each token's distance from the start of its document.
        starts = np.where(np.diff(documents, prepend=-1) != 0, indices, 0)
        positions = indices - np.maximum.accumulate(starts, axis=1)
    else:
        positions = np.tile(indices, (len(tokens), 1))
    arrays = {
        "input_ids": tokens[:, :-1].astype(np.int64),
        "labels": tokens[:, 1:].astype(np.int64),
        "position_ids": positions,
        "document_ids": documents.astype(np.int64, copy=False),
    }
    return Batch(arrays, after)
