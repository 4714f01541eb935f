"""A plug-in that adds the family `short_conv`, in which most blocks mix their tokens with a short
gated convolution, and every third one with attention.

    maester train demo --plugins examples/short_conv.py --model-name short_conv --job-name conv
"""

import torch.nn.functional as F
from torch import Tensor

from maester import plugins
from maester.plugins import Architecture, Attention, Block, FeedForward, Layer, Linear


class ShortConv(Layer):
    """Tensor parallelism gives each rank some of the channels."""

    def __init__(self, model: Architecture):
        super().__init__()
        self.width = int(model.options["conv_width"])
        self.in_proj = Linear(model.dim, model.dim, "colwise", bias=True)
        self.gate_proj = Linear(model.dim, model.dim, "colwise")
        # The taps do not get more inputs when dim grows, so muP must leave them alone.
        shape = (model.dim, self.width)
        std = self.width**-0.5
        self.declare("taps", shape, "matrix", "colwise", std=std, has_fixed_width=True)
        # Linear adds this bias once, although every tensor rank runs it.
        self.out_proj = Linear(model.dim, model.dim, "rowwise", bias=True)

    def forward(self, x: Tensor, *rope_and_mask: object) -> Tensor:
        """Takes and returns (batch, length, dim)."""
        padded = F.pad(self.in_proj(x), (0, 0, self.width - 1, 0))
        windows = padded.unfold(1, self.width, 1)  # (batch, length, channels, width)
        mixed = (windows * self.value("taps")).sum(-1)
        return self.out_proj(F.silu(self.gate_proj(x)) * mixed)


def block(model: Architecture, index: int) -> Block:
    mixer = Attention(model) if index % 3 == 1 else ShortConv(model)
    return Block(model, mixer, FeedForward(model))


SIZES = {"dim": 128, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 384}
plugins.register_family(
    "short_conv",
    plugins.Family(flavors={"debugmodel": SIZES}, block=block, options={"conv_width": 3}),
)
