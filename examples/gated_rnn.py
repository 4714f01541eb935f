"""A plug-in that adds the family `gated_rnn`, in which every second block has a gated linear
recurrence in place of attention.

    maester train demo --plugins examples/gated_rnn.py --model-name gated_rnn --job-name rnn
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from maester import plugins
from maester.plugins import Architecture, Attention, Block, FeedForward, Layer, Linear, Recurrence


class MovingAverage(Recurrence):
    """Each channel keeps a share of its state, which the token chooses, and replaces the rest."""

    def scan(self, inputs, weights, positions, state):
        """The inputs and the result are (batch, length, heads, head_dim)."""
        (values, logits), (bias,) = inputs, weights
        kept = (logits.float() + bias).sigmoid()
        average = (1 - kept) * values
        kept = torch.where(positions[:, :, None, None] == 0, 0, kept)
        # After each round, a token has taken in twice as many of the tokens before it.
        for level in range((values.size(1) - 1).bit_length()):
            shift = (0, 0, 0, 0, 2**level, -(2**level))
            average = average + kept * F.pad(average, shift)
            kept = kept * F.pad(kept, shift, value=1.0)
        if state:
            average = average + kept * state[0][:, None]
        return average.to(values.dtype), [average[:, -1]]


class GatedRnn(Layer):
    def __init__(self, model: Architecture):
        super().__init__()
        self.head_dim = model.head_dim
        width = model.n_heads * model.head_dim
        self.value_proj = Linear(model.dim, width, "colwise")
        self.keep_proj = Linear(model.dim, width, "colwise")
        self.declare("keep_bias", (width,), "vector", "colwise", mean=2.0, std=1.0)
        self.average = MovingAverage(model.n_heads, (model.head_dim,))
        self.out_proj = Linear(width, model.dim, "rowwise")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask) -> Tensor:
        """Takes and returns (batch, length, dim)."""
        flat = self.value_proj(x), self.keep_proj(x), self.value("keep_bias")
        values, logits, bias = (each.unflatten(-1, (-1, self.head_dim)) for each in flat)
        return self.out_proj(self.average(mask, [values, logits], [bias]).flatten(2))


def block(model: Architecture, index: int) -> Block:
    return Block(model, Attention(model) if index % 2 else GatedRnn(model), FeedForward(model))


SIZES = {"dim": 128, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 384}
plugins.register_family("gated_rnn", plugins.Family(flavors={"debugmodel": SIZES}, block=block))
