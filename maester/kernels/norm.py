"""Normalization over the last dimension, computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.config.architecture import NormType
from maester.kernels import liger


def normalize(x: Tensor, gain: Tensor | None, eps: float, kind: NormType) -> Tensor:
    """x: (..., dim) in any precision, which the result keeps. gain: (dim,) in float32."""
    if kind == "fused_rmsnorm":
        assert gain is not None
        return liger.rms_norm(x, gain, eps)
    wide = x.float()
    if kind == "compiled_rmsnorm":
        # In elementary operations, which the compiler fuses with their neighbours.
        assert gain is not None
        result = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain
    elif kind == "rmsnorm":
        result = F.rms_norm(wide, x.shape[-1:], gain, eps)
    else:
        result = F.layer_norm(wide, x.shape[-1:], gain, None, eps)
    return result.to(x.dtype)
