"""Other kernels for a decoder's layers. Its parameters stay as they are, and so do checkpoints."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maester.config.architecture import NormType
from maester.config.settings import ParallelSettings
from maester.kernels import backends, liger
from maester.kernels.attention import FLASH_WIDEST_HEAD, Mask
from maester.models.decoder import Decoder, MakeMask
from maester.models.layers.attention import DotProduct
from maester.models.layers.base import modules_of
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import GroupedLinear
from maester.models.layers.norm import Norm
from maester.models.transforms.float8 import use_float8


def choose_kernels(model: Decoder, settings: ParallelSettings, device: torch.device) -> None:
    fused = settings.enable_liger or model.architecture.norm_type == "fused_rmsnorm"
    if "norm" in (plain := settings.plain_kernels):
        _use_rmsnorm(model, "compiled_rmsnorm")
    elif fused and not liger.obstacle(device):
        _use_rmsnorm(model, "fused_rmsnorm")
    backend = settings.attention_backend
    backends.activate(backend)
    model.use_masks(lambda make: partial(make, plain="attention" in plain, backend=backend))
    if without := blocks_without_flash(model):
        kinds = {bool(block.window) for block in without}

        def without_starts(
            make: MakeMask, positions: Tensor, window: int, *args: Any, **more: Any
        ) -> Mask:
            more |= {"starts": None} if bool(window) in kinds else {}
            return make(positions, window, *args, **more)

        model.use_masks(lambda make: partial(without_starts, make))
    if "grouped_matmul" in plain:
        for grouped in modules_of(model, GroupedLinear):
            grouped.use_plain_kernel()
    if settings.enable_liger and "gate" not in plain:
        gates = {x: partial(liger.gated, is_silu=x == "silu") for x in ("silu", "gelu_tanh")}
        for layer in modules_of(model, FeedForward):
            layer.use_gate(gates[layer.activation])
    if settings.enable_float8:
        use_float8(model, settings, device)


def blocks_without_flash(model: Decoder) -> list[Block]:
    """Those whose heads flash attention cannot take."""
    widths = {x: [y.head_dim for y in modules_of(x, DotProduct)] for x in model.blocks}
    return [x for x in widths if any(n % 8 or n > FLASH_WIDEST_HEAD for n in widths[x])]


def _use_rmsnorm(model: Decoder, kind: NormType) -> None:
    for norm in modules_of(model, Norm) if model.architecture.has_rmsnorm else []:
        norm.use_kernel(kind)
