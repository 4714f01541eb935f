"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next.

Its channels are ordered by key head: a query, a key, and the values of the heads that share them.
So any run of key heads is a run of rows in each weight, which is what tensor parallelism splits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.attention import Mask
from maester.kernels.delta_rule import CHUNK, continue_delta_rule, delta_rule
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import Linear, SharedInput, residual_std, saved_input
from maester.models.layers.norm import Norm
from maester.models.layers.recurrence import Recurrence, Tensors

_LENGTH_EPS = 1e-6


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The convolution sees this many tokens."""

    @property
    def group(self) -> int:
        """Returns how many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def sections(self) -> tuple[int, int, int]:
        """Returns the widths of a key head's query, key and values."""
        return self.key_dim, self.key_dim, self.group * self.value_dim


class DeltaRule(Recurrence):
    """Convolves the queries, keys and values over a few tokens, and runs the gated delta rule."""

    def __init__(self, sizes: DeltaSizes):
        earlier_tokens = sizes.taps - 1, sum(sizes.sections)
        memory = sizes.group, sizes.key_dim, sizes.value_dim
        super().__init__(sizes.key_heads, earlier_tokens, memory)
        self.sizes = sizes
        self.kernel: Callable[..., Tensor] = delta_rule

    def use_kernel(self, kernel: Callable[..., Tensor]) -> None:
        """Trains with that kernel, which takes the arguments of `delta_rule`."""
        self.kernel = kernel

    def scan(
        self, inputs: Tensors, weights: Tensors, positions: Tensor, state: Tensors
    ) -> tuple[Tensor, Tensors]:
        """Returns (batch, length, key_heads, group, value_dim), and the state.

        The inputs are the channels, (batch, length, key_heads, channels), and then `log_decay` and
        `beta`, (batch, length, key_heads, group). The one weight is (key_heads, channels, taps).
        """
        x, log_decay, beta = inputs
        sizes, length = self.sizes, x.size(1)
        if state:
            padded = torch.cat([state[0].transpose(1, 2).to(x.dtype), x], 1)
        else:
            padded = F.pad(x, (0, 0, 0, 0, sizes.taps - 1, 0))
        q, k, v = F.silu(_convolve(padded, weights[0], positions)).split(sizes.sections, -1)
        q, k = _unit_length(q) * sizes.key_dim**-0.5, _unit_length(k)
        v = v.unflatten(-1, (sizes.group, -1)).flatten(2, 3)
        log_decay = log_decay.masked_fill(positions[..., None, None] == 0, -math.inf)
        arguments = (
            *(each.to(x.dtype) for each in (q, k, v)),
            log_decay.flatten(2),
            beta.flatten(2),
        )
        if state:
            result, memory = continue_delta_rule(*arguments, state[1].flatten(1, 2))
            state = padded[:, length:].transpose(1, 2), memory.view(state[1].shape)
        else:
            result = self.kernel(*arguments)
        return result.unflatten(2, (-1, sizes.group)), state

    def flops(self, keys: float) -> float:
        """Counts three products with the state for each value head, whatever a kernel does."""
        sizes = self.sizes
        convolution = 2 * sizes.taps * sizes.key_heads * sum(sizes.sections)
        return convolution + 3 * 2 * sizes.value_heads * sizes.key_dim * sizes.value_dim

    def footprint(self, work: Workload) -> Footprint:
        """A context rank has all tokens of some heads, which is as much as without its peers."""
        sizes = self.sizes
        heads = sizes.value_heads / work.tensor
        channels = sizes.key_heads / work.tensor * sum(sizes.sections)
        results = heads * sizes.value_dim
        state = sizes.key_dim * sizes.value_dim / CHUNK  # A kernel has one for each chunk.
        widths = sizes.key_dim + sizes.value_dim
        if "delta_rule" in work.plain_kernels:
            inverses, working = 0.0, 4 * heads * (9 * widths + 2 * state + 11 * CHUNK)
        else:
            inverses = heads * CHUNK * work.itemsize
            working = work.itemsize * heads * (4 * widths + 2 * state)
        # The activation and the lengths of q and k also save their float32 inputs.
        per_channel = 2 * work.itemsize + 8
        others = 1 - 1 / work.ranks["context"]
        # Selective checkpointing keeps the kernel's results, and all that context ranks trade.
        traded = (channels + results) * work.itemsize if others else 0
        return Footprint(
            saved=channels * per_channel + inverses,
            saved_selectively=results * work.itemsize + inverses + traded,
            temporary=working,
            sent={"context": traded * others},
        )


def _convolve(padded: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """Convolves each channel with its taps, in float32 and within each document.

    `padded` is (batch, taps - 1 + length, heads, channels), and begins with the earlier tokens.
    """
    count, length = taps.size(-1), positions.size(1)
    total = padded[:, count - 1 :] * taps[..., -1].float()
    for tap in range(count - 1):
        is_seen = positions[..., None, None] >= count - 1 - tap
        total = total + torch.where(
            is_seen, padded[:, tap : tap + length] * taps[..., tap].float(), 0
        )
    return total


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS)


class GatedDeltaNet(SharedInput):
    """Projects to the delta rule's inputs, runs it, gates its normed results, and projects back."""

    projections: tuple[str, ...] = ("in_proj_qkv", "in_proj_z")

    def __init__(self, model: Architecture, sizes: DeltaSizes):
        super().__init__()
        self.dim, self.sizes = model.dim, sizes
        self.hf_names = {"conv_taps": "conv1d.weight"}
        self.delta_rule = DeltaRule(sizes)
        self.add_input_projections()
        # The taps are no matrix that Muon could orthogonalize, so they are kept in one dimension.
        channels = sizes.key_heads * sum(sizes.sections)
        stored: dict[str, Any] = {
            "hf_shape": (channels, 1, sizes.taps),
            "hf_sections": tuple(width * sizes.taps for width in sizes.sections),
        }
        std = (3 * sizes.taps) ** -0.5
        self.declare("conv_taps", (channels * sizes.taps,), "vector", "colwise", std=std, **stored)
        # Fresh heads forget over about 1 to 400 tokens.
        heads = (sizes.value_heads,)
        self.declare("A_log", heads, "vector", "colwise", mean=math.log(6), std=0.7)
        self.declare("dt_bias", heads, "vector", "colwise", mean=math.log(0.01), std=1.3)
        self.norm = Norm(model, sizes.value_dim, has_fixed_width=True)
        values = sizes.value_heads * sizes.value_dim
        self.out_proj = Linear(values, model.dim, "rowwise", std=residual_std(model))

    def add_input_projections(self) -> None:
        """The two gates' matrices are too narrow for float8, NF4 or LoRA to gain anything."""
        sizes = self.sizes
        channels = sizes.key_heads * sum(sizes.sections)
        self.in_proj_qkv = Linear(self.dim, channels, "colwise", hf_sections=sizes.sections)
        self.in_proj_z = Linear(self.dim, sizes.value_heads * sizes.value_dim, "colwise")
        self.in_proj_b = Linear(self.dim, sizes.value_heads, "colwise", role="matrix")
        self.in_proj_a = Linear(self.dim, sizes.value_heads, "colwise", role="matrix")

    def inputs_of(self, x: Tensor) -> list[Tensor]:
        """Returns the channels, the output's gate, and the logits of beta and of the time step.

        Each is (batch, length, key_heads, its width).
        """
        parts = *self.project(x), self.in_proj_b(x), self.in_proj_a(x)
        key_heads = parts[-1].size(-1) // self.sizes.group
        return [each.unflatten(-1, (key_heads, -1)) for each in parts]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Tensor:
        """Takes and returns (batch, length, dim)."""
        channels, gate, beta, step = self.inputs_of(x)
        rate, bias = (
            self.value(each).float().view(step.shape[2:]) for each in ("A_log", "dt_bias")
        )
        log_decay = -rate.exp() * F.softplus(step.float() + bias)
        taps = self.value("conv_taps").view(*channels.shape[2:], -1)
        result = self.delta_rule(mask, [channels, log_decay, beta.float().sigmoid()], [taps])
        gated = self.norm(result).flatten(3) * F.silu(gate.float())
        return self.out_proj(gated.flatten(2).to(x.dtype))

    def footprint(self, work: Workload) -> Footprint:
        sizes = self.sizes
        channels = sizes.key_heads / work.tensor * sum(sizes.sections)
        results = sizes.value_heads / work.tensor * sizes.value_dim
        projections = [getattr(self, name) for name in self.projections]
        gating = work.itemsize + (0 if work.is_compiled else 8)
        per_result = self.norm.saved_input(work) + gating + saved_input(work, self.out_proj)
        own = Footprint(
            saved=self.dim * saved_input(work, *projections) + results * per_result,
            saved_selectively=channels * work.matmul_itemsize,
            temporary=2 * (channels + results + self.dim) * work.matmul_itemsize,
        )
        return combined([own, self.delta_rule.footprint(work)])


class FusedGatedDeltaNet(GatedDeltaNet):
    """Has two input projections in place of four, as Qwen3-Next does."""

    projections = ("in_proj_qkvz",)

    def add_input_projections(self) -> None:
        sizes = self.sizes
        outputs = sizes.key_heads * (sum(sizes.sections) + sizes.sections[-1])
        self.in_proj_qkvz = Linear(self.dim, outputs, "colwise")
        self.in_proj_ba = Linear(self.dim, 2 * sizes.value_heads, "colwise", role="matrix")

    def inputs_of(self, x: Tensor) -> list[Tensor]:
        widths = sum(self.sizes.sections), self.sizes.sections[-1]
        wide = self.in_proj_qkvz(x).unflatten(-1, (-1, sum(widths)))
        narrow = self.in_proj_ba(x).unflatten(-1, (wide.size(2), -1))
        return [*wide.split(widths, -1), *narrow.chunk(2, -1)]
