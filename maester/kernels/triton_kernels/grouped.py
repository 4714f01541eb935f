"""The grouped matmul and its matrices' gradient. They read the groups' sizes on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from maester.kernels.triton_kernels.tiles import (
    LARGEST_TILE,
    loop_options,
    place_of_tile,
    tile_for,
    tile_product,
)


def multiply(
    x: Tensor,
    matrices: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    row_scales: Tensor | None,
    output_scales: Tensor | None,
) -> Tensor:
    """Multiplies x, (rows, inputs), by `matrices`, (groups, inputs, outputs), group by group.

    `ends` are the groups' cumulative sizes. For float8, the result is multiplied by `row_scales`,
    (rows,), and by `output_scales`, (groups, outputs).
    """
    groups, inputs, outputs = matrices.shape
    result = x.new_empty(len(x), outputs, dtype=dtype)
    width = tile_for(outputs)
    # Each group may end in a partial tile. Programs beyond the real number of tiles do nothing.
    most_row_tiles = len(x) // LARGEST_TILE + groups
    _grouped_matmul[(most_row_tiles * triton.cdiv(outputs, width),)](
        x,
        matrices,
        ends,
        result,
        row_scales,
        output_scales,
        *matrices.stride(),
        GROUPS=groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        INPUTS=inputs,
        OUTPUTS=outputs,
        HEIGHT=LARGEST_TILE,
        WIDTH=width,
        **loop_options(x.itemsize),
    )
    return result


def matrix_gradients(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Returns each group's `grad.T @ x`, (groups, outputs, inputs). An empty group gets zeros."""
    outputs, inputs = grad.size(1), x.size(1)
    result = x.new_empty(len(ends), outputs, inputs)
    height, width = tile_for(outputs), tile_for(inputs)
    _grouped_gradient[triton.cdiv(inputs, width), triton.cdiv(outputs, height), len(ends)](
        grad,
        x,
        ends,
        result,
        INPUTS=inputs,
        OUTPUTS=outputs,
        HEIGHT=height,
        WIDTH=width,
        **loop_options(x.itemsize),
    )
    return result


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    group_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, columns = place_of_tile(OUTPUTS, WIDTH)
    groups = tl.arange(0, PADDED_GROUPS)
    is_group = groups < GROUPS
    all_ends = tl.load(ends + groups, mask=is_group, other=0)
    all_starts = tl.load(ends + groups - 1, mask=is_group & (groups > 0), other=0)
    tiles = (all_ends - all_starts + HEIGHT - 1) // HEIGHT
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    if group >= GROUPS:
        return
    start = tl.sum(tl.where(groups == group, all_starts, 0), 0)
    first_row = start + (row_tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * HEIGHT
    rows = first_row.to(tl.int64) + tl.arange(0, HEIGHT)
    has_row, has_column = rows < tl.load(ends + group), columns < OUTPUTS

    of_columns = matrices + group.to(tl.int64) * group_stride + columns * output_stride
    total = tile_product(
        x + rows * INPUTS, has_row, of_columns, has_column, input_stride, INPUTS, DEPTH
    )
    if row_scales is not None:
        total *= tl.load(row_scales + rows, mask=has_row)[:, None]
        total *= tl.load(output_scales + group * OUTPUTS + columns, mask=has_column)[None, :]
    places = rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(result + places, total, mask=has_row[:, None] & has_column[None, :])


@triton.jit
def _grouped_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    inputs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    outputs = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    group = tl.program_id(2)
    start, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)
    has_input, has_output = inputs < INPUTS, outputs < OUTPUTS

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first_row in range(start, end, DEPTH):
        rows = first_row + tl.arange(0, DEPTH).to(tl.int64)
        across, down = rows[None, :], rows[:, None]
        a = tl.load(grad + across * OUTPUTS + outputs, mask=has_output & (across < end), other=0.0)
        b = tl.load(x + down * INPUTS + inputs, mask=(down < end) & has_input, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    places = (group.to(tl.int64) * OUTPUTS + outputs) * INPUTS + inputs
    tl.store(result + places, total, mask=has_output & has_input)
