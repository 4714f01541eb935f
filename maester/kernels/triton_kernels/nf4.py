"""Decoding NF4 in one pass, which reads half a byte and writes one element for each weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCKS = 64
"""A program decodes this many blocks. It divides a group's, so no load leaves the padded bytes."""


def decode(
    floats: Tensor, scales: Tensor, codes: Tensor, elements: int, dtype: torch.dtype
) -> Tensor:
    """Returns (matrices, elements) from the three sections that `kernels/nf4.py` describes.

    Each section has a row for each matrix.
    """
    result = codes.new_empty(len(codes), elements, dtype=dtype)
    block = 2 * codes.size(1) // scales.size(1)
    _decode_nf4[triton.cdiv(elements, _BLOCKS * block), len(codes)](
        floats,
        scales,
        codes,
        result,
        floats.stride(0),
        codes.stride(0),
        elements,
        BLOCK=block,
        BLOCKS=_BLOCKS,
    )
    return result


@triton.jit
def _decode_nf4(
    floats: tl.tensor,
    scales: tl.tensor,
    codes: tl.tensor,
    result: tl.tensor,
    floats_stride: tl.tensor,
    bytes_stride: tl.tensor,
    elements: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]

    # The float32 numbers are 16 levels, the mean scale, and a factor for each 256 scales.
    levels = floats + matrix * floats_stride
    stored_scales = tl.load(scales + matrix * bytes_stride + blocks).to(tl.float32)
    scale = tl.div_rn(stored_scales, tl.load(levels + 17 + blocks // 256)) + tl.load(levels + 16)

    in_block = tl.arange(0, BLOCK // 2)[None, :]
    pairs = tl.load(codes + matrix * bytes_stride + blocks * (BLOCK // 2) + in_block).to(tl.int32)
    values = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15)))
    places = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(result + matrix * elements + places, values * scale, mask=places < elements)
