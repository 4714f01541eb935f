"""The backward pass of a feed-forward layer's gate, in the epilogue of the matmul before it."""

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


def gate_gradient(grad: Tensor, weight: Tensor, gate_and_up: Tensor, is_silu: bool) -> Tensor:
    """Returns the gradient of `gate_and_up`, (tokens, 2 * features), from that of the result.

    `grad` is (tokens, dim), and `weight` is the down projection's, (dim, features).
    """
    tokens, (dim, features) = len(grad), weight.shape
    result = gate_and_up.new_empty(gate_and_up.shape)
    width = tile_for(features)
    _gate_gradient[(triton.cdiv(tokens, LARGEST_TILE) * triton.cdiv(features, width),)](
        grad,
        weight,
        gate_and_up,
        result,
        tokens,
        IS_SILU=is_silu,
        DIM=dim,
        FEATURES=features,
        HEIGHT=LARGEST_TILE,
        WIDTH=width,
        **loop_options(grad.itemsize),
    )
    return result


@triton.jit
def _gate_gradient(
    grad: tl.tensor,
    weight: tl.tensor,
    gate_and_up: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    IS_SILU: tl.constexpr,
    DIM: tl.constexpr,
    FEATURES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, columns = place_of_tile(FEATURES, WIDTH)
    first_row, rows = row_tile.to(tl.int64) * HEIGHT, tl.arange(0, HEIGHT)
    has_row, has_column = first_row + rows < tokens, columns < FEATURES
    grad_rows = grad + (first_row + rows) * DIM
    grad_features = tile_product(
        grad_rows, has_row, weight + columns, has_column, FEATURES, DIM, DEPTH
    )

    # Places count from the tile's first row, as 32 bits for each spare the registers.
    gate_and_up += first_row * (2 * FEATURES)
    result += first_row * (2 * FEATURES)
    places = rows[:, None] * (2 * FEATURES) + columns[None, :]
    is_inside = has_row[:, None] & has_column[None, :]
    gate = tl.load(gate_and_up + places, mask=is_inside, other=0.0).to(tl.float32)
    # Both activations are x * sigmoid(f(x)), as (1 + tanh(y)) / 2 is sigmoid(2 * y).
    if IS_SILU:
        inner, inner_slope = gate, 1.0
    else:
        twice_root: tl.constexpr = 1.5957691216057308  # This is 2 * sqrt(2 / pi).
        inner = twice_root * gate * (1 + 0.044715 * gate * gate)
        inner_slope = twice_root * (1 + 3 * 0.044715 * gate * gate)
    sigmoid = tl.sigmoid(inner)
    tl.store(result + places + FEATURES, grad_features * gate * sigmoid, mask=is_inside)
    up = tl.load(gate_and_up + places + FEATURES, mask=is_inside, other=0.0).to(tl.float32)
    slope = sigmoid * (1 + gate * (1 - sigmoid) * inner_slope)
    tl.store(result + places, grad_features * up * slope, mask=is_inside)
