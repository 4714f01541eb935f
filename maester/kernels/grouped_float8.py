"""The experts' grouped matmul in float8, with a scale for each row and for each output.

The result and the input's gradient are multiplied in float8. The matrices' gradient sums over a
group's rows, which float8 kernels would need padded, and so keeps the working precision.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maester.hardware.compilers import has_triton
from maester.hardware.device import has_scaled_grouped_matmul
from maester.kernels.grouped import grouped_operator, stack_gradient, triton_matmul
from maester.kernels.libraries import import_quietly
from maester.torch_compat import scaled_grouped_mm

_Round = Callable[[Tensor], tuple[Tensor, Tensor]]


class Float8GroupedMatmul:
    """Replaces `grouped_matmul`. The `plain` form rounds alike, and multiplies in float32."""

    def __init__(self, plain: bool, plain_gradient: bool):
        self._is_plain = plain
        self._has_plain_gradient = plain_gradient
        self._float8 = import_quietly("torchao.float8.config").e4m3_dtype  # AMD has its own.
        self._scale_for = import_quietly("torchao.float8.float8_utils").amax_to_scale

    def __call__(self, x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        return _Float8Grouped.apply(
            x, matrices, ends, self._rounded, self._is_plain, self._has_plain_gradient
        )

    def _rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x in float8, and the power of two by which each row must then be multiplied."""
        scales = self._scale_for(x.abs().amax(-1), self._float8, True)
        return (x.float() * scales[..., None]).to(self._float8).contiguous(), 1 / scales


class _Float8Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrices: Tensor,
        ends: Tensor,
        rounded: _Round,
        plain: bool,
        plain_gradient: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        ctx.rounded, ctx.plain, ctx.plain_gradient = rounded, plain, plain_gradient
        ctx.is_trained = matrices.requires_grad
        return _rounded_matmul(x, matrices.mT, ends, rounded, plain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, ends = ctx.saved_tensors
        grad_x = _rounded_matmul(grad, matrices, ends, ctx.rounded, ctx.plain)
        grad_matrices = (
            stack_gradient(grad, x, ends, ctx.plain_gradient).mT if ctx.is_trained else None
        )
        return grad_x, grad_matrices, None, None, None, None


def _rounded_matmul(x: Tensor, stack: Tensor, ends: Tensor, rounded: _Round, plain: bool) -> Tensor:
    (left, row_scales), (right, output_scales) = rounded(x), rounded(stack)
    return scaled_operator(left, right, row_scales, output_scales, ends, x.dtype, plain)


@torch.library.custom_op("maester::scaled_grouped_matmul", mutates_args=())
def scaled_operator(
    x: Tensor,
    stack: Tensor,
    row_scales: Tensor,
    output_scales: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    plain: bool,
) -> Tensor:
    """Multiplies x, (rows, inputs), by `stack`, (groups, outputs, inputs), and by their scales."""
    row_scales, output_scales = row_scales.contiguous(), output_scales.contiguous()
    if not len(x):
        return x.new_empty(0, stack.size(1), dtype=dtype)
    if not plain and has_scaled_grouped_matmul(x.device, dtype):
        return scaled_grouped_mm(x, stack.mT, row_scales, output_scales, ends)
    if not plain and has_triton(x.device):
        return triton_matmul(x, stack.mT, ends, dtype, row_scales, output_scales)
    left, right = x.float() * row_scales[:, None], stack.float() * output_scales[..., None]
    return grouped_operator(left, right.mT, ends, plain).to(dtype)


@scaled_operator.register_fake
def _(
    x: Tensor,
    stack: Tensor,
    row_scales: Tensor,
    output_scales: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    plain: bool,
) -> Tensor:
    return x.new_empty(x.size(0), stack.size(1), dtype=dtype)
