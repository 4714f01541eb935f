"""Packed conversations as a job's batches.

Sample n is a row of the file, in an order that is new each epoch. So the position in the data is
that one number, and with weights or caps also the rows taken of each source. Checkpoints hold it,
which makes the order part of the stored format.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from maester.background import read_ahead
from maester.config.settings import IGNORED, SIDE_IDS
from maester.data.chat.mixing import Mixture, shuffled_row
from maester.data.chat.packed_file import PackedFile, PackedRow
from maester.data.chat.pairs import SIDES
from maester.data.copies import DataFile
from maester.data.dataset import POSITION_VERSION, Batch, Position, Provenance, own_samples
from maester.data.formats.base import Ids
from maester.data.listing import short_names
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.seeds import shuffled

PADDING = -1
"""Padding has this as its `document_ids`."""


@dataclass(frozen=True)
class ChatDataset:
    """Is the `Dataset` of a job that trains on conversations."""

    file: PackedFile
    tokenizer: Tokenizer
    mixture: Mixture | None
    """Without one, the sources are pooled."""
    seed: int
    may_restart: bool
    """Other conversations than a checkpoint's are then read from their start, and else refused."""
    files: list[DataFile]
    """These files were packed."""
    origin_files: list[tuple[str, str]]
    """These are the source and path of each file that the rows' origins refer to."""
    keeps_rejected: bool | None = None
    """They were packed with this value of `dataset.keep_rejected_answers`."""

    @cached_property
    def sources(self) -> list[str]:
        return short_names(list(dict.fromkeys(source for source, _ in self.origin_files)))

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"the conversations": self.file.header.fingerprint}

    def provenance(self, batch: Batch, rows: Iterable[int]) -> list[list[Provenance]]:
        def traced(origin: int) -> Provenance:
            row, file = divmod(origin, len(self.origin_files))
            _, path = self.origin_files[file]
            return Provenance(self.sources[self._source_of[file]], path, row)

        return [list(map(traced, batch.origins[row])) for row in rows]

    def batches(
        self, start: Position, size: int, rank: int = 0, ranks: int = 1
    ) -> Generator[Batch, None, None]:
        after = start

        def read(_: int) -> Batch:
            nonlocal after
            first = after.samples
            own = own_samples(first, size, rank, ranks)
            if self.mixture:
                drawn, taken = self.mixture.draw(after, size, self.seed)
                numbers = [self.mixture.row(*drawn[n - first], self.seed) for n in own]
            else:
                numbers, taken = list(map(self._pooled_row, own)), ()
            after = Position(first + size, taken=taken)
            rows = list(map(self.file.row, numbers))
            header = self.file.header
            batch = padded(rows, header.made_with["seq_len"], after, header.has_pairs)
            sources = [self._source_of[row.origins % len(self.origin_files)] for row in rows]
            by_token = [x[ids] for x, ids in zip(sources, batch["document_ids"], strict=True)]
            origins = [row.origins.tolist() for row in rows]
            return replace(batch, sources=np.stack(by_token), origins=origins)

        return read_ahead(read)

    def tokens_left(self, epochs: float, position: Position, trained: int) -> float:
        # By the position, as conversations that were replaced count from their start.
        header = self.file.header
        return (epochs * self._epoch_rows - position.samples) * header.made_with["seq_len"]

    def metrics(self, position: Position, total: Callable[[Any], Any]) -> dict[str, float]:
        header = self.file.header
        epochs = self.mixture.epochs(position) if self.mixture else []
        return {
            **{f"data/{x}/epochs": round(n, 6) for x, n in zip(self.sources, epochs, strict=False)},
            "data/epochs": round(position.samples / self._epoch_rows, 6),
            "data/padding_efficiency": round(header.efficiency, 6),
            "data/truncated_conversations": header.truncated,
            "data/dropped_conversations": header.dropped,
            "data/bad_records": header.bad,
        }

    def save(self, position: Position) -> dict[str, Any]:
        return {
            "version": POSITION_VERSION,
            "samples": position.samples,
            "conversations": self.file.header.fingerprint,
            "seed": self.seed,
            **(self.mixture.saved(position) if self.mixture else {}),
        }

    def restore(self, saved: dict[str, Any]) -> tuple[Position, list[str]]:
        if "conversations" not in saved:
            raise UserError("It was not training on conversations, and the config has [sft].")
        if self.seed != saved["seed"]:
            raise UserError(f"sft.seed is {self.seed}, but was {saved['seed']}.")
        # Several sources are read in one order if they are pooled, and in another if mixed.
        has_same_order = ("taken" in saved) == bool(self.mixture) or len(self.sources) == 1
        if saved["conversations"] == self.file.header.fingerprint and has_same_order:
            taken = self.mixture.taken_in(saved) if self.mixture else ()
            return Position(saved["samples"], taken=taken), []
        changed = "The conversations, or the way in which they are packed or mixed, have changed"
        if not self.may_restart:
            raise UserError(f"{changed}. dataset.restart_changed_sources = true starts them anew.")
        return Position(), [f"{changed}, and they are read from their start."]

    def settings(self) -> dict[str, Any]:
        return {"keep_rejected_answers": self.keeps_rejected}

    def summary(self, tokens: int) -> list[str]:
        return [
            f"{self._epochs(tokens):,.2f} epochs to come, of {self.file.header}",
            *self._shares(tokens),
        ]

    def _shares(self, tokens: int) -> list[str]:
        rows = tokens / self.file.header.made_with["seq_len"]
        return self.mixture.lines(self.sources, rows) if self.mixture else []

    @property
    def _epoch_rows(self) -> int:
        return self.mixture.epoch_rows if self.mixture else self.file.header.rows

    def _epochs(self, tokens: int) -> float:
        return tokens / (self._epoch_rows * self.file.header.made_with["seq_len"])

    def inspect(self, tokens: int, warn: Callable[[str], None]) -> Iterator[str]:
        header = self.file.header
        yield f"That is {self._epochs(tokens):,.2f} epochs of {header}."
        yield from self._shares(tokens)

    def decoded(self, sample: Mapping[str, list[int]]) -> dict[str, Any]:
        """Returns a sample's text without its padding, and the parts that are trained on.

        Pairs also get those parts side by side.
        """
        ids = sample["input_ids"][: sum(each != PADDING for each in sample["document_ids"])]
        shown = {"text": self.tokenizer.decode(ids), "trained": self._trained(sample["labels"])}
        if SIDE_IDS not in sample:
            return shown
        labels, side_ids = np.array(sample["labels"]), np.array(sample[SIDE_IDS])
        sides = [self._trained(labels[side_ids == n].tolist()) for n in range(side_ids.max() + 1)]
        pairs = zip(sides[::2], sides[1::2], strict=True)
        return shown | {"pairs": [dict(zip(SIDES, pair, strict=True)) for pair in pairs]}

    def _trained(self, labels: list[int]) -> list[str]:
        runs = groupby(labels, key=lambda label: label != IGNORED)
        return [self.tokenizer.decode(list(run)) for is_target, run in runs if is_target]

    @cached_property
    def _source_of(self) -> Ids:
        """Returns the number of each file's source."""
        numbers: dict[str, int] = {}
        return np.array(
            [numbers.setdefault(x, len(numbers)) for x, _ in self.origin_files], np.int32
        )

    def _pooled_row(self, sample: int) -> int:
        return shuffled_row(sample, self.file.header.rows, self.seed)


@dataclass(frozen=True)
class HeldOutChats:
    """Is a `HeldOut` of packed conversations."""

    name: str
    rows: list[PackedRow]
    labels: int
    """Of pairs, this counts only the chosen side's."""
    text_bytes: int
    """This is the size of those labels in UTF-8."""
    is_complete: bool
    seq_len: int
    has_pairs: bool

    @classmethod
    def of(cls, name: str, file: PackedFile, tokenizer: Tokenizer, most: int) -> "HeldOutChats":
        """Takes all sequences, or a fair draw of `most` tokens, padding included."""
        total, seq_len = file.header.rows, file.header.made_with["seq_len"]
        rows = [file.row(shuffled(n, total, 0)) for n in range(min(total, most // seq_len or 1))]
        has_pairs = file.header.has_pairs
        scored = [x.trained & (x.side_ids % 2 == 0) if has_pairs else x.trained for x in rows]
        targets = [row.input_ids[own].tolist() for row, own in zip(rows, scored, strict=True)]
        size = sum(len(tokenizer.decode(ids).encode()) for ids in targets)
        return cls(
            name,
            rows,
            labels=sum(map(len, targets)),
            text_bytes=size,
            is_complete=len(rows) == total,
            seq_len=seq_len,
            has_pairs=has_pairs,
        )

    def sequences(self) -> int:
        return len(self.rows)

    def batch(self, rows: range) -> Batch:
        chosen = (self.rows[n] if n < len(self.rows) else None for n in rows)
        return padded(chosen, self.seq_len, Position(), self.has_pairs)


def padded(
    rows: Iterable[PackedRow | None], seq_len: int, after: Position, has_pairs: bool
) -> Batch:
    """Makes a batch of those rows, with a sequence of padding alone for each None.

    Positions restart at each conversation. Those of padding are 0, so that it sees only itself.
    """
    rows = list(rows)
    ids, labels, positions, documents, sides = (
        np.full((len(rows), seq_len), value, np.int64)
        for value in (0, IGNORED, 0, PADDING, PADDING)
    )
    for number, row in enumerate(rows):
        if row is not None:
            end = len(row.input_ids)
            starts = row.lengths.cumsum() - row.lengths
            ids[number, :end] = row.input_ids
            labels[number, : end - 1] = np.where(row.trained, row.input_ids, IGNORED)[1:]
            positions[number, :end] = np.arange(end) - starts.repeat(row.lengths)
            documents[number, :end] = np.arange(len(starts)).repeat(row.lengths)
            if has_pairs:
                sides[number, :end] = row.side_ids
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
    arrays["document_ids"] = documents
    return Batch(arrays | {SIDE_IDS: sides} if has_pairs else arrays, after)
