"""Cutting streams into slices of equal tokens, however well each file is compressed.

A lane reads few slices of streams in an epoch, so their sizes would not even out by chance. The
files are laid end to end, each as long as its tokens, and that line is cut into equal slices. A
slice then has a share of one or more files. A share is the same stripe of each of the file's
rounds, so that a lane never waits while a long stretch of other lanes' text is decoded.

All this decides the order of the data, and so is part of the stored format.
"""

import bisect
import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data.text.runs import Dealing
from maester.seeds import derive_seed, permutation, shuffled

STRIPE_BYTES = 2**17
_SHARES_OF_A_FILE = 6
"""Without runs, a file is shared among about this many slices. Each costs a pass over the file."""
_FILES_OF_A_RUN = 2
"""The files at a slice's two ends are shared, so a longer slice costs fewer passes."""
_KEPT_EPOCHS = 4
_ROUNDS_OF_A_GUESS = 32
"""The last round of a file of unknown size is cut short, and so must be a small part of it."""
_SLIVER = 32
"""A share of less than a file over this is not worth a pass. It is taken from the file's start."""
_NEXT_SHARE = 2**32
"""A slice's chunks are numbered by share, and within that by round."""


class Weight(NamedTuple):
    """Measures a stream. A checkpoint stores this, so that a resume never depends on measuring."""

    tokens: int
    size: int
    """These are its bytes once decoded."""
    is_exact: bool


class Stripe(NamedTuple):
    """Locates a chunk of a slice: the records that begin in a range of one file."""

    file: int
    start: int
    stop: int
    is_last: bool
    """This ends the slice's share of the file. So does any stripe that reaches the file's end."""
    next_share: int | None
    """This is the first chunk of the slice's share of the next file, if it has one."""
    done: float
    """About this share of the slice comes before the stripe."""
    span: float
    """The stripe is about this share of the slice."""


@dataclass(frozen=True)
class Stripes:
    """Cuts a source's streams into slices. Its other files' slices are numbered after those."""

    files: list[int]
    weights: list[Weight]
    others: NDArray[np.int64]
    """For each of the source's files, this counts the earlier slices that are not of streams."""
    lanes: int
    in_runs: bool = False
    """Each slice is then several whole files if possible, which are shuffled for each epoch."""
    _of_epochs: dict[int, "Stripes"] = field(default_factory=dict, compare=False)

    @cached_property
    def count(self) -> int:
        """Returns the number of the streams' slices, of which each lane has as many."""
        total = self._ends[-1]
        squares = sum(each.tokens**2 for each in self.weights)
        if self.in_runs:
            of_usual_size = total**2 // (squares * _FILES_OF_A_RUN)
        else:
            of_usual_size = total**2 * _SHARES_OF_A_FILE // squares
        return max(1, of_usual_size // self.lanes) * self.lanes

    @property
    def with_others(self) -> int:
        return self.count + int(self.others[-1])

    def shuffled(self, turn: int, seed: int) -> int:
        """Returns the slice of that turn in an epoch. Those from `count` on are not of streams."""
        row, column = divmod(turn, self.lanes)
        if row < (rows := self.with_others // self.lanes):
            turn = shuffled(row, rows, derive_seed(seed, column)) * self.lanes + column
        if turn < self.count and self.in_runs:
            return Dealing(self.lanes, self.count // self.lanes, len(self.files)).part_at(
                turn, seed
            )
        if turn < self.count:
            return shuffled(turn, self.count, seed)
        return self.count + shuffled(turn - self.count, int(self.others[-1]), seed)

    def in_epoch(self, seed: int) -> "Stripes":
        """Returns the stripes of the epoch that has this seed, which orders the files."""
        if not self.in_runs:
            return self
        if seed not in self._of_epochs:
            if len(self._of_epochs) == _KEPT_EPOCHS:
                del self._of_epochs[next(iter(self._of_epochs))]
            order = permutation(len(self.files), seed)
            files, weights = [self.files[n] for n in order], [self.weights[n] for n in order]
            self._of_epochs[seed] = replace(self, files=files, weights=weights, _of_epochs={})
        return self._of_epochs[seed]

    def other(self, index: int) -> tuple[int, int]:
        """Returns the file of a slice that is not of a stream, and its number within that file."""
        file = int(self.others.searchsorted(index - self.count, side="right")) - 1
        return file, index - self.count - int(self.others[file])

    def stripe(self, index: int, chunk: int) -> Stripe:
        """Returns where that chunk of slice `index` lies."""
        # On the line, a slice is as long as all the tokens, and a file its own times the count.
        ends = self._ends
        length = ends[-1]
        share, turn = divmod(chunk, _NEXT_SHARE)
        number = bisect.bisect_right(ends, index * length // self.count) - 1 + share
        begin, end = ends[number] * self.count, ends[number + 1] * self.count
        low, high = max(begin, index * length), min(end, (index + 1) * length)
        _, size, is_exact = self.weights[number]

        def in_bytes(part: int) -> int:
            return part * size // (end - begin)

        # The slices at the file's two ends may have only slivers of it, which its head serves.
        first, last = (
            part if part * _SLIVER < end - begin else 0 for part in (-begin % length, end % length)
        )
        head = in_bytes(first) + in_bytes(last)
        if high <= begin + first or low >= end - last:
            start, stop = (0, in_bytes(first)) if low == begin else (in_bytes(first), head)
            rounds = max(1, -((start - stop) // STRIPE_BYTES))
            start += turn * STRIPE_BYTES
            stop = min(stop, start + STRIPE_BYTES)
            is_last = turn + 1 == rounds
        else:
            rest = end - begin - first - last
            begin += first
            widest = (size - head) * min(rest, length) // rest
            rounds = max(-(-widest // STRIPE_BYTES), 1 if is_exact else _ROUNDS_OF_A_GUESS)
            stride = (size - head) // rounds + 1
            start, stop = (head + turn * stride + (x - begin) * stride // rest for x in (low, high))
            is_last = False
        span = (high - low) / length / rounds
        done = low / length - index + min(turn, rounds) * span
        following = (share + 1) * _NEXT_SHARE if high < (index + 1) * length else None
        return Stripe(self.files[number], start, stop, is_last, following, done, span)

    def chunk_at(self, index: int, done: float) -> int:
        """Returns the chunk that a lane is in when it has read that share of slice `index`."""
        first = 0
        stripe = self.stripe(index, first)
        while stripe.next_share and self.stripe(index, stripe.next_share).done <= done:
            first = stripe.next_share
            stripe = self.stripe(index, first)
        return first + max(0, int((done - stripe.done) / stripe.span))

    @cached_property
    def _ends(self) -> list[int]:
        return [0, *itertools.accumulate(each.tokens for each in self.weights)]
