"""Matmuls whose inputs torchao rounds to float8, in forward and in both matmuls of backward."""

import warnings
from dataclasses import replace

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
    """Multiplies in MXFP8, whose scales Blackwell's tensor cores apply by themselves."""

    def __init__(self, device: torch.device, plain: bool = False):
        """The `plain` form, which is a CPU's too, rounds the same and multiplies in more bits."""
        self._function = import_quietly("torchao.prototype.moe_training.mxfp8_linear").mx_mm
        config = import_quietly("torchao.prototype.mx_formats.config")
        kernels = import_quietly("torchao.quantization.quantize_.common").KernelPreference
        is_emulated = plain or device.type == "cpu"
        # The compiler makes the casts, as torchao's own need an extension built for this torch.
        self._options = (
            *[torch.float8_e4m3fn] * 3,  # For the input, the weight and the gradient.
            _MX_BLOCK,
            kernels.EMULATED if is_emulated else kernels.AUTO,
            config.MXFP8Dim0CastKernelChoice.TORCH,
            config.MXFP8Dim1CastKernelChoice.TORCH,
            config.ScaleCalculationMode.RCEIL,  # A scale is rounded up, so no value saturates.
            False,  # The weight's gradient is multiplied in MXFP8 too.
        )

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self._function.apply(a.contiguous(), b.t(), *self._options)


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
