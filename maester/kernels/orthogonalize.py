"""Muon's Newton-Schulz iteration."""

import torch
from torch import Tensor

from maester.hardware.device import has_bfloat16

# The quintic's coefficients, from Keller Jordan's description of Muon. They trade convergence for
# speed: singular values end near 1, not at it.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def working_dtype(device: torch.device) -> torch.dtype:
    """The iteration is stable in bfloat16. float16 has too little range for gradients."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Push the singular values of each of (count, rows, columns) matrices towards 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices  # So that the Gram matrix is the smaller one.
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x
