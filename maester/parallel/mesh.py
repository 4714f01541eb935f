"""The ranks as a grid of replicate x shard x context x tensor, the last varying fastest."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from maester.parallel.degrees import Degrees


@dataclass(frozen=True)
class Mesh:
    degrees: Degrees
    device: torch.device
    weights: DeviceMesh
    """FSDP2's: (shard x context), or (replicate, shard x context)."""
    context: DeviceMesh
    tensor: DeviceMesh
    data_rank: int
    """Ranks with the same one get the same samples."""

    @classmethod
    def build(cls, degrees: Degrees, device: torch.device) -> "Mesh":
        shape = (degrees.replicate, degrees.shard * degrees.context, degrees.tensor)
        grid = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard", "tensor"))
        weights = grid["replicate", "shard"] if degrees.replicate > 1 else grid["shard"]
        shape = (degrees.data, degrees.context, degrees.tensor)
        inputs = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context", "same"))
        data_rank = inputs.get_local_rank("data")
        return cls(degrees, device, weights, inputs["context"], grid["tensor"], data_rank)

    def set_timeout(self, seconds: int) -> None:
        """How long the collectives of a step wait for the other ranks."""
        meshes = (self.weights, self.context, self.tensor)
        for group in [None, *(group for mesh in meshes for group in mesh.get_all_groups())]:
            # torch 2.13 has no public name for it.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)
