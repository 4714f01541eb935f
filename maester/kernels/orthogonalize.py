"""Muon's Newton-Schulz iteration."""

import torch
from torch import Tensor

from maester.hardware.device import has_bfloat16

# The quintic's coefficients, from Keller Jordan's description of Muon. They trade convergence for
# speed: singular values end near 1, not at it.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def working_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 if it is fast, and else float32. float16 has too little range."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def batch_elements(like: Tensor) -> int:
    """Returns how many elements an update takes at once. A CPU takes what its caches hold."""
    return 2**18 if like.is_cpu else 2**26


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Pushes the singular values of each matrix in (count, rows, columns) towards 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # So that the Gram matrix is the smaller one.
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    pairs = steps // 2 if x.size(2) >= 2 * x.size(1) else 0
    for _ in range(pairs):
        x = _two_steps(x @ x.mT) @ x
    for _ in range(steps - 2 * pairs):
        x = torch.baddbmm(x, _higher_terms(x @ x.mT), x, beta=_A)
    return x.mT if tall else x


def _higher_terms(gram: Tensor) -> Tensor:
    """Returns `_B` G + `_C` G G. A step multiplies the matrix by this plus `_A` times I."""
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _two_steps(gram: Tensor) -> Tensor:
    """Returns what two steps multiply an oblong matrix by, from its small Gram matrix alone.

    A third step in a row would round up to three times worse in bfloat16.
    """
    first = _higher_terms(gram)
    half = torch.baddbmm(gram, first, gram, beta=_A)
    second = _higher_terms(torch.baddbmm(half, half, first, beta=_A))
    first.diagonal(dim1=1, dim2=2).add_(_A)
    return torch.baddbmm(first, second, first, beta=_A)
