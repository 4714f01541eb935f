"""Which rank's file has which part of each tensor.

DCP's own index has an entry for each tensor on each rank: millions, with 4,096 ranks. Here the
tensors that are split alike share one table, and each rank's file ends with its own offsets.
"""

import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from maester.files import pop_format_version
from maester.parallel.shards import Part

INDEX_FILE = "index.safetensors"
FORMAT_VERSION = 1
EXTENT = struct.Struct("<QQ")
"""This packs a part's offset in its file, and its bytes. A file ends with one for each tensor."""

_SHARED_ELEMENTS = 2**16
"""Ranks with copies of a part this large take turns at writing it. Else the first writes all."""


def shard_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


class Kind(NamedTuple):
    """Describes tensors of one shape and type that are split alike over the ranks."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str


class Chunk(NamedTuple):
    """Describes a stored part of a tensor, and where `torch.save` has put it."""

    part: Part
    file: str
    start: int
    length: int


@dataclass(frozen=True)
class Index:
    kinds: list[Kind]
    parts: list[NDArray[np.int64]]
    """For each kind, this has the start and stop of its parts, as (parts, dimensions, 2)."""
    ranks: list[NDArray[np.int64]]
    """For each kind, these ranks take turns at writing each part, as (parts, copies)."""

    @classmethod
    def of(cls, held: dict[Kind, NDArray[np.int64]]) -> "Index":
        """Builds the index from what all ranks hold of each kind.

        A row of `held` has a rank, and then the start and stop of its part in each dimension.
        """
        index = cls(sorted(held), [], [])
        for kind in index.kinds:
            # Sorting puts the ranks with copies of one part next to each other.
            rows = held[kind][np.lexsort(held[kind].T)]
            ranks, bounds = rows[:, 0], rows[:, 1:]
            is_new_part = np.ones(len(rows), bool)
            is_new_part[1:] = (bounds[1:] != bounds[:-1]).any(axis=1)
            firsts = np.flatnonzero(is_new_part)
            parts = bounds[firsts].reshape(len(firsts), len(kind.shape), 2)
            is_large = np.diff(parts).prod(axis=1).max(initial=0) >= _SHARED_ELEMENTS
            copies = np.diff(firsts, append=len(rows)).min() if is_large else 1
            index.parts.append(parts)
            index.ranks.append(ranks[firsts[:, None] + np.arange(copies)])
        return index

    @cached_property
    def names(self) -> dict[str, tuple[int, int]]:
        """Gives each tensor's own number, and the number of its kind."""
        pairs = ((name, n) for n, kind in enumerate(self.kinds) for name in kind.names)
        return {name: (number, kind_number) for number, (name, kind_number) in enumerate(pairs)}

    def writers(self, name: str) -> NDArray[np.int64]:
        """Returns the rank whose file has each of the tensor's parts."""
        number, kind_number = self.names[name]
        holders = self.ranks[kind_number]
        return holders[:, number % holders.shape[1]]

    def write(self, folder: Path) -> None:
        tables = {f"{n}.parts": each for n, each in enumerate(self.parts)}
        tables |= {f"{n}.ranks": each for n, each in enumerate(self.ranks)}
        tables = {name: np.ascontiguousarray(each) for name, each in tables.items()}
        header = json.dumps({"format_version": FORMAT_VERSION, "kinds": self.kinds})
        (folder / INDEX_FILE).write_bytes(save(tables, {"maester": header}))

    @classmethod
    def read(cls, folder: Path) -> "Index":
        with safe_open(folder / INDEX_FILE, "numpy") as file:
            header = json.loads(file.metadata()["maester"])
            pop_format_version(header, FORMAT_VERSION, folder / INDEX_FILE)
            kinds = [
                Kind(tuple(names), tuple(shape), dtype) for names, shape, dtype in header["kinds"]
            ]
            parts = [file.get_tensor(f"{n}.parts") for n in range(len(kinds))]
            ranks = [file.get_tensor(f"{n}.ranks") for n in range(len(kinds))]
        return cls(kinds, parts, ranks)


class IndexedChunks:
    """Finds a checkpoint's chunks by its `Index`."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._index = Index.read(folder)
        self.tensors = {
            name: (kind.shape, getattr(torch, kind.dtype))
            for kind in self._index.kinds
            for name in kind.names
        }

    def overlapping(self, name: str, wanted: Part) -> Iterator[Chunk]:
        """Yields the tensor's stored chunks that have any of the wanted part."""
        index = self._index
        number, kind_number = index.names[name]
        parts = index.parts[kind_number]
        starts, stops = parts.transpose(2, 0, 1)
        overlaps = (starts < [x.stop for x in wanted]) & (stops > [x.start for x in wanted])
        for part_number in np.flatnonzero(overlaps.all(axis=1)):
            file = shard_file(index.writers(name)[part_number])
            with (self._folder / file).open("rb", buffering=0) as stream:
                stream.seek((number - len(index.names)) * EXTENT.size, os.SEEK_END)
                offset, length = EXTENT.unpack(stream.read(EXTENT.size))
            part = tuple(slice(start, stop) for start, stop in parts[part_number].tolist())
            yield Chunk(part, file, offset, length)
