"""fla-core's Triton kernels for the gated delta rule, as custom operators that a block compiles."""

import functools
from typing import Any

import torch
from torch import Tensor

from maester.errors import first_line
from maester.extras import install_command
from maester.hardware.compilers import has_triton
from maester.kernels.delta_rule import CHUNK
from maester.kernels.libraries import import_quietly

WIDEST_KEY = 256
_LOWEST_LOG_DECAY = -32.0
"""This leaves 1e-14 of the state, far below what float32 resolves. The kernels subtract running
sums of these logarithms, so they cannot take -inf, and a lower number would cost them digits."""


def obstacle(device: torch.device, dtype: torch.dtype, key_dim: int) -> str | None:
    """Returns why the kernels cannot run on this device for such keys, or None."""
    if not has_triton(device):
        return "fla-core's kernels need Triton with a C compiler, and a card as new as the A100"
    if dtype.itemsize != 2:  # In float32 they multiply in TF32.
        return "fla-core's kernels need 16-bit precision"
    if key_dim > WIDEST_KEY:
        return f"fla-core's kernels take keys of at most {WIDEST_KEY} elements"
    try:
        _module()
    except ImportError as error:
        return f"fla-core does not import ({first_line(error)}). Run `{install_command('fla')}`"
    return None


@functools.cache
def _module() -> Any:
    return import_quietly("fla.ops.gated_delta_rule.chunk")


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Computes what `kernels.delta_rule.delta_rule` does, from the same arguments.

    A document starts by its decay, and not by fla-core's lists of lengths. So the launches and the
    saved tensors have the same sizes in every step, and the host needs nothing from the device.
    """
    inputs = q, k, v, log_decay.float().clamp(min=_LOWEST_LOG_DECAY), beta
    return _forward(*(each.contiguous() for each in inputs))[0]


@torch.library.custom_op("maester::fla_delta_rule", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the results, the running sums of `log_decay`, and each chunk's solved system."""
    sums, results, inverses, *_ = _module().chunk_gated_delta_rule_fwd(
        *(each.contiguous() for each in (q, k, v, log_decay, beta)),
        scale=1.0,
        initial_state=None,
        output_final_state=False,
        chunk_size=CHUNK,
    )
    return results, sums, inverses


@torch.library.custom_op("maester::fla_delta_rule_backward", mutates_args=())
def _backward(inputs: list[Tensor], inverses: Tensor, grad: Tensor) -> list[Tensor]:
    """`inputs` are those of the forward pass, with the running sums in place of `log_decay`."""
    grad_q, grad_k, grad_v, grad_beta, grad_decay, *_ = _module().chunk_gated_delta_rule_bwd(
        *(each.contiguous() for each in (*inputs, inverses)),
        scale=1.0,
        initial_state=None,
        do=grad.contiguous(),
        dht=None,
        chunk_size=CHUNK,
    )
    gradients = grad_q, grad_k, grad_v, grad_decay, grad_beta
    return [each.to(x.dtype).contiguous() for each, x in zip(gradients, inputs, strict=True)]


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    inverses = k.new_empty(*beta.shape, CHUNK)
    return v.new_empty(v.shape), log_decay.new_empty(log_decay.shape), inverses


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _, beta = inputs
    _, sums, inverses = output
    ctx.save_for_backward(q, k, v, sums, beta, inverses)
    ctx.mark_non_differentiable(sums, inverses)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor, ...]:
    *inputs, inverses = ctx.saved_tensors
    return tuple(_backward(inputs, inverses, grad))


_backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])
_forward.register_autograd(_differentiate, setup_context=_save)
