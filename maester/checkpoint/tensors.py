"""Writing and reading a flat dictionary of tensors, in any layout.

Each rank has a file of its own parts, as DCP would write it.
"""

import io
import math
import os
import pickle
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from maester.checkpoint.dcp import DcpChunks
from maester.checkpoint.index import EXTENT, INDEX_FILE, Index, IndexedChunks, Kind, shard_file
from maester.checkpoint.manifest import Checksum, Entries
from maester.distributed.world import World
from maester.errors import UserError, first_line
from maester.files import writing
from maester.hardware.device import host_buffer, wait_for_device
from maester.parallel.shards import Part, cuts, local, own_part

_Held = dict[Kind, NDArray[np.int64]]
"""This has a row for each rank that holds a part of that kind, as `Index.of` takes them."""


class Shard(NamedTuple):
    """Holds a rank's part of a tensor."""

    values: Tensor
    part: Part
    shape: tuple[int, ...]
    """This is the shape of the whole tensor."""
    layout: Hashable
    """Tensors of one shape that have equal layouts are split alike on all ranks."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Shard":
        layout = getattr(tensor, "device_mesh", None), *cuts(tensor)
        return cls(local(tensor).detach(), own_part(tensor), tuple(tensor.shape), layout)


def parts_of(tensors: Mapping[str, Tensor]) -> dict[str, Shard]:
    return {name: Shard.of(tensor) for name, tensor in tensors.items()}


class HostCopy:
    """Copies a rank's parts to the host, where training cannot change them while they are saved.

    Each copy overwrites the one before it.
    """

    def __init__(self, device: torch.device):
        self._device = device
        self._buffers: dict[str, Tensor] = {}

    def take(self, tensors: Mapping[str, Tensor]) -> dict[str, Shard]:
        shards = parts_of(tensors)
        for name, shard in shards.items():
            values = shard.values
            if name not in self._buffers or self._buffers[name].shape != values.shape:
                self._buffers[name] = host_buffer(values)
            self._buffers[name].copy_(values, non_blocking=True)
        wait_for_device(self._device)
        return {name: each._replace(values=self._buffers[name]) for name, each in shards.items()}


def agree_on_index(shards: dict[str, Shard], world: World) -> Index:
    """Collects which parts each rank holds, and returns the same index on all ranks."""

    def joined(ours: _Held, theirs: _Held) -> _Held:
        both = {x: np.concatenate([ours[x], theirs[x]]) for x in ours.keys() & theirs.keys()}
        return ours | theirs | both

    held = world.tree.reduce(held_by(world.rank, shards), joined)
    return world.from_rank0(lambda: Index.of(held))


def held_by(rank: int, shards: dict[str, Shard]) -> _Held:
    """Groups a rank's shards into kinds, and describes its part of each for `Index.of`."""
    alike: dict[Hashable, list[str]] = {}
    for name, shard in sorted(shards.items()):
        alike.setdefault((shard.shape, shard.values.dtype, shard.layout), []).append(name)
    held = {}
    for names in alike.values():
        shard = shards[names[0]]
        kind = Kind(tuple(names), shard.shape, str(shard.values.dtype).removeprefix("torch."))
        bounds = [bound for each in shard.part for bound in (each.start, each.stop)]
        rows = np.array([[rank, *bounds]])
        held[kind] = rows if shard.values.numel() else rows[:0]
    return held


def write_parts(shards: dict[str, Shard], index: Index, folder: Path, rank: int) -> Entries:
    """Writes the parts that the index assigns to the rank. Returns its file's manifest entry."""
    path = folder / shard_file(rank)
    extents = []
    with writing(path), _Stream(path) as stream:
        for name in index.names:
            start = stream.tell()
            if rank in index.writers(name):
                stream.save(shards[name].values.cpu())
            extents.append(EXTENT.pack(start, stream.tell() - start))
        stream.write(b"".join(extents))
        stream.flush()
        os.fsync(stream.fileno())
    return {path.name: stream.checksum.entry()}


class _Stream(io.BufferedWriter):
    """Writes a file, and takes its checksum on the way."""

    def __init__(self, path: Path):
        super().__init__(io.FileIO(path, "wb"))
        self.checksum = Checksum()
        self._failure: OSError | None = None

    def write(self, data: Any) -> int:
        self.checksum.add(data)
        try:
            return super().write(data)
        except OSError as error:
            self._failure = error
            raise

    def save(self, values: Tensor) -> None:
        # torch.save would write all the memory behind a view.
        is_view = values.untyped_storage().nbytes() != values.nbytes
        try:
            torch.save(values.clone() if is_view else values, self)
        except RuntimeError as error:  # torch.save turns a full disk into "unexpected pos".
            raise self._failure or error from None


class StoredTensors:
    """Reads a checkpoint's tensors in any layout, and runs no code from its files."""

    def __init__(self, folder: Path):
        self._folder = folder
        with self._explained():
            is_indexed = (folder / INDEX_FILE).exists()
            self._chunks = IndexedChunks(folder) if is_indexed else DcpChunks(folder)

    def __contains__(self, name: str) -> bool:
        return name in self._chunks.tensors

    def fill(self, shards: Mapping[str, Shard]) -> None:
        """Overwrites the shards' values. It reads only the chunks that overlap them."""
        with self._explained():
            for name, shard in shards.items():
                stored, _ = self._chunks.tensors.get(name, (None, None))
                if stored != shard.shape:
                    raise ValueError(f"{name} should have the shape {shard.shape}, not {stored}")
                if shard.values.numel():
                    self._fill(name, shard)

    def _fill(self, name: str, shard: Shard) -> None:
        filled = 0
        for chunk in self._chunks.overlapping(name, shard.part):
            with (self._folder / chunk.file).open("rb") as file:
                file.seek(chunk.start)
                values = torch.load(io.BytesIO(file.read(chunk.length)), "cpu", weights_only=True)
            values = values[_within(chunk.part, shard.part)]
            shard.values[_within(shard.part, chunk.part)].copy_(values)
            filled += math.prod(values.shape)
        if filled != shard.values.numel():
            raise ValueError(f"its index does not cover {name}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pickle.UnpicklingError, SafetensorError) as error:
            reason = first_line(error).rstrip(".")
            raise UserError(f"Cannot read the checkpoint {self._folder}: {reason}.") from None


def _within(own: Part, other: Part) -> Part:
    """Returns what the two parts share, counted from the start of the first."""
    return tuple(
        slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
        for a, b in zip(own, other, strict=True)
    )
