"""Rotary position embeddings. Element i of a head pairs with i + half, as in transformers, so
weights need no permutation on their way in or out."""

import math

import torch
from torch import Tensor

from maester.config.architecture import Architecture


def rope_table(model: Architecture, positions: Tensor, windowed: bool) -> tuple[Tensor, Tensor]:
    """Cosines and sines in float32, (batch, length, 1, head_dim / 2), of (batch, length)."""
    exponents = torch.arange(0, model.head_dim, 2, device=positions.device) / model.head_dim
    theta = model.rope_local_theta if windowed else model.rope_theta
    frequencies = 1.0 / theta**exponents
    scaling = model.rope_scaling
    if not windowed and scaling.rope_type == "linear":
        frequencies = frequencies / scaling.factor
    elif not windowed and scaling.rope_type == "llama3":
        turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    angles = positions[:, :, None, None].float() * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: (batch, length, heads, head_dim)."""
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)], dim=-1)
