"""Matmuls whose inputs torchao rounds to float8, in forward and in both matmuls of backward."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maester.kernels.libraries import import_quietly
from maester.torch_compat import emulate_precision_casts

_MULTIPLE = 16
_MX_BLOCK = 32
"""In MXFP8, this many elements of a sum share a scale."""


def size_multiple(recipe: str) -> int:
    """Returns the number that must divide every size of a matmul under that recipe."""
    return _MX_BLOCK if recipe == "mxfp8" else _MULTIPLE


class Mxfp8Matmul:
    """Multiplies in MXFP8, whose scales Blackwell's tensor cores apply by themselves.

    torchao's own layer for this is in a package that, in 0.18, does not import with Triton 3.9.
    """

    def __init__(self, device: torch.device, plain: bool = False):
        """The `plain` form, which is a CPU's too, rounds the same and multiplies in more bits."""
        import_quietly("torchao.prototype.mx_formats.mx_tensor")
        torch.compiler.allow_in_graph(_Mxfp8)  # Dynamo cannot trace torchao's tensors.
        self._is_emulated = plain or device.type == "cpu"

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return _Mxfp8.apply(a.flatten(0, -2), b, self._is_emulated).unflatten(0, a.shape[:-1])


class _Mxfp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, is_emulated: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.is_emulated = is_emulated
        return _mx_matmul(a, b, is_emulated)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        a, b = ctx.saved_tensors
        grad_b = _mx_matmul(grad.T, a, ctx.is_emulated).T if ctx.needs_input_grad[1] else None
        return _mx_matmul(grad, b.T, ctx.is_emulated), grad_b, None


def _mx_matmul(a: Tensor, b: Tensor, is_emulated: bool) -> Tensor:
    """Rounds both factors in blocks along the summed dimension, and multiplies them."""
    library = import_quietly("torchao.prototype.mx_formats.mx_tensor")
    kernels = library.KernelPreference.EMULATED if is_emulated else library.KernelPreference.AUTO
    upwards = library.ScaleCalculationMode.RCEIL  # With scales rounded up, no value saturates.
    left, right = (
        library.MXTensor.to_mx(each.contiguous(), torch.float8_e4m3fn, _MX_BLOCK, upwards, kernels)
        for each in (a, b.T)
    )
    return torch.mm(left, right.t())


class Float8Matmul:
    def __init__(self, recipe: str, device: torch.device, plain: bool = False):
        """The `plain` form, which is a CPU's too, rounds the same and multiplies in float32."""
        library = import_quietly("torchao.float8.float8_linear")
        # A power of two changes no digit. So a value is rounded alike whichever other values share
        # its scale, and the layout hardly shows in the result.
        self._config = replace(
            library.Float8LinearConfig.from_recipe_name(recipe),
            round_scales_to_power_of_2=True,
            emulate=plain or device.type == "cpu",
        )
        sample = library.Float8Linear(_MULTIPLE, _MULTIPLE, config=self._config, device="meta")
        self._linear_mm_config = sample.linear_mm_config
        self._function = library.matmul_with_hp_or_float8_args
        if recipe == "rowwise":  # Else inductor may round a row and its scale differently.
            emulate_precision_casts()
            # It then warns at each kernel if there is no CUDA toolkit, about the last bit of `pow`.
            warnings.filterwarnings("ignore", ".*using Triton's bundled libdevice")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self._function.apply(a, b, self._linear_mm_config, self._config)

    def for_all_gather(self, weight: Tensor) -> Tensor:
        """Wraps a weight in a tensor that FSDP2 rounds to float8 before it gathers it."""
        kind = import_quietly("torchao.float8.fsdp_utils").WeightWithDynamicFloat8CastTensor
        return kind(weight, self._linear_mm_config, self._config.cast_config_weight.target_dtype)

    def scales(self, largest: Tensor) -> Tensor:
        """Returns the float8 scales of weights with these largest magnitudes."""
        to_scale = import_quietly("torchao.float8.float8_utils").amax_to_scale
        return to_scale(largest, self._config.cast_config_weight.target_dtype, True)
