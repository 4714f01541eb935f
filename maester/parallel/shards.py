"""Which part of a distributed tensor a rank holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from maester.models.layers.base import chunk
from maester.torch_compat import local_values

Part = tuple[slice, ...]
"""A part of a tensor is given by a start and a stop in each dimension."""
Reader = Callable[[str, tuple[int, ...], Part], Tensor]
"""Takes a parameter's name, its unsharded shape and a part, and returns that part's values."""


class MeshSplit(NamedTuple):
    """Says what one dimension of a mesh does to a tensor."""

    mesh_dim: int
    dim: int | None
    """This dimension of the tensor is split. It is None where the ranks hold copies."""


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of the tensor, which shares its memory."""
    return local_values(tensor) if isinstance(tensor, DTensor) else tensor


def compute_device(tensor: Tensor) -> torch.device:
    """Returns the device of the tensor's mesh, which is a GPU even if the tensor is offloaded."""
    if isinstance(tensor, DTensor):
        return torch.device(tensor.device_mesh.device_type)
    return tensor.device


def cuts(tensor: Tensor) -> list[MeshSplit]:
    """Lists what each mesh dimension does to the tensor, in the order in which it was split."""
    if not isinstance(tensor, DTensor):
        return []
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("A partial DTensor has no parts.")
    found = [
        MeshSplit(mesh_dim, getattr(placement, "dim", None))
        for mesh_dim, placement in enumerate(tensor.placements)
    ]
    # A strided shard is FSDP2's split of what tensor parallelism, further right, has split already.
    strided = any(hasattr(placement, "split_factor") for placement in tensor.placements)
    return found[::-1] if strided else found


def own_part(tensor: Tensor, splits: Sequence[MeshSplit] | None = None) -> Part:
    """Returns where this rank's part lies in the unsharded tensor.

    If `splits` are given, it is the part after only those.
    """
    part = [slice(0, size) for size in tensor.shape]
    for mesh_dim, dim in cuts(tensor) if splits is None else splits:
        if dim is not None:
            assert isinstance(tensor, DTensor)
            mesh = tensor.device_mesh
            start, stop = part[dim].start, part[dim].stop
            piece = chunk(stop - start, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim))
            part[dim] = slice(start + piece.start, start + piece.stop)
    return tuple(part)


def piece_count(tensor: Tensor) -> int:
    """Counts the different parts into which the tensor is split. Copies do not count."""
    count = 1
    for mesh_dim, dim in cuts(tensor):
        assert isinstance(tensor, DTensor)
        if dim is not None:
            count *= tensor.device_mesh.size(mesh_dim)
    return count


@torch.no_grad()
def fill(parameters: Mapping[str, Tensor], read: Reader) -> None:
    """Gives every parameter its values. A rank reads only its own parts."""
    for name, parameter in parameters.items():
        if local(parameter).numel():
            local(parameter).copy_(read(name, tuple(parameter.shape), own_part(parameter)))
