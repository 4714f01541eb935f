"""The ranks as a grid of pp x dp_replicate x dp_shard x cp x tp, with tp innermost."""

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
    """Holds this rank's device mesh for each kind of parallelism."""

    dims: ParallelDims
    device: torch.device
    weights: DeviceMesh
    """FSDP2 shards over this: (dp_shard x cp), or with HSDP (dp_replicate, dp_shard x cp)."""
    context: DeviceMesh
    tensor: DeviceMesh
    expert_weights: DeviceMesh
    """FSDP2 shards the experts over this. It is `weights` with the expert ranks divided out."""
    experts: DeviceMesh
    """With expert parallelism, this splits the experts before FSDP2 does: (ep), or (ep, tp)."""
    data_rank: int
    """Ranks with the same data rank get the same samples."""
    pipeline: DeviceMesh | None
    stage: DeviceMesh | None
    """In a pipeline, these are the ranks that have the same blocks as this one."""

    @property
    def pipeline_rank(self) -> int:
        return self.pipeline.get_local_rank() if self.pipeline else 0

    @staticmethod
    def build(dims: ParallelDims, device: torch.device, offloads: bool = False) -> "Mesh":
        """Returns the mesh of that layout, and makes its process groups unless they exist.

        If the job `offloads` its weights, their groups also get gloo, as an optimizer may need
        collectives on the host. gloo takes a socket for each other rank, so no other job on GPUs
        has it.
        """
        backend = backend_with_host(device) if offloads else None
        return _mesh(dims, device, backend, dist.group.WORLD)

    def set_timeout(self, seconds: int) -> None:
        """Sets how long the collectives of a step wait for the other ranks. NCCL sets up a new
        communicator through the store, and so under the store's timeout."""
        default_store().set_timeout(timedelta(seconds=seconds))
        meshes = [each for each in vars(self).values() if isinstance(each, DeviceMesh)]
        for group in [None, *(group for mesh in meshes for group in mesh.get_all_groups())]:
            set_group_timeout(seconds, group)


@cache
@without_gloo_greetings()
def _mesh(dims: ParallelDims, device: torch.device, backend: str | None, world: object) -> Mesh:
    """Makes each mesh once for a `world`, which serves only as a key of the cache.

    Groups live as long as the world, and hold memory on a GPU. So a job's stages share them.
    """
    shard = dims.dp_shard * dims.cp
    grid = _grid(device, backend, dims, replicate=dims.dp_replicate, shard=shard, tensor=dims.tp)
    weights = grid["replicate", "shard"] if dims.dp_replicate > 1 else grid["shard"]
    inputs = _grid(device, None, dims, data=dims.dp, context=dims.cp, same=dims.tp)
    if dims.ep > 1:
        expert_weights, experts = _expert_meshes(dims, device, backend)
    else:
        expert_weights, experts = weights, grid["tensor"]
    pipeline = stage = None
    if dims.pp > 1:
        pipeline = grid["pipeline"]
        stage = _grid(device, None, dims, stage=dims.ranks_per_stage)["stage"]
    return Mesh(
        dims=dims,
        device=device,
        weights=weights,
        context=inputs["context"],
        tensor=grid["tensor"],
        expert_weights=expert_weights,
        experts=experts,
        data_rank=inputs.get_local_rank("data"),
        pipeline=pipeline,
        stage=stage,
    )


def group_count(dims: ParallelDims) -> int:
    """Counts a rank's process groups: one for each dimension of each grid that `_mesh` makes."""
    dimensions = {"weights": 3, "inputs": 3}
    if dims.ep > 1:
        dimensions["experts"] = 4
    if dims.pp == 1:
        return sum(dimensions.values())
    dimensions["stage"] = 1
    return sum(dimensions.values()) + len(dimensions)  # Each grid also has the pipeline's.


def _grid(
    device: torch.device, backend: str | None, dims: ParallelDims, **sizes: int
) -> DeviceMesh:
    """Arranges all ranks in a grid of those named sizes, with the pipeline outermost if any."""
    if dims.pp > 1:
        sizes = {"pipeline": dims.pp} | sizes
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
    """Returns `Mesh.expert_weights` and `Mesh.experts`.

    Expert ranks are neighbours, so that tokens travel no further than they must.
    """
    shard = dims.dp_shard * dims.cp // dims.ep
    grid = _grid(
        device,
        backend,
        dims,
        replicate=dims.dp_replicate,
        shard=shard,
        expert=dims.ep,
        tensor=dims.tp,
    )
    weights = grid["replicate", "shard"] if dims.dp_replicate > 1 else grid["shard"]
    experts = grid["expert", "tensor"] if dims.tp > 1 else grid["expert"]
    return weights, experts
