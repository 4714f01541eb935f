"""A feed-forward layer's gate, alone and together with the down projection."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]

WIDEST_FUSED = 2048
"""`gated_linear` saves five passes over the features, but trades cuBLAS's matmul for a slower one
in Triton. It pays for models up to about this `dim`, as the matmul's cost grows with that."""


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float) -> Tensor:
    """This is gpt-oss's gate, whose sigmoid is `alpha` times as steep, and which adds 1 to `up`."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


GATES = {"silu": swiglu, "gelu_tanh": geglu}


def gated_linear(gate_and_up: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    """Applies the gate to (..., 2 * features), and multiplies by `weight`, (dim, features).

    In backward, one Triton kernel does the matmul and the gate, and stores nothing in between.
    """
    result = _GatedLinear.apply(gate_and_up.flatten(0, -2), weight, activation)
    return result.unflatten(0, gate_and_up.shape[:-1])


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor, weight: Tensor, activation: Activation) -> Tensor:
        features = GATES[activation](*gate_and_up.chunk(2, dim=1))
        ctx.is_silu = activation == "silu"
        ctx.save_for_backward(gate_and_up, weight, features)
        return features @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate_and_up, weight, features = ctx.saved_tensors
        return _gate_gradient(grad, weight, gate_and_up, ctx.is_silu), grad.T @ features, None


@torch.library.custom_op("maester::triton_gate_gradient", mutates_args=())
def _gate_gradient(grad: Tensor, weight: Tensor, gate_and_up: Tensor, is_silu: bool) -> Tensor:
    from maester.kernels.triton_kernels.gate import gate_gradient

    return gate_gradient(grad.contiguous(), weight.contiguous(), gate_and_up.contiguous(), is_silu)


_gate_gradient.register_fake(
    lambda _, __, gate_and_up, ___: gate_and_up.new_empty(gate_and_up.shape)
)
