"""The two ends of a decoder."""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.embedding import look_up
from maester.models.layers.base import Layer, chunk
from maester.models.layers.parameters import Role

LMHeadFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the hidden states and the lm_head's weight, which it casts to their precision."""


class Table(Layer):
    """A row for each token."""

    def __init__(self, model: Architecture, role: Role):
        super().__init__()
        self.declare("weight", (model.vocab_size, model.dim), role, "vocab")
        self.own_ids: slice | None = None
        self.trained_runs: list[tuple[int, int, int]] = []
        """Each run of ids that `new_rows` has: its first, its end, and its first row there."""

    def train_rows(self, ids: list[int]) -> None:
        """In a frozen table, by a parameter that is added to those rows. The ids must rise."""
        dim, role = self.specs["weight"].shape[1], self.specs["weight"].role
        self.declare("new_rows", (len(ids), dim), role, std=0.0, is_added=True)
        for _, run in groupby(enumerate(ids), lambda each: each[1] - each[0]):
            (place, first), *others = run
            self.trained_runs.append((first, first + 1 + len(others), place))

    def table(self) -> Tensor:
        table = self.value()
        if not self.trained_runs:
            return table
        own, changes = self.own_ids or slice(0, len(table)), self.value("new_rows")
        # Every rank uses the parameter, also one that has none of its rows.
        pieces, done = [changes[:0].to(table.dtype)], 0
        for first, end, place in self.trained_runs:
            start, stop = max(first, own.start), min(end, own.stop)
            if start < stop:
                rows = table[start - own.start : stop - own.start]
                rows = rows + changes[place + start - first : place + stop - first]
                pieces += [table[done : start - own.start], rows.to(table.dtype)]
                done = stop - own.start
        return torch.cat([*pieces, table[done:]])

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self.own_ids = chunk(self.specs["weight"].shape[0], ranks, rank)

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        value = read(name).float()
        if name == "weight" and self.trained_runs:
            changes = read("new_rows")
            for first, end, place in self.trained_runs:
                value[first:end] += changes[place : place + end - first]
        return value


class Embedding(Table):
    def __init__(self, model: Architecture):
        super().__init__(model, "embedding")
        self.is_tied = model.tie_embeddings
        self.precision: torch.dtype | None = None
        """Of the rows, if that is not the table's."""

    def use_precision(self, precision: torch.dtype) -> None:
        """Casts the rows that it looks up, where FSDP2 does not cast the table."""
        self.precision = precision

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows, and the weight of a tied lm_head. Other tensor ranks' tokens get zeros."""
        table, own = self.table() if self.is_tied else self.value(), self.own_ids
        nearest = ids if own is None else ids.clamp(own.start, own.stop - 1)
        places = ids if own is None else nearest - own.start
        rows, table = look_up(places, table, self.precision or table.dtype)
        if self.trained_runs and not self.is_tied:  # This way, no table is copied.
            changes, places = self.value("new_rows"), torch.full_like(nearest, -1)
            for first, end, place in self.trained_runs:
                is_in_run = (nearest >= first) & (nearest < end)
                places = torch.where(is_in_run, nearest - first + place, places)
            added = look_up(places.clamp(min=0), changes, changes.dtype)[0]
            rows = torch.where((places >= 0)[..., None], (rows + added).to(rows.dtype), rows)
        if own is not None:
            rows = torch.where((ids == nearest)[..., None], rows, 0)
        return rows, table if self.is_tied else None


class LMHead(Table):
    """Lends its weight to the loss, inside a forward call, where FSDP2 has gathered it."""

    def __init__(self, model: Architecture):
        super().__init__(model, "lm_head")

    def forward(self, hidden: Tensor, function: LMHeadFunction) -> Tensor:
        return function(hidden, self.table())
