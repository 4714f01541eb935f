"""Sources of conversations with weights or epoch caps: which source and row a sample is."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from maester.data.chat.packed_file import PackedFile
from maester.data.dataset import Position
from maester.data.spec import DataSpec
from maester.data.text.shares import Mix, within_caps
from maester.errors import UserError
from maester.seeds import derive_seed, shuffled
from maester.urls import absolute

_GOLDEN_STEP = 0x9E3779B97F4A7C15
"""Steps of 2**64 over the golden ratio spread evenly, so any run of samples is near the shares."""


def shuffled_row(count: int, rows: int, seed: int) -> int:
    """Returns the row that comes after `count` others, in an order that is new each epoch."""
    epoch, turn = divmod(count, rows)
    return shuffled(turn, rows, derive_seed(seed, "chats", epoch))


@dataclass(frozen=True)
class Mixture:
    """Holds each source's rows, which follow each other in the packed file, and its share."""

    rows: list[int]
    tokens: list[int]
    shares: list[float]
    """These are shares of the rows."""

    @property
    def epoch_rows(self) -> int:
        return sum(rows for rows, share in zip(self.rows, self.shares, strict=True) if share)

    def draw(
        self, start: Position, size: int, seed: int
    ) -> tuple[list[tuple[int, int]], tuple[int, ...]]:
        """Returns the next samples, each as a source and its rows before, and the rows taken."""
        taken = list(self._taken(start))
        bounds = np.cumsum(self.shares)
        offset = derive_seed(seed, "sources")
        drawn = []
        for sample in range(start.samples, start.samples + size):
            point = ((offset + sample * _GOLDEN_STEP) % 2**64 >> 12) / 2**52
            source = int(bounds.searchsorted(point * bounds[-1], side="right"))
            drawn.append((source, taken[source]))
            taken[source] += 1
        return drawn, tuple(taken)

    def row(self, source: int, count: int, seed: int) -> int:
        """Returns the row of the file that a source gives after `count` others."""
        return sum(self.rows[:source]) + shuffled_row(count, self.rows[source], seed + source)

    def epochs(self, position: Position) -> list[float]:
        pairs = zip(self._taken(position), self.rows, strict=True)
        return [taken / (rows or 1) for taken, rows in pairs]

    def saved(self, position: Position) -> dict[str, Any]:
        return {"taken": list(self._taken(position)), "shares": self.shares}

    def taken_in(self, saved: dict[str, Any]) -> tuple[int, ...]:
        return tuple(_taken_in(saved, self.rows))

    def lines(self, names: list[str], samples: float) -> list[str]:
        """Says what a run of that many samples takes of each source."""
        epochs = [samples * x / (rows or 1) for x, rows in zip(self.shares, self.rows, strict=True)]
        tokens = [count * size for count, size in zip(epochs, self.tokens, strict=True)]
        return [
            f"{name}: {own / (sum(tokens) or 1):.1%} of the tokens, and {count:,.2f} epochs"
            for name, own, count in zip(names, tokens, epochs, strict=True)
        ]

    def _taken(self, position: Position) -> tuple[int, ...]:
        return position.taken or (0,) * len(self.rows)


def _taken_in(saved: dict[str, Any], rows: list[int]) -> list[int]:
    """Returns the rows taken of each source. A job without a mixture saves only its samples."""
    return saved.get("taken") or [saved.get("samples", 0) * each // sum(rows) for each in rows]


def mixture_of(file: PackedFile, spec: DataSpec, saved: dict[str, Any]) -> Mixture:
    """Decides the sources' shares. `saved` is the position that the job goes on from, if any."""
    settings, header = spec.settings, file.header
    names = list(dict.fromkeys(source for source, _ in header.places))
    given = settings.dataset_weights or settings.max_epochs or []
    is_for_each = settings.dataset_weights or len(given) > 1
    if not header.sources or (is_for_each and len(given) != len(names)):
        if spec.sft and spec.sft.packed_path:
            raise UserError(
                f"sft.packed_path: {file.path} was not packed with these sources apart, as "
                "dataset.dataset_weights and max_epochs need. Run `maester data pack` with them."
            )
        raise UserError("dataset.data_dirs lists a source twice. List it once, with its weight.")
    listed = [absolute(name) for name in settings.data_dirs]
    if is_for_each and listed != names and sorted(listed) == sorted(names):
        raise UserError(
            f"{file.path} has its sources in another order than dataset.data_dirs, and the weights "
            f"and caps follow that. List them as {', '.join(names)}."
        )
    rows, tokens = (list(each) for each in zip(*header.sources, strict=True))
    weights = []
    for name, weight, count, size in zip(
        names, settings.dataset_weights or tokens, rows, tokens, strict=True
    ):
        if weight and not count:
            raise UserError(f"{name} has a weight, but no conversation to train on. Remove it.")
        # A weight is a share of the tokens, and a source with more padding needs more rows for it.
        weights.append(weight * count / (size or 1))
    mix = Mix(weights, [count * spec.seq_len for count in rows])
    if settings.max_epochs:
        begun = saved if saved.get("conversations") == header.fingerprint else {}
        read = [count * spec.seq_len for count in _taken_in(begun, rows)]
        mix = within_caps(mix, spec, names, read, begun.get("shares") or [None] * len(rows))
    return Mixture(rows, tokens, mix.shares)
