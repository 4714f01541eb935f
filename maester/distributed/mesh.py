"""The ranks as a grid of pipeline x replicate x shard x context x tensor. The last is inmost."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from maester.distributed.dims import ParallelDims
from maester.hardware.device import backend_with_host, group_device
from maester.torch_compat import default_store, set_group_timeout, without_gloo_greetings


@dataclass(frozen=True)
class Mesh:
    dims: ParallelDims
    device: torch.device
    weights: DeviceMesh
    """FSDP2's: (shard x context), or (replicate, shard x context)."""
    context: DeviceMesh
    tensor: DeviceMesh
    expert_weights: DeviceMesh
    """FSDP2's for the experts: the same as `weights`, less the expert ranks."""
    experts: DeviceMesh
    """What splits the experts before that, if there are expert ranks: those, and tensor ranks."""
    data_rank: int
    """Ranks with the same one get the same samples."""
    pipeline: DeviceMesh | None
    stage: DeviceMesh | None
    """The ranks that have the same blocks. Without a pipeline those are all."""

    @property
    def pipeline_rank(self) -> int:
        return self.pipeline.get_local_rank() if self.pipeline else 0

    @staticmethod
    def build(dims: ParallelDims, device: torch.device, offloads: bool = False) -> "Mesh":
        """An optimizer may need collectives on offloaded weights. gloo, which runs those, takes a
        socket for each other rank, so no other job on GPUs has it."""
        return _mesh(
            dims, device, backend_with_host(device) if offloads else None, dist.group.WORLD
        )

    def set_timeout(self, seconds: int) -> None:
        """Sets how long the collectives of a step wait for the other ranks. NCCL sets up a new
        communicator through the store, and so under the store's timeout."""
        default_store().set_timeout(timedelta(seconds=seconds))
        meshes = [each for each in vars(self).values() if isinstance(each, DeviceMesh)]
        for group in [None, *(group for mesh in meshes for group in mesh.get_all_groups())]:
            set_group_timeout(seconds, group)


@cache  # Groups live as long as the world's, and a GPU's hold memory. So stages share them.
@without_gloo_greetings()
def _mesh(dims: ParallelDims, device: torch.device, backend: str | None, world: object) -> Mesh:
    shard = dims.dp_shard * dims.cp
    grid = _grid(device, backend, dims, replicate=dims.dp_replicate, shard=shard, tensor=dims.tp)
    weights = grid["replicate", "shard"] if dims.dp_replicate > 1 else grid["shard"]
    inputs = _grid(device, None, dims, data=dims.dp, context=dims.cp, same=dims.tp)
    data_rank = inputs.get_local_rank("data")
    of_experts = _expert_meshes(dims, device, backend) if dims.ep > 1 else (weights, grid["tensor"])
    pipeline = grid["pipeline"] if dims.pp > 1 else None
    stage = _grid(device, None, dims, stage=dims.ranks_per_stage)["stage"] if pipeline else None
    inner = weights, inputs["context"], grid["tensor"], *of_experts
    return Mesh(dims, device, *inner, data_rank, pipeline, stage)


def group_count(dims: ParallelDims) -> int:
    """Counts a rank's groups: one for each dimension of each of the mesh's grids."""
    grids = [3, 3, *([4] if dims.ep > 1 else [])]
    if dims.pp > 1:
        return sum(dimensions + 1 for dimensions in [*grids, 1])
    return sum(grids)


def _grid(
    device: torch.device, backend: str | None, dims: ParallelDims, **sizes: int
) -> DeviceMesh:
    sizes = {"pipeline": dims.pp} | sizes if dims.pp > 1 else sizes
    backends: Any = dict.fromkeys(sizes, backend) if backend else None
    return init_device_mesh(
        group_device(device).type,
        tuple(sizes.values()),
        mesh_dim_names=tuple(sizes),
        backend_override=backends,
    )


def _expert_meshes(
    dims: ParallelDims, device: torch.device, backend: str | None
) -> tuple[DeviceMesh, DeviceMesh]:
    """Expert ranks are neighbours, so that tokens travel no further than they must."""
    left = dims.dp_shard * dims.cp // dims.ep
    shape = (dims.dp_replicate, left, dims.ep, dims.tp)
    names = ("replicate", "shard", "expert", "tensor")
    grid = _grid(device, backend, dims, **dict(zip(names, shape, strict=True)))
    return grid[names[int(dims.dp_replicate == 1) : 2]], grid[names[2 : 3 + (dims.tp > 1)]]
