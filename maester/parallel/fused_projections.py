"""Which projections of one input share a matmul, and how their weights come to lie side by side."""

import torch

from maester.config.settings import StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.hardware.abilities import abilities_of
from maester.kernels import fused_matmul
from maester.kernels.matmul import matmul, upcast
from maester.models.decoder import Decoder
from maester.models.layers.attention import Attention
from maester.models.layers.base import modules_of
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import GroupedLinear, Linear, SharedInput
from maester.models.layers.moe import Experts
from maester.models.transforms.kernels import can_fuse_gate
from maester.parallel.activation_checkpointing import checkpointing_of
from maester.parallel.fsdp import needs_fsdp
from maester.torch_compat import gather_side_by_side


def fuse_projections(model: Decoder, mesh: Mesh, settings: StepSettings) -> None:
    """Makes the projections of one input, such as q, k and v, share a matmul.

    This comes after FSDP2. They stay apart where fusing would copy more bytes than it saves.
    """
    precision = getattr(torch, settings.mixed_precision_param)
    is_upcast = upcast(torch.empty(0, dtype=precision, device=mesh.device)).dtype != precision
    if is_upcast or not abilities_of(mesh.device).tuned_kernels:
        return
    # Compiled code can join the weights in the same copy that casts them.
    is_cast = (
        settings.compile and precision != torch.float32 and not needs_fsdp(settings, mesh.dims)
    )
    modes = checkpointing_of(settings, len(model.blocks))
    for block, mode in zip(model.blocks, modes, strict=True):
        if mode == "op":  # It keeps every second matmul, and would keep much more of fused ones.
            continue
        for experts in modules_of(block, Experts):
            if _gains_by_joining(experts, mesh.dims, settings):
                experts.use_joined_matmul()
        for layer in modules_of(block, SharedInput):
            names = _fusable(layer, settings)
            if not names:
                continue
            linears = [getattr(layer, name) for name in names]
            if settings.enable_async_tensor_parallel:  # It only finds torch's own matmul.
                kernel = fused_matmul.matmul_with_recomputed_copy
            elif is_cast:
                kernel = fused_matmul.matmul_with_copy
            elif any(each.specs["weight"].shares_heads(mesh.dims.tp) for each in linears):
                continue
            elif gather_side_by_side(block, linears, precision, mesh.device):
                kernel = fused_matmul.matmul_in_place
            else:
                continue
            layer.use_fused_matmul(names, kernel)
            if isinstance(layer, FeedForward) and can_fuse_gate(layer, settings, mesh.device):
                layer.use_fused_gate()


def _fusable(layer: SharedInput, settings: StepSettings) -> tuple[str, ...]:
    """Returns the names of the layer's projections that can share a matmul, if any."""
    names = layer.projections
    if isinstance(layer, Attention) and settings.context_parallel_degree > 1:
        names = names[1:]  # The queries' matmul runs while the keys and values travel.
    if isinstance(layer, FeedForward) and settings.enable_liger:
        return ()  # Its gate would copy the two halves.
    linears = [getattr(layer, name) for name in names]
    are_plain = all(type(each) is Linear and each.matmul is matmul for each in linears)
    if len(names) < 2 or not are_plain:
        return ()
    are_trained_alike = len({each.weight.requires_grad for each in linears}) == 1
    return names if are_trained_alike else ()


def _gains_by_joining(experts: Experts, dims: ParallelDims, settings: StepSettings) -> bool:
    """Says whether the experts' gate and `up_proj` can share a matmul, and move fewer bytes so.

    Apart, backward adds their two gradients of the input, which is three passes over the rows.
    Joined, each of forward and backward reads and writes both stacks.
    """
    stacks = experts.gate_proj, experts.up_proj
    are_plain = all(type(each) is GroupedLinear and each.weight.requires_grad for each in stacks)
    if not are_plain or settings.enable_float8 or "grouped_matmul" in settings.plain_kernels:
        return False
    spec = experts.gate_proj.specs["weight"]
    tokens = settings.microbatch_size * settings.seq_len / dims.cp
    rows_of_an_expert = tokens * dims.ep * spec.active_share
    return 3 * rows_of_an_expert > 4 * 2 * spec.shape_on_rank(dims.tp)[1]
