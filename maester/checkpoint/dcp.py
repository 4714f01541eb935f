"""DCP's index: written for other programs, and read where a checkpoint has no other."""

import pickle
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from maester.checkpoint.index import Chunk, IndexedChunks
from maester.files import write_bytes
from maester.parallel.shards import Part
from maester.torch_compat import CHECKPOINT_INDEX_GLOBALS, checkpoint_extent, require_private_apis

require_private_apis("checkpoints")  # Commands that only read a checkpoint resolve no job.

DCP_INDEX_FILE = ".metadata"


def write_dcp_index(folder: Path) -> None:
    """Writes DCP's index from ours. Its time and memory grow with the ranks times the tensors."""
    stored = IndexedChunks(folder)
    metadata = Metadata({}, storage_data={})
    for name, (shape, dtype) in stored.tensors.items():
        whole = tuple(slice(0, size) for size in shape)
        chunks = []
        for chunk in stored.overlapping(name, whole):
            offsets = torch.Size(each.start for each in chunk.part)
            sizes = torch.Size(each.stop - each.start for each in chunk.part)
            chunks.append(ChunkStorageMetadata(offsets, sizes))
            extent = checkpoint_extent(chunk.file, chunk.start, chunk.length)
            metadata.storage_data[MetadataIndex(name, offsets)] = extent
        described = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), chunks)
        metadata.state_dict_metadata[name] = described
    write_bytes(folder / DCP_INDEX_FILE, pickle.dumps(metadata))


class DcpChunks:
    """Finds a checkpoint's chunks by DCP's index, as `IndexedChunks` does by ours.

    That index is a pickle, which DCP itself would load without a check.
    """

    def __init__(self, folder: Path):
        with (folder / DCP_INDEX_FILE).open("rb") as file:
            metadata = _Unpickler(file).load()
        self._described = metadata.state_dict_metadata
        self._extents = metadata.storage_data
        if not all(isinstance(each, TensorStorageMetadata) for each in self._described.values()):
            raise pickle.UnpicklingError(".metadata lists values that are not tensors")
        for extent in self._extents.values():
            if len(PurePosixPath(extent.relative_path).parts) != 1 or extent.transform_descriptors:
                raise pickle.UnpicklingError(".metadata refers to something outside the folder")
        self.tensors = {
            name: (tuple(described.size), described.properties.dtype)
            for name, described in self._described.items()
        }

    def overlapping(self, name: str, wanted: Part) -> Iterator[Chunk]:
        for chunk in self._described[name].chunks:
            bounds = zip(chunk.offsets, chunk.sizes, strict=True)
            part = tuple(slice(offset, offset + size) for offset, size in bounds)
            if _overlap(part, wanted):
                extent = self._extents[MetadataIndex(name, chunk.offsets)]
                yield Chunk(part, extent.relative_path, extent.offset, extent.length)


def _overlap(first: Part, second: Part) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


class _Unpickler(pickle.Unpickler):
    """Builds only the classes that DCP's index is made of, so that a file can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in CHECKPOINT_INDEX_GLOBALS.get(module, ())):
            raise pickle.UnpicklingError(
                f".metadata asks for {module}.{name}, which is not allowed"
            )
        return super().find_class(module, name)
