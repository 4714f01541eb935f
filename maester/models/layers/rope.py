"""Rotary position embeddings. Element i of a head pairs with i + half, as in transformers, so
weights need no permutation on their way in or out."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from maester.config.architecture import Architecture, RopeScaling
from maester.errors import UserError


@dataclass(frozen=True)
class Rope:
    head_dim: int
    """This many elements at the start of each head are rotated."""
    theta: float
    scaling: RopeScaling | None = None
    rotary_share: float = 1.0
    """Only this share of the pairs is rotated. The slower ones get a frequency of 0."""

    def table(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the float32 cosines and sines of the positions, which are (batch, length).

        Each result is (batch, length, 1, head_dim / 2).
        """
        angles = positions[:, :, None, None].float() * self._frequencies(positions.device)
        amplitude = self.scaling.amplitude if self.scaling else 1
        if amplitude != 1:
            return angles.cos() * amplitude, angles.sin() * amplitude
        return angles.cos(), angles.sin()

    def _frequencies(self, device: torch.device) -> Tensor:
        scaling = self.scaling
        even_indices = torch.arange(0, self.head_dim, 2, device=device)
        frequencies = 1.0 / self.theta ** (even_indices / self.head_dim)
        if self.rotary_share < 1:
            frequencies = frequencies * (even_indices < self.rotary_share * self.head_dim // 2 * 2)
        if scaling is None or scaling.rope_type == "default":
            return frequencies
        if scaling.rope_type == "linear":
            return frequencies / scaling.factor
        if scaling.rope_type == "llama3":
            turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        else:
            fast, slow = self._yarn_ramp(scaling)
            unscaled_share = 1 - ((even_indices / 2 - fast) / (slow - fast or 0.001)).clamp(0, 1)
        return torch.lerp(frequencies / scaling.factor, frequencies, unscaled_share)

    def _yarn_ramp(self, yarn: RopeScaling) -> tuple[float, float]:
        """Returns the pairs that make `beta_fast` and `beta_slow` turns in the original length."""
        fastest = yarn.original_max_position_embeddings / (2 * math.pi)
        fast, slow = (
            self.head_dim / 2 * math.log(fastest / turns) / (math.log(self.theta) or 1)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        return max(fast, 0), min(slow, self.head_dim - 1)


def partial_rope(model: Architecture) -> Rope:
    """Returns the RoPE that rotates the first `partial_rotary_factor` of each head."""
    rotary_dim = int(model.head_dim * model.partial_rotary_factor)
    if rotary_dim % 2 or not rotary_dim:
        raise UserError(
            "model.partial_rotary_factor x head_dim must be even and above 0, for RoPE."
        )
    return Rope(rotary_dim, model.rope_theta, model.rope_scaling)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to x, (batch, length, heads, head_dim), as far as the table is wide."""
    width = 2 * cos.size(-1)
    if width < x.size(-1):
        return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], -1)
    # The halves trade places by a flip, which unlike a concatenation fuses with what is around it.
    halves = x.float().unflatten(-1, (2, -1))
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    rotated = halves * cos[..., None, :] + halves.flip(-2) * (signs * sin[..., None, :])
    return rotated.flatten(-2).to(x.dtype)
