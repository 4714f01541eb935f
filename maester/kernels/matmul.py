"""Matmuls in 16 bits, also on CPUs that have no instructions for them."""

from typing import Any

import torch
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_matmul_into_float32, is_emulated

_ROWS = 4096


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in a precision that its device multiplies quickly."""
    return x.float() if is_emulated(x) else x


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, summed in float32 and rounded once, as 16-bit hardware does it."""
    return (upcast(a) @ upcast(b)).to(a.dtype)


def linear_into_float32(x: Tensor, weight: Tensor, plain: bool = False) -> Tensor:
    """Returns `x @ weight.T` in float32, without rounding the result to the inputs' precision.

    Products of 16-bit numbers are exact in float32. So a GPU's tensor cores give what a float32
    matmul would, but for the order of the sum. The gradients are computed in 16 bits.
    """
    if plain or x.dtype == torch.float32 or not abilities_of(x.device).tuned_kernels:
        return x.float() @ weight.float().T
    return _linear_into_float32(x.flatten(0, -2), weight.to(x.dtype)).unflatten(0, x.shape[:-1])


@torch.library.custom_op("maester::linear_into_float32", mutates_args=())
def _linear_into_float32(x: Tensor, weight: Tensor) -> Tensor:
    if has_matmul_into_float32(x.device, x.dtype):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, weight = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    grad = grad.to(weight.dtype)
    return matmul(grad, weight), None if x is None else matmul(grad.T, x)


_linear_into_float32.register_fake(
    lambda x, weight: x.new_empty(x.size(0), weight.size(0), dtype=torch.float32)
)
_linear_into_float32.register_autograd(_differentiate, setup_context=_save)


def add_matmul(total: Tensor | None, a: Tensor, b: Tensor, plain: bool = False) -> Tensor:
    """Returns `total + a @ b` in float32, and in `total`'s memory. None stands for zeros."""
    if a.dtype == torch.float32:
        return a @ b if total is None else total.addmm_(a, b)
    if plain or not has_matmul_into_float32(a.device, a.dtype):
        return _add_by_rows(total, a, b)
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def _add_by_rows(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Adds some rows at a time on a CPU, which would otherwise hold the product twice more."""
    result = a.new_empty(len(a), b.size(1), dtype=torch.float32) if total is None else total
    rows = _ROWS if a.is_cpu else len(a)
    for part, factor in zip(result.split(rows), a.split(rows), strict=True):
        if total is None:
            part.copy_(factor @ b)
        else:
            part.add_(factor @ b)
    return result
