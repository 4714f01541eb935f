"""Packed conversations as a Parquet file, with a row for each sequence."""

import json
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from maester.data.formats.base import Ids, reading
from maester.errors import UserError
from maester.files import pop_format_version, replacing, writing
from maester.launcher import node_name

FORMAT_VERSION = 4
"""Version 4 adds files of pairs."""
GROUP_TOKENS = 2**15
"""A sequence is read with its whole row group, so those are small."""
_KEY = b"maester"
_COLUMNS = {
    "input_ids": pa.int32(),
    "trained": pa.bool_(),
    "lengths": pa.int32(),
    "origins": pa.int64(),
}
_COLUMNS_OF_PAIRS = _COLUMNS | {"rejected": pa.bool_()}


def version_for(has_pairs: bool) -> int:
    """Returns the version to write. Conversations keep theirs, and with it their cached files."""
    return FORMAT_VERSION if has_pairs else 3


class PackedRow(NamedTuple):
    """Holds a sequence without its padding."""

    input_ids: Ids
    trained: NDArray[np.bool_]
    """This says of each token whether it is a target."""
    lengths: Ids
    """These are the lengths of its conversations."""
    origins: Ids
    """Each conversation has its record's number times `len(header.places)`, plus its file's."""
    rejected: NDArray[np.bool_] | None = None
    """In a file of pairs, this says of each conversation whether it is of the rejected side. A
    pair's conversations follow each other, and the chosen ones come first."""

    @property
    def side_ids(self) -> Ids:
        """Returns each token's side: 2n if it is of the chosen side of the row's pair n, and 2n + 1
        if it is of the rejected one."""
        assert self.rejected is not None
        return np.diff(self.rejected, prepend=False).cumsum().repeat(self.lengths)


@dataclass(frozen=True)
class Header:
    """Describes a packed file, in whose metadata it is stored under these names."""

    made_with: dict[str, Any]
    """These settings decided the rows."""
    fingerprint: str
    """This is a digest of the rows."""
    rows: int
    conversations: int
    """This counts each sample of a conversation that has several, and a pair once."""
    tokens: int
    trained_tokens: int
    highest_id: int
    truncated: int
    dropped: int
    bad: int
    warnings: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Nothing reads these keys of the records."""
    files: list[Any] = field(default_factory=list)
    """These are the path and digest of each file that was packed."""
    places: list[Any] = field(default_factory=list)
    """These are the source and path of each file, even an empty one. An older header has none."""
    stop_tokens: list[int] | None = None
    """These ids end the answers that are trained on. Versions 1 and 2 do not say."""
    split: int = 0
    """So many conversations have several samples."""
    sources: list[Any] = field(default_factory=list)
    """If no row mixes sources, these are each source's rows and tokens, in the rows' order."""
    format_version: int = FORMAT_VERSION

    @property
    def has_pairs(self) -> bool:
        return "pairs" in self.made_with

    @property
    def unit(self) -> str:
        return "pair" if self.has_pairs else "conversation"

    @property
    def efficiency(self) -> float:
        """Returns the share of the sequences that is not padding."""
        return self.tokens / (self.rows * self.made_with["seq_len"])

    def __str__(self) -> str:
        counted = "sample" if self.split and not self.has_pairs else self.unit
        text = (
            f"{self.conversations:,} {counted}s in "
            f"{self.rows:,} sequences, which are {self.efficiency:.1%} full. "
            f"{self.trained_tokens:,} of {self.tokens:,} tokens are trained on"
        )
        if self.split:
            text += (
                f". The chat template rewrites earlier turns, so {self.split:,} of the "
                f"{self.unit}s give several samples{' a side' if self.has_pairs else ''}"
            )
        return text + (f". Keys that are not used: {', '.join(self.unused)}" if self.unused else "")

    def losses(self) -> list[str]:
        """Returns a sentence for each kind of conversation that is not there whole."""
        kinds = {
            "longer than seq_len, and cut there": self.truncated,
            "longer than seq_len, and left out": self.dropped,
            "bad, and skipped": self.bad,
        }
        counted = [f"{n:,} {self.unit}(s) are {what}." for what, n in kinds.items() if n]
        return counted + self.warnings


def write_packed(path: Path, header: Header, groups: Iterable[dict[str, tuple[Any, Ids]]]) -> None:
    """Writes a packed file. For each column, a group has its rows' values and their offsets."""
    content = json.dumps(asdict(header))
    kinds = _COLUMNS_OF_PAIRS if header.has_pairs else _COLUMNS
    schema = pa.schema({name: pa.list_(kind) for name, kind in kinds.items()}, {_KEY: content})
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with (
        writing(path),
        replacing(path, side_by_side=True) as partial,
        pq.ParquetWriter(partial, schema, **options) as writer,
    ):
        for group in groups:
            columns = (group[name] for name in kinds)
            lists = [pa.ListArray.from_arrays(offsets, values) for values, offsets in columns]
            table = pa.table(lists, schema=schema)
            writer.write_table(table, max(1, GROUP_TOKENS // header.made_with["seq_len"]))


class PackedFile:
    """Reads any row of a packed file."""

    _one_reader = threading.Lock()
    """pyarrow crashes if two threads read one `ParquetFile`, as a closed stream's and the next."""

    def __init__(self, path: Path):
        self.path = path
        with reading(str(path)):
            stored = (self._file.schema_arrow.metadata or {}).get(_KEY)
        if stored is None:
            raise UserError(f"{path} was not written by `maester data pack`.")
        content = json.loads(stored)
        pop_format_version(dict(content), FORMAT_VERSION, path)
        self.header = Header(**content)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the open file, which each rank opens itself."""
        return {"path": self.path, "header": self.header}

    def row(self, number: int) -> PackedRow:
        with self._one_reader, reading(str(self.path)):
            group = int(self._starts.searchsorted(number, side="right")) - 1
            table = self._file.read_row_group(group, use_threads=False)
        in_group = number - int(self._starts[group])
        columns = {
            name: table[name][in_group].values.to_numpy(zero_copy_only=False)
            for name in _COLUMNS_OF_PAIRS
            if name in table.schema.names
        }
        if not self.header.places:  # An older file has no origins, so its own rows stand for them.
            columns["origins"] = np.full(len(columns["lengths"]), number)
        return PackedRow(**columns)

    @cached_property
    def _file(self) -> Any:
        return pq.ParquetFile(self.path, page_checksum_verification=True)

    @cached_property
    def _starts(self) -> Ids:
        """Returns each row group's first row, once it has checked that this is the job's file."""
        if PackedFile(self.path).header.fingerprint != self.header.fingerprint:
            raise UserError(f"On {node_name()}, {self.path} is not the file that the job opened.")
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return np.cumsum([0, *(group.num_rows for group in groups)])
