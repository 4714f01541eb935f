"""The MLP that turns a speech encoder's features into a language model's input vectors."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from maester.config.speech import SpeechSettings
from maester.models.layers.base import Layer
from maester.models.layers.linear import Linear


class SpeechAdapter(Layer):
    def __init__(self, settings: SpeechSettings, dim: int):
        super().__init__()
        assert settings.encoder_dim
        inputs = settings.downsample * settings.encoder_dim
        hidden = settings.adapter_dim
        added: dict[str, Any] = {"bias": True, "role": "matrix", "is_added": True}
        self.up_proj = Linear(inputs, hidden, std=inputs**-0.5, **added)
        # With this spread, its vectors start about as large as a model's embeddings.
        self.down_proj = Linear(hidden, dim, std=0.1 * hidden**-0.5, **added)

    def forward(self, features: Tensor) -> Tensor:
        """Maps (batch, vectors, downsample x encoder_dim) to (batch, vectors, dim)."""
        return self.down_proj(F.gelu(self.up_proj(features)))
