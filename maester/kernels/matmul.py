"""Matmuls in 16 bits, also on CPUs that have no instructions for them."""

import torch
from torch import Tensor

from maester.hardware.device import has_matmul_into_float32, is_emulated

_ROWS = 4096


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in a precision that its device multiplies quickly."""
    return x.float() if is_emulated(x) else x


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, summed in float32 and rounded once, as 16-bit hardware does it."""
    return (upcast(a) @ upcast(b)).to(a.dtype)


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
