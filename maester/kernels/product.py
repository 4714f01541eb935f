"""Matrix products in 16 bits, also on CPUs that have no instructions for them."""

import torch
from torch import Tensor

from maester.hardware.device import has_widening_product, is_emulated


def widened(x: Tensor) -> Tensor:
    """`x` in a precision that its device multiplies quickly."""
    return x.float() if is_emulated(x) else x


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, summed in float32 and rounded once, as 16-bit hardware does it."""
    return (widened(a) @ widened(b)).to(a.dtype)


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b` in float32, and in `total`'s memory."""
    if a.dtype == torch.float32:
        return a @ b if total is None else total.addmm_(a, b)
    if not has_widening_product(a.device, a.dtype):
        return (a @ b).float() if total is None else total.add_(a @ b)
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
