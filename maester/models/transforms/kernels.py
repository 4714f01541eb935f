"""Other kernels for a decoder's layers. Its parameters stay as they are, and so do checkpoints."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maester.config.architecture import NormType
from maester.config.settings import ParallelSettings
from maester.hardware.compilers import has_triton
from maester.kernels import backends, fla, liger
from maester.kernels.attention import FLASH_WIDEST_HEAD, Mask
from maester.kernels.gate import GATES, WIDEST_FUSED
from maester.kernels.matmul import matmul
from maester.models.decoder import Decoder, MakeMask
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import modules_of
from maester.models.layers.block import Block
from maester.models.layers.deltanet import DeltaRule
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import GroupedLinear, Linear
from maester.models.layers.moe import Gate
from maester.models.layers.norm import Norm
from maester.models.transforms.float8 import use_float8
from maester.models.transforms.lora import LoraLinear, LoraStack


def choose_kernels(model: Decoder, settings: ParallelSettings, device: torch.device) -> None:
    """Gives each layer the kernel that the settings ask for, or the plain form if they name it."""
    plain = settings.plain_kernels
    wants_fused_norm = settings.enable_liger or model.architecture.norm_type == "fused_rmsnorm"
    if "norm" in plain:
        _use_rmsnorm(model, "compiled_rmsnorm")
    elif wants_fused_norm and not liger.obstacle(device):
        _use_rmsnorm(model, "fused_rmsnorm")

    backend = settings.attention_backend
    backends.activate(backend)
    model.use_masks(lambda make: partial(make, plain="attention" in plain, backend=backend))
    _avoid_flash_where_heads_do_not_fit(model)

    if "delta_rule" not in plain and not delta_rule_obstacle(model, settings, device):
        for rule in modules_of(model, DeltaRule):
            rule.use_kernel(fla.delta_rule)
    if "grouped_matmul" in plain:
        for grouped in modules_of(model, GroupedLinear):
            grouped.use_plain_kernel()
    if "router" in plain:
        for gate in modules_of(model, Gate):
            gate.use_plain_kernel()
    if "nf4" in plain:
        for module in model.modules():
            if isinstance(module, LoraLinear | LoraStack):
                module.use_plain_decoding()
    if settings.enable_liger and "gate" not in plain:
        # The blocks share these objects, so that they also share a compiled graph.
        gates = {
            "silu": partial(liger.gated, is_silu=True),
            "gelu_tanh": partial(liger.gated, is_silu=False),
        }
        for layer in modules_of(model, FeedForward):
            layer.use_gate(gates[layer.activation])
    if settings.enable_float8:
        use_float8(model, settings, device)


def delta_rule_obstacle(
    model: Decoder, settings: ParallelSettings, device: torch.device
) -> str | None:
    """Returns why the model's delta rules cannot take fla-core's kernels, if it has any."""
    widths = [rule.sizes.key_dim for rule in modules_of(model, DeltaRule)]
    dtype = getattr(torch, settings.mixed_precision_param)
    return fla.obstacle(device, dtype, max(widths)) if widths else None


def can_fuse_gate(layer: FeedForward, settings: ParallelSettings, device: torch.device) -> bool:
    """Says whether the layer gains by `gated_linear`, once its other two projections are fused."""
    down, projections = layer.down_proj, (layer.gate_proj, layer.up_proj, layer.down_proj)
    are_plain = all(
        type(x) is Linear and x.matmul is matmul and not x.has_bias for x in projections
    )
    return (
        type(layer) is FeedForward
        and are_plain
        and layer.gated is GATES[layer.activation]
        and down.weight.requires_grad
        and down.specs["weight"].shape[0] <= WIDEST_FUSED
        and settings.mixed_precision_param == "bfloat16"
        and not settings.enable_async_tensor_parallel  # It only finds torch's own matmul.
        and "gate" not in settings.plain_kernels
        and has_triton(device)
    )


def blocks_without_flash(model: Decoder) -> list[Block]:
    """Lists the blocks whose heads have a width that flash attention cannot take."""
    return [
        block
        for block in model.blocks
        if any(
            layer.head_dim % 8 or layer.head_dim > FLASH_WIDEST_HEAD
            for layer in modules_of(block, DotProduct)
        )
    ]


def _avoid_flash_where_heads_do_not_fit(model: Decoder) -> None:
    """Hides the documents' starts from those blocks' masks, which then take another kernel."""
    is_windowed = {bool(block.window) for block in blocks_without_flash(model)}
    if not is_windowed:
        return

    def without_starts(
        make: MakeMask, positions: Tensor, window: int, *args: Any, **options: Any
    ) -> Mask:
        if bool(window) in is_windowed:
            options["starts"] = None
        return make(positions, window, *args, **options)

    model.use_masks(lambda make: partial(without_starts, make))


def _use_rmsnorm(model: Decoder, kind: NormType) -> None:
    if model.architecture.has_rmsnorm:
        for norm in modules_of(model, Norm):
            norm.use_kernel(kind)
