"""Gathering weights in float8, which halves FSDP2's largest traffic."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from maester.config.settings import ParallelSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.kernels.float8 import Float8Matmul
from maester.models.decoder import Decoder
from maester.models.layers.base import declared
from maester.models.layers.linear import Linear
from maester.parallel.shards import local
from maester.torch_compat import foreach_norm, is_gathered_in_float8, set_float8_scale


def gathers_in_float8(model: Decoder, settings: ParallelSettings, dims: ParallelDims) -> bool:
    """Rows' scales differ between forward and backward. Offloaded weights would lose theirs on
    the way, and gloo cannot gather a block of nothing but float8."""
    wanted = settings.enable_float8 and settings.enable_float8_all_gather
    able = settings.float8_recipe == "tensorwise" and model.norm.has_gain
    is_adapted = any(each.spec.is_added for each in declared(model).values())
    plain = not (settings.enable_cpu_offload or is_adapted)
    return wanted and able and plain and dims.dp_shard * dims.cp > 1


def mark_weights(model: Decoder, dims: ParallelDims) -> None:
    """Between tensor parallelism and FSDP2. A weight that would be padded stays as it is."""
    for layer in model.modules():
        if not (isinstance(layer, Linear) and isinstance(layer.matmul, Float8Matmul)):
            continue
        weight: Tensor = layer.weight.detach()
        is_copied = isinstance(weight, DTensor) and weight.placements[0].is_replicate()
        if is_copied or len(local(weight)) % (dims.dp_shard * dims.cp):
            continue
        marked = layer.matmul.for_all_gather(local(weight))
        if isinstance(weight, DTensor):
            marked = DTensor.from_local(marked, weight.device_mesh, weight.placements)
        layer.weight = nn.Parameter(marked, layer.weight.requires_grad)


def agree_on_scales(model: Decoder, mesh: Mesh) -> None:
    """Before each forward pass, in one collective, where each weight would make its own.

    torchao's function for this finds only its own linear layers, and does not round to powers of
    two, without which the layout would show in the result.
    """
    layers = [each for each in model.modules() if isinstance(each, Linear)]
    marked = [x for x in layers if is_gathered_in_float8(x.weight)]
    if not marked:
        return
    weights, matmul = [each.weight for each in marked], marked[0].matmul
    assert isinstance(matmul, Float8Matmul)
    group = mesh.stage.get_group() if mesh.stage else None

    @torch.no_grad()
    def before_forward(*_: object) -> None:
        largest = torch.stack(foreach_norm([local(each) for each in weights], math.inf))
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        for weight, scale in zip(weights, matmul.scales(largest), strict=True):
            set_float8_scale(weight, scale)

    model.register_forward_pre_hook(before_forward, prepend=True)
