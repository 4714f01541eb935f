"""One tile of a matmul, which the grouped matmul and the gate's backward pass share.

The sizes were chosen to fit every card's shared memory without spilling, and have not been timed.
"""

import torch
import triton
import triton.language as tl

LARGEST_TILE = 128
_SMALLEST_TILE = 16


def tile_for(size: int) -> int:
    return min(LARGEST_TILE, max(_SMALLEST_TILE, triton.next_power_of_2(size)))


def loop_options(itemsize: int, on_amd: bool = torch.version.hip is not None) -> dict[str, int]:
    """Returns how many elements of each row a step of a tile's loop takes, and how it launches."""
    row_bytes, stages = (64, 2) if on_amd else (128, 3)
    return {"DEPTH": row_bytes // itemsize, "num_stages": stages, "num_warps": 8}


@triton.jit
def place_of_tile(COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the number of this program's tile of rows, and its columns.

    Neighbouring programs share their rows, which so stay in the cache.
    """
    across = tl.cdiv(COLUMNS, WIDTH)
    return tl.program_id(0) // across, tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def tile_product(
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    column_step: tl.tensor,
    INNER: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiplies some rows of one matrix by some columns of another, in float32.

    `rows` and `columns` point to their first elements. A row's elements follow each other, and a
    column's are `column_step` apart.
    """
    inner = tl.arange(0, DEPTH)
    left = rows[:, None] + inner[None, :]
    right = columns[None, :] + inner[:, None] * column_step
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, INNER, DEPTH):
        is_inside = inner < INNER - done
        a = tl.load(left, mask=has_row[:, None] & is_inside[None, :], other=0.0)
        b = tl.load(right, mask=is_inside[:, None] & has_column[None, :], other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += DEPTH
        right += DEPTH * column_step
    return total
