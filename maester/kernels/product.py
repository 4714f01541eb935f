"""Matrix products in 16 bits, also on CPUs that have no instructions for them."""

from torch import Tensor

from maester.hardware.device import is_emulated


def widened(x: Tensor) -> Tensor:
    """`x` in a precision that its device multiplies quickly."""
    return x.float() if is_emulated(x) else x


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, summed in float32 and rounded once, as 16-bit hardware does it."""
    return (widened(a) @ widened(b)).to(a.dtype)
