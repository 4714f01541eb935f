"""Writing and reading a flat dictionary of tensors with DCP, in any layout."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from maester.errors import SharedError, first_line
from maester.parallel.shards import local, own_part


def write_tensors(values: dict[str, Any], folder: Path, group: dist.ProcessGroup) -> None:
    with _explained(f"Cannot write the checkpoint {folder}", "Earlier checkpoints are untouched."):
        dcp.save(_located(values), checkpoint_id=folder, process_group=group)


def read_tensors(values: dict[str, Any], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Fill the tensors in `values`, and replace what is no tensor. Without a group, alone."""
    located = _located(values)
    fix = "If it is damaged, move it away to use the one before."
    with _explained(f"Cannot read the checkpoint {folder}", fix), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(located, checkpoint_id=folder, process_group=group, no_dist=group is None)
    values.update({key: value for key, value in located.items() if not isinstance(value, Tensor)})


@contextmanager
def _explained(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # No `Exception`. Every rank gets it.
        cause, _ = next(iter(error.failures.values()))
        raise SharedError(f"{what}: {first_line(cause).rstrip('.')}. {advice}") from None


def _located(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _Part(value) if isinstance(value, DTensor) else value for key, value in values.items()
    }


class _Part(Tensor):
    """Tells DCP where a rank's part lies. In torch 2.13 a DTensor misplaces it when tensor
    parallelism and FSDP2 both split a dimension unevenly."""

    part: Tensor
    place: ChunkStorageMetadata

    def __new__(cls, whole: DTensor) -> "_Part":
        part = local(whole).detach()
        self: Any = Tensor._make_wrapper_subclass(
            cls, whole.shape, dtype=part.dtype, device=part.device
        )
        offsets = torch.Size(each.start for each in own_part(whole))
        self.part, self.place = part, ChunkStorageMetadata(offsets, part.shape)
        return self

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        # An empty part shares its offsets with a real one, and could be written in its place.
        if not self.part.numel():
            return []
        data = TensorWriteData(
            self.place, TensorProperties.create_from_tensor(self.part), self.shape
        )
        return [
            WriteItem(
                MetadataIndex(name, self.place.offsets), WriteItemType.SHARD, tensor_data=data
            )
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [self.place] if self.part.numel() else []

    def __get_tensor_shard__(self, _: MetadataIndex) -> Tensor:
        return self.part
