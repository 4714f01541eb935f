"""A frozen matrix in torchao's NF4, and its matmuls.

The matrix is one flat tensor of bytes, which FSDP2 and checkpoints cut like any other. So it is
quantized once and whole, and no layout can change it. Checkpoints hold these bytes, in this order:
in float32 the 16 levels, the mean scale and a factor for each 256 scales; an int8 scale for each 64
elements; and 4 bits for each element. A stack has such bytes for each of its matrices.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.hardware.compilers import has_triton
from maester.kernels.grouped import grouped_matmul
from maester.kernels.libraries import import_quietly
from maester.kernels.matmul import matmul

_LEVELS = 16
_BLOCK = 64
"""This many elements share a scale."""
_SCALES = 256
"""This many scales share a factor."""


def _sections(elements: int) -> list[int]:
    """Returns the bytes that a matrix has for its float32 numbers, its scales and its codes."""
    groups = -(-elements // (_BLOCK * _SCALES))
    return [4 * (_LEVELS + 1 + groups), groups * _SCALES, groups * _SCALES * _BLOCK // 2]


def quantized_size(elements: int) -> int:
    return sum(_sections(elements))


def quantize(matrix: Tensor) -> Tensor:
    to_nf4 = import_quietly("torchao.quantization").to_nf4
    flat = matrix.float().flatten()
    # Zeros would stretch the range of the last scales, so it is padded with its own values.
    padding = torch.arange(-len(flat) % (_BLOCK * _SCALES), device=flat.device) % len(flat)
    quantized = to_nf4(torch.cat([flat, flat[padding]]), _BLOCK, _SCALES)
    floats = torch.cat([quantized.nf4, quantized.scaler_mean[None], quantized.quantization_factor])
    parts = floats, quantized.quantized_scalers, quantized.quantized_data
    return torch.cat([part.view(torch.uint8) for part in parts])


def dequantize(
    stored: Tensor, rows: int, columns: int, dtype: torch.dtype, plain: bool = True
) -> Tensor:
    return dequantize_stack(stored[None], rows, columns, dtype, plain)[0]


def shape_in_stack(elements: int) -> tuple[int, int]:
    """Returns the shape of one expert's bytes, padded so that up to 256 ranks get equal shares."""
    return -(-quantized_size(elements) // (256 * 16)) * 256, 16


def quantize_stack(stack: Tensor) -> Tensor:
    shape = shape_in_stack(stack[0].numel())
    flat = torch.stack([quantize(each) for each in stack])
    return F.pad(flat, (0, shape[0] * shape[1] - flat.size(1))).unflatten(1, shape)


def dequantize_stack(
    stored: Tensor, rows: int, columns: int, dtype: torch.dtype, plain: bool = True
) -> Tensor:
    """Returns all experts' matrices, (experts, rows, columns). All have the same levels.

    Unless it is `plain`, a GPU decodes them in one kernel, which moves a ninth of the bytes.
    """
    if not plain and has_triton(stored.device):
        return _decode(stored, rows * columns, dtype).unflatten(1, (rows, columns))
    count = len(stored)
    floats, scales, codes = _split(stored, rows * columns)
    levels, mean, factors = floats.tensor_split([_LEVELS, _LEVELS + 1], 1)
    scales = scales.unflatten(1, (-1, _SCALES)) / factors[..., None] + mean[..., None]
    pairs = torch.cartesian_prod(levels[0], levels[0])  # The two values of each byte.
    blocks = F.embedding(codes.int(), pairs).view(count, -1, _BLOCK).mul_(scales.view(count, -1, 1))
    return blocks.flatten(1)[:, : rows * columns].unflatten(1, (rows, columns)).to(dtype)


def _split(stored: Tensor, elements: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of the matrices' float32 numbers, scales and codes, with a row for each."""
    sections = _sections(elements)
    floats, scales, codes = stored.flatten(1)[:, : sum(sections)].split(sections, 1)
    return floats.view(torch.float32), scales.view(torch.int8), codes


@torch.library.custom_op("maester::decode_nf4", mutates_args=())
def _decode(stored: Tensor, elements: int, dtype: torch.dtype) -> Tensor:
    from maester.kernels.triton_kernels.nf4 import decode

    return decode(*_split(stored, elements), elements, dtype)


@torch.library.custom_op("maester::nf4_matmul", mutates_args=())
def nf4_matmul(x: Tensor, stored: Tensor, outputs: int, transposed: bool, plain: bool) -> Tensor:
    """Returns `x @ matrix`, or `x @ matrix.T` if it is `transposed`.

    This is a custom operator because the compiler would keep the dequantized matrix for backward.
    """
    if transposed:
        return matmul(x, dequantize(stored, outputs, x.size(-1), x.dtype, plain).T)
    return matmul(x, dequantize(stored, x.size(-1), outputs, x.dtype, plain))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, stored, _, ctx.transposed, ctx.plain = inputs
    ctx.inputs = x.size(-1)
    ctx.save_for_backward(stored)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (stored,) = ctx.saved_tensors
    grad_x = nf4_matmul(grad, stored, ctx.inputs, not ctx.transposed, ctx.plain)
    return grad_x, None, None, None, None


nf4_matmul.register_fake(lambda x, stored, outputs, *_: x.new_empty(*x.shape[:-1], outputs))
nf4_matmul.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("maester::grouped_nf4_matmul", mutates_args=())
def grouped_nf4_matmul(
    x: Tensor,
    stored: Tensor,
    counts: Tensor,
    outputs: int,
    transposed: bool,
    plain_decoding: bool,
    plain_matmul: bool,
) -> Tensor:
    """Multiplies each expert's `counts` of rows by that expert's dequantized matrix."""
    shape = (outputs, x.size(1)) if transposed else (x.size(1), outputs)
    stack = dequantize_stack(stored, *shape, x.dtype, plain_decoding).contiguous()
    return grouped_matmul(x, stack.mT if transposed else stack, counts, plain_matmul)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, stored, counts, _, ctx.transposed, *ctx.plain = inputs
    ctx.inputs = x.size(1)
    ctx.save_for_backward(stored, counts)


def _differentiate_grouped(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    stored, counts = ctx.saved_tensors
    grad_x = grouped_nf4_matmul(grad, stored, counts, ctx.inputs, not ctx.transposed, *ctx.plain)
    return grad_x, None, None, None, None, None, None


grouped_nf4_matmul.register_fake(lambda x, _, __, outputs, *more: x.new_empty(x.size(0), outputs))
grouped_nf4_matmul.register_autograd(_differentiate_grouped, setup_context=_save_grouped)
