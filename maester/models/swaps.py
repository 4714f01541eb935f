"""Other kernels for a plain decoder. Its parameters stay as they are, and so do its checkpoints."""

from functools import partial

from maester.kernels import liger
from maester.kernels.float8 import Float8Product
from maester.models.decoder import Decoder, FeedForward
from maester.models.layers import Linear, Norm
from maester.models.registry import family_of


def use_liger_norms(model: Decoder) -> None:
    for module in model.modules():
        if isinstance(module, Norm) and model.architecture.has_rmsnorm:
            module.kind = "fused_rmsnorm"


def use_liger_gates(model: Decoder) -> None:
    is_silu = family_of(model.architecture.model_name).activation == "silu"
    gated = partial(liger.gated, is_silu=is_silu)
    for module in model.modules():
        if isinstance(module, FeedForward):
            module.gated = gated


def use_float8(model: Decoder, product: Float8Product) -> None:
    """Not for the head, routers and adapters, which need their precision, nor for experts."""
    for name, module in model.named_modules():
        if isinstance(module, Linear) and name.endswith("_proj"):
            module.product = product
