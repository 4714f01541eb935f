"""The Dataset seam: batches as named arrays, a position to save, and what the data holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from maester.data.copies import DataFile
from maester.data.tokenizer import Tokenizer

POSITION_VERSION = 3
"""A saved position has this version. `checkpoint/migrations.py` brings older ones up to it."""


@dataclass(frozen=True)
class Position:
    """Says how far a job has got in its data."""

    samples: int = 0
    """All ranks together have taken this many."""
    cursors: dict[tuple[int, int], Any] = field(default_factory=dict)
    """Text has a cursor for each source and lane. A rank has only those of its own lanes."""
    retired: list[dict[str, Any]] = field(default_factory=list)
    """These are the saved positions in sources that have left the config, for their return."""
    steps: int = 0
    """This counts the global batches, if the dataset needs that."""
    taken: tuple[int, ...] = ()
    """All ranks together have taken so many rows of each source, if conversations are mixed."""

    @classmethod
    def merged(cls, positions: list["Position"]) -> "Position":
        """Returns the job's position, given each rank's."""
        cursors = {key: cursor for each in positions for key, cursor in each.cursors.items()}
        return replace(positions[0], cursors=cursors)

    def shares(self, ranks: int) -> list["Position"]:
        """Returns each data-parallel rank's position. Rank r has the lanes r mod `ranks`."""
        shares = [
            replace(self, cursors={}, retired=[] if rank else self.retired) for rank in range(ranks)
        ]
        for (source, lane), cursor in self.cursors.items():
            shares[lane % ranks].cursors[source, lane] = cursor
        return shares


@dataclass(frozen=True)
class Batch:
    """Holds a rank's sequences of one step."""

    arrays: Mapping[str, NDArray[Any]]
    """Each has the shape (sequences, seq_len, ...), except `INPUT_FEATURES`. All datasets give
    `input_ids`, `position_ids`, `labels`, which are the targets at those positions, and
    `document_ids`, which are negative in padding. Pairs also give `SIDE_IDS`."""
    after: Position
    """A job that has trained on this batch goes on from here."""
    sources: NDArray[Any] | None = None
    """In a training batch, this has each label's source as an index into `Dataset.sources`."""
    origins: Sequence[Sequence[int]] = ()
    """These numbers let the dataset find each sequence's documents again."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.arrays[name]

    @property
    def document_starts(self) -> NDArray[Any]:
        """Returns True at each document's first token. A run of padding counts as one document."""
        starts = self["position_ids"] == 0
        is_padding = self["document_ids"] < 0
        starts[:, 1:] &= ~(is_padding[:, 1:] & is_padding[:, :-1])
        return starts


class Provenance(NamedTuple):
    source: str
    file: str
    row: int
    """This is the number of the document's record in the file, from 0."""


class Batches(Protocol):
    def __iter__(self) -> Iterator[Batch]: ...
    def __next__(self) -> Batch: ...
    def close(self) -> None: ...


class Dataset(Protocol):
    """Supplies what a job trains on. Rank 0 opens it, and sends it to the others."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def files(self) -> list[DataFile]:
        """Returns the files that the job trains on."""

    @property
    def sources(self) -> list[str]:
        """Returns the names that the sources have in metrics."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """Returns digests of the data by name. They change whenever the data does."""

    def provenance(self, batch: Batch, rows: Iterable[int]) -> list[list[Provenance]]:
        """Says where the documents of those sequences come from. It may have to scan files."""

    def batches(self, start: Position, size: int, rank: int = 0, ranks: int = 1) -> Batches:
        """Streams a rank's share of global batches of `size` sequences. Close it after use."""

    def save(self, position: Position) -> dict[str, Any]:
        """Returns the position as a checkpoint stores it, with what identifies the data."""

    def restore(self, saved: dict[str, Any]) -> tuple[Position, list[str]]:
        """Returns a saved position and warnings. Refuses data in which it means something else."""

    def tokens_left(self, epochs: float, position: Position, trained: int) -> float:
        """Returns the tokens until that many epochs are over, after `trained` tokens so far."""

    def metrics(self, position: Position, total: Callable[[Any], Any]) -> dict[str, float]:
        """Says what the job has read. `total` sums a table over the data-parallel ranks."""

    def settings(self) -> dict[str, Any]:
        """Returns the values in `[dataset]` that it has decided, which a resume must keep."""

    def summary(self, tokens: int) -> list[str]:
        """Returns lines for the start of the log of a job that has that many `tokens` to come."""

    def inspect(self, tokens: int, warn: Callable[[str], None]) -> Iterator[str]:
        """Yields lines about the data, and how often a run of that many `tokens` will read it."""

    def decoded(self, sample: Mapping[str, list[int]]) -> dict[str, Any]:
        """Returns a sample's text, for people to read."""


class HeldOut(Protocol):
    """Supplies a validation source. Its samples do not depend on the seed, batch or layout."""

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> int:
        """Returns how many labels its sequences have in all."""

    @property
    def text_bytes(self) -> int:
        """Returns the size of the scored text in UTF-8, for bits per byte."""

    @property
    def is_complete(self) -> bool:
        """Tells whether it is all of the source, and not a draw from it."""

    def sequences(self) -> int: ...

    def batch(self, rows: range) -> Batch:
        """Returns those sequences. Any beyond the end have no labels."""


def own_samples(first: int, count: int, rank: int, ranks: int) -> range:
    """Returns the numbers of a rank's samples, in a step of `count` samples from the `first`."""
    return range(first + (rank - first) % ranks, first + count, ranks)
