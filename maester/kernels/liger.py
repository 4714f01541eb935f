"""Liger's Triton kernels. They are custom operators here, so that a block still compiles whole."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from maester.config.settings import IGNORED
from maester.errors import first_line
from maester.extras import install_command
from maester.hardware.compilers import missing_compiler
from maester.kernels.libraries import import_quietly

_IN_FLOAT32 = 1  # Liger's casting mode for Gemma, which is how every norm here computes.


def obstacle(device: torch.device) -> str | None:
    """Returns why the kernels cannot run on this device, or None."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "Liger's kernels need a GPU"
    if device.type == "cuda" and (why := missing_compiler(device)):
        return why
    try:
        _module("rms_norm")
    except ImportError as error:
        command = install_command("liger")
        if torch.version.hip:  # There its dependencies would replace torch's own triton.
            command += " --no-deps"
        return f"Liger does not import ({first_line(error)}). Run `{command}`"
    return None


@functools.cache
def _module(name: str) -> Any:
    return import_quietly(f"liger_kernel.ops.{name}")


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _norm(x.contiguous(), gain, eps)[0]


@torch.library.custom_op("maester::liger_norm", mutates_args=())
def _norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the result, and the factor by which each row was multiplied."""
    result, _, factors, *_ = _module("rms_norm").rms_norm_forward(
        x, gain, eps, 0.0, _IN_FLOAT32, None
    )
    # Inductor may make this the block's output, and FSDP2 warns if that is a view.
    return result.detach(), factors


@torch.library.custom_op("maester::liger_norm_backward", mutates_args=())
def _norm_backward(grad: Tensor, x: Tensor, gain: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    launch = _module("utils").calculate_settings(len(gain))
    return _module("rms_norm").rms_norm_backward(
        grad, x.view(-1, len(gain)), gain, factors, 0.0, _IN_FLOAT32, *launch, False, None
    )


def _save_for_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2], output[1])


@_norm.register_fake
def _(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // len(gain), dtype=torch.float32)


@_norm_backward.register_fake
def _(grad: Tensor, x: Tensor, gain: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), torch.empty_like(gain)


def _differentiate_norm(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None]:
    grad_x, grad_gain = _norm_backward(grad.contiguous(), *ctx.saved_tensors)
    return grad_x, grad_gain, None


_norm.register_autograd(_differentiate_norm, setup_context=_save_for_norm)


def gated(gate: Tensor, up: Tensor, is_silu: bool) -> Tensor:
    """Returns the SiLU or the tanh GELU of `gate`, times `up`."""
    return _gated(gate.contiguous(), up.contiguous(), "swiglu" if is_silu else "geglu")


@torch.library.custom_op("maester::liger_gated", mutates_args=())
def _gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return getattr(_module(kind), f"{kind}_forward")(gate, up)[2]


@torch.library.custom_op("maester::liger_gated_backward", mutates_args=("gate", "up"))
def _overwrite_with_gradients(gate: Tensor, up: Tensor, grad: Tensor, kind: str) -> None:
    getattr(_module(kind), f"{kind}_backward")(gate.flatten(0, -2), up.flatten(0, -2), grad)


def _save_for_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kind = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_gated(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    gate, up = (each.clone() for each in ctx.saved_tensors)  # Checkpointing may hold them too.
    _overwrite_with_gradients(gate, up, grad.contiguous(), ctx.kind)
    return gate, up, None


_gated.register_fake(lambda gate, *_: gate.new_empty(gate.shape))
_gated.register_autograd(_differentiate_gated, setup_context=_save_for_gated)


def loss_and_gradient(
    logits: Tensor, labels: Tensor, factor: Tensor, smoothing: float, z_weight: float
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and the logits' gradient in the logits' own memory.

    This launches the kernel itself, as Liger's own function makes the host wait three times.
    """
    kernels = _module("cross_entropy")
    losses = logits.new_zeros(len(logits), dtype=torch.float32)
    kernels.liger_cross_entropy_kernel[(len(logits),)](
        logits,
        logits.stride(0),
        labels.contiguous(),
        1,
        loss_ptr=losses,
        loss_stride=1,
        n_cols=logits.size(1),
        n_non_ignore=len(logits),  # Only a mean would use it.
        ignore_index=IGNORED,
        lse_square_scale=z_weight,
        label_smoothing=smoothing,
        reduction="sum",
        BLOCK_SIZE=min(kernels.MAX_FUSED_SIZE, 1 << (logits.size(1) - 1).bit_length()),
        HAS_GRADIENTS=True,
        num_warps=16,  # The most that AMD's cards take.
        # The rest turns off the features that are not used.
        weight_ptr=None,
        z_loss_ptr=None,
        token_accuracy_ptr=None,
        predicted_tokens_ptr=None,
        softcap=None,
        RETURN_Z_LOSS=False,
        RETURN_TOKEN_ACCURACY=False,
        RETURN_PREDICTED_TOKENS=False,
        HAS_WEIGHT=False,
        HAS_SOFTCAPPING=False,
        token_accuracy_stride=0,
        predicted_tokens_stride=0,
        sum_non_ignore_weight=0,
        weight_sum=0,
    )
    # With no dimension, a GPU would round the factor to the logits' precision.
    return losses * factor, logits.mul_(factor.view(1))
