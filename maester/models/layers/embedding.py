"""The two ends of a decoder: the token embedding and the lm_head."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.embedding import look_up
from maester.models.layers.base import Layer, chunk
from maester.models.layers.parameters import Role

LMHeadFunction = Callable[[Tensor, Tensor], Tensor]
"""This takes the hidden states and the lm_head's weight, which it casts to their precision."""


class _TrainedRun(NamedTuple):
    """The ids from `first` up to `end` have consecutive rows in `new_rows`, from `offset` on."""

    first: int
    end: int
    offset: int


class Table(Layer):
    """Holds a matrix with a row for each token, (vocab_size, dim)."""

    def __init__(self, model: Architecture, role: Role):
        super().__init__()
        self.declare("weight", (model.vocab_size, model.dim), role, "vocab")
        self.own_ids: slice | None = None
        """Under tensor parallelism, this rank has the rows of these ids."""
        self.trained_runs: list[_TrainedRun] = []

    def train_rows(self, ids: list[int]) -> None:
        """Lets LoRA train the rows of these rising ids in a table that is frozen.

        The parameter `new_rows` starts at zero and is added to those rows.
        """
        spec = self.specs["weight"]
        self.declare("new_rows", (len(ids), spec.shape[1]), spec.role, std=0.0, is_added=True)
        for _, run in groupby(enumerate(ids), lambda each: each[1] - each[0]):
            (offset, first), *others = run
            self.trained_runs.append(_TrainedRun(first, first + 1 + len(others), offset))

    def table(self) -> Tensor:
        """Returns this rank's rows, with `new_rows` added to those that are trained."""
        table = self.value()
        if not self.trained_runs:
            return table
        own = self.own_ids or slice(0, len(table))
        changes = self.value("new_rows")
        # Every rank uses the parameter, also one that has none of its rows.
        pieces = [changes[:0].to(table.dtype)]
        done = 0
        for first, end, offset in self.trained_runs:
            start, stop = max(first, own.start), min(end, own.stop)
            if start < stop:
                rows = table[start - own.start : stop - own.start]
                rows = rows + changes[offset + start - first : offset + stop - first]
                pieces += [table[done : start - own.start], rows.to(table.dtype)]
                done = stop - own.start
        return torch.cat([*pieces, table[done:]])

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self.own_ids = chunk(self.specs["weight"].shape[0], ranks, rank)

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        value = read(name).float()
        if name == "weight" and self.trained_runs:
            changes = read("new_rows")
            for first, end, offset in self.trained_runs:
                value[first:end] += changes[offset : offset + end - first]
        return value


class Embedding(Table):
    def __init__(self, model: Architecture):
        super().__init__(model, "embedding")
        self.is_tied = model.tie_embeddings
        self.precision: torch.dtype | None = None
        """If this is set, rows are cast to it once they have been looked up."""

    def use_precision(self, precision: torch.dtype) -> None:
        """Casts the rows that it looks up, where FSDP2 does not cast the table."""
        self.precision = precision

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the ids' rows, (batch, length, dim), and the weight of a tied lm_head.

        Ids whose rows are on another tensor rank get zeros, so the ranks' results can be summed.
        """
        table = self.table() if self.is_tied else self.value()
        own = self.own_ids
        clamped = ids if own is None else ids.clamp(own.start, own.stop - 1)
        local_ids = ids if own is None else clamped - own.start
        rows, table = look_up(local_ids, table, self.precision or table.dtype)
        if self.trained_runs and not self.is_tied:
            rows = self._add_trained_rows(rows, clamped)
        if own is not None:
            rows = torch.where((ids == clamped)[..., None], rows, 0)
        return rows, table if self.is_tied else None

    def _add_trained_rows(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Adds `new_rows` after the lookup, which saves the copy that `table` would make."""
        changes = self.value("new_rows")
        indices = torch.full_like(ids, -1)
        for first, end, offset in self.trained_runs:
            is_in_run = (ids >= first) & (ids < end)
            indices = torch.where(is_in_run, ids - first + offset, indices)
        added, _ = look_up(indices.clamp(min=0), changes, changes.dtype)
        return torch.where((indices >= 0)[..., None], (rows + added).to(rows.dtype), rows)


class LMHead(Table):
    """Lends its weight to the loss, inside a forward call, where FSDP2 has gathered it."""

    def __init__(self, model: Architecture):
        super().__init__(model, "lm_head")

    def forward(self, hidden: Tensor, function: LMHeadFunction) -> Tensor:
        return function(hidden, self.table())
