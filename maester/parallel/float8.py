"""Gathering weights in float8, which halves FSDP2's largest traffic."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from maester.config.settings import ParallelSettings
from maester.distributed.activity import waiting
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.kernels.float8 import Float8Matmul
from maester.models.decoder import Decoder
from maester.models.layers.base import declared
from maester.models.layers.linear import Linear
from maester.parallel.shards import local
from maester.torch_compat import foreach_norm, is_gathered_in_float8, set_float8_scale


def gathers_in_float8(model: Decoder, settings: ParallelSettings, dims: ParallelDims) -> bool:
    """Says whether FSDP2 all-gathers the weights in float8."""
    has_lora = any(each.spec.is_added for each in declared(model).values())
    return (
        settings.enable_float8
        and settings.enable_float8_all_gather
        and dims.dp_shard * dims.cp > 1
        # Scales by row differ between the forward and the backward pass.
        and settings.float8_recipe == "tensorwise"
        # gloo cannot gather a block that has nothing but float8.
        and model.norm.has_gain
        # An offloaded weight would lose its scale on the way.
        and not settings.enable_cpu_offload
        and not has_lora
    )


def mark_weights(model: Decoder, dims: ParallelDims) -> None:
    """Wraps the weights of float8 layers, so that FSDP2 gathers them in float8.

    This comes after tensor parallelism and before FSDP2. A weight that the tensor ranks replicate,
    or that FSDP2 would pad, stays as it is.
    """
    for layer in model.modules():
        if not (isinstance(layer, Linear) and isinstance(layer.matmul, Float8Matmul)):
            continue
        weight: Tensor = layer.weight.detach()
        is_replicated = isinstance(weight, DTensor) and weight.placements[0].is_replicate()
        if is_replicated or len(local(weight)) % (dims.dp_shard * dims.cp):
            continue
        marked = layer.matmul.for_all_gather(local(weight))
        if isinstance(weight, DTensor):
            marked = DTensor.from_local(marked, weight.device_mesh, weight.placements)
        layer.weight = nn.Parameter(marked, layer.weight.requires_grad)


def agree_on_scales(model: Decoder, mesh: Mesh) -> None:
    """Makes the ranks compute all weights' float8 scales before each forward pass.

    That takes one all-reduce, where each weight would otherwise make its own. torchao's function
    for this finds only its own linear layers, and does not round to powers of two, without which
    the layout would show in the result.
    """
    layers = [each for each in model.modules() if isinstance(each, Linear)]
    marked = [layer for layer in layers if is_gathered_in_float8(layer.weight)]
    if not marked:
        return
    weights = [layer.weight for layer in marked]
    matmul = marked[0].matmul
    assert isinstance(matmul, Float8Matmul)
    group = mesh.stage.get_group() if mesh.stage else None

    @torch.no_grad()
    def before_forward(*_: object) -> None:
        largest = torch.stack(foreach_norm([local(each) for each in weights], math.inf))
        with waiting():
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        for weight, scale in zip(weights, matmul.scales(largest), strict=True):
            set_float8_scale(weight, scale)

    model.register_forward_pre_hook(before_forward, prepend=True)
