"""Megatron's pairs: token ids in a `.bin` file, and their documents' bounds in an `.idx` file."""

import bisect
import struct
from typing import Any

import numpy as np

from maester.data.formats.arrays import mapped_bytes, prefetch_values, view_of
from maester.data.formats.base import Chunk, ChunkAddress, Ids, Reader, RowGroupInfo, Rules
from maester.errors import UserError
from maester.storage.paths import AnyPath, path_of

# The mark, version, type of the ids, number of sequences and number of document bounds.
_HEADER = struct.Struct("<9sQBQQ")
_MARK = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def index_places(path: str) -> list[AnyPath]:
    return [path_of(path).with_suffix(each) for each in (".IDX", ".idx")]


def index_of(path: str) -> AnyPath:
    upper, lower = index_places(path)
    return upper if upper.exists() else lower


class _Index:
    """Maps an `.idx` file without reading it. A document is one or more sequences."""

    def __init__(self, path: AnyPath):
        mapped = mapped_bytes(path)
        header = mapped[: _HEADER.size].tobytes() if len(mapped) >= _HEADER.size else b""
        mark, version, code, sequences, bounds = _HEADER.unpack(header or bytes(_HEADER.size))
        if (mark, version) != (_MARK, 1) or code not in _TYPES:
            raise UserError(f"{path} is not Megatron's index of a file of token ids.")
        if len(mapped) < _HEADER.size + 12 * sequences + 8 * bounds:
            raise UserError(f"{path} has been cut short, at {len(mapped):,} bytes. Copy it again.")
        self.dtype = np.dtype(_TYPES[code])
        lengths = view_of(mapped, "<i4", _HEADER.size, sequences)
        self._offsets = view_of(mapped, "<i8", _HEADER.size + 4 * sequences, sequences)
        self._firsts = view_of(mapped, "<i8", _HEADER.size + 12 * sequences, bounds)
        self.size = (
            int(self._offsets[-1]) + int(lengths[-1]) * self.dtype.itemsize if sequences else 0
        )

    def documents(self, start: int, stop: int) -> tuple[int, Ids]:
        """Returns the first number and the bounds of the documents that begin in those bytes."""
        # Not numpy's search, which would copy these arrays as they are not aligned.
        first, end = (
            self._document_from(bisect.bisect_left(self._offsets, byte)) for byte in (start, stop)
        )
        count = len(self._offsets)
        sequences = self._firsts[first : end + 1]
        if first < end == len(self._firsts):  # The last document was left open.
            sequences = np.append(sequences, count)
        inside = self._offsets[sequences.clip(max=count - 1)]
        return first, np.where(sequences < count, inside, self.size) // self.dtype.itemsize

    def _document_from(self, sequence: int) -> int:
        """Returns the first document that begins at that sequence or later."""
        # Most often each document is one sequence, and that saves the search.
        if self._firsts[max(0, sequence - 1) : sequence + 1].tolist() == [sequence - 1, sequence]:
            return sequence
        return bisect.bisect_left(self._firsts, sequence)


class MegatronReader(Reader):
    def __init__(self, rules: Rules):
        self._rules = rules

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        index = _Index(index_of(path))
        if size != index.size:
            raise UserError(
                f"{path} has {size:,} bytes, but its index describes {index.size:,}. It may have "
                "been cut short: copy both again."
            )
        return [RowGroupInfo(size, size)]

    def read(self, address: ChunkAddress) -> Chunk:
        chunk = Chunk(self._rules)
        all_ids, first, bounds = _documents_at(address)
        if len(bounds) > 1:
            ids = all_ids[bounds[0] : bounds[-1]]
            chunk.take_ids(
                ids.copy() if ids.nbytes <= self._rules.most_bytes else ids,  # To unmap the file.
                (bounds - bounds[0]).tolist(),
                range(first, first + len(bounds)),
                lambda row: f"{address.path}, document {row + 1}",
            )
        return chunk

    def prefetch(self, address: ChunkAddress) -> None:
        ids, _, bounds = _documents_at(address)
        if len(bounds) > 1:
            prefetch_values(ids, int(bounds[0]), int(bounds[-1]))


def _documents_at(address: ChunkAddress) -> tuple[Ids, int, Ids]:
    """Returns all of a file's ids, and the first number and the bounds of the slice's documents."""
    index = _Index(index_of(address.path))
    ids = view_of(mapped_bytes(path_of(address.path)), index.dtype)
    return ids, *index.documents(*address.share_of(index.size))


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def index_bytes(lengths: Ids, dtype: np.dtype[Any]) -> bytes:
    """Returns the `.idx` file for documents of those lengths, each as one sequence."""
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    offsets = (lengths.cumsum(dtype=np.int64) - lengths) * dtype.itemsize
    arrays = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    header = _HEADER.pack(_MARK, 1, code, len(lengths), len(lengths) + 1)
    return b"".join([header, *(array.tobytes() for array in arrays)])
