"""Normalization over the last dimension, and the norm of many tensors, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.architecture import NormType
from maester.kernels import liger
from maester.torch_compat import foreach_norm


def normalize(x: Tensor, gain: Tensor | None, eps: float, kind: NormType) -> Tensor:
    """Normalizes x, (..., dim), in float32, and returns it in its own precision.

    `gain` is (dim,), in float32.
    """
    if kind == "fused_rmsnorm":
        assert gain is not None
        return liger.rms_norm(x, gain, eps)
    in_float32 = x.float()
    if kind == "compiled_rmsnorm":
        # The compiler fuses these elementary operations with their neighbours.
        assert gain is not None
        result = in_float32 * torch.rsqrt(in_float32.square().mean(-1, keepdim=True) + eps) * gain
    elif kind == "rmsnorm":
        result = F.rms_norm(in_float32, x.shape[-1:], gain, eps)
    else:
        result = F.layer_norm(in_float32, x.shape[-1:], gain, None, eps)
    return result.to(x.dtype)


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """Returns the sum of the squares of all the tensors' elements, as a scalar."""
    if tensors[0].is_cpu:  # There torch 2.13's norm of 50 million elements at once is 0.4% off.
        norms = torch.cat([torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors])
    else:
        norms = torch.stack(foreach_norm([x for x in tensors if x.numel()] or tensors[:1], 2))
    return norms.square().sum()
