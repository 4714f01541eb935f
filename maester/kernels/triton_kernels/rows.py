"""Copying each token to its rows, and summing them again. Each byte is touched once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 2048


def copy_to_rows(tokens: Tensor, places: Tensor, rows: int) -> Tensor:
    result = tokens.new_empty(rows, tokens.size(1))
    _launch(_copy_to_rows, tokens, result, places)
    return result


def sum_of_rows(rows: Tensor, places: Tensor) -> Tensor:
    result = rows.new_empty(len(places), rows.size(1))
    _launch(_sum_of_rows, result, rows, places)
    return result


def _launch(kernel: Any, tokens: Tensor, rows: Tensor, places: Tensor) -> None:
    count, features = tokens.shape
    width = min(_TILE_ELEMENTS, triton.next_power_of_2(features))
    height = _TILE_ELEMENTS // width
    kernel[triton.cdiv(count, height), triton.cdiv(features, width)](
        tokens,
        rows,
        places,
        count,
        FEATURES=features,
        PLACES=places.size(1),
        HEIGHT=height,
        WIDTH=width,
    )


# The number of tokens changes with each call, and must not lead to compiling again.
@triton.jit(do_not_specialize=["count"])
def _copy_to_rows(
    tokens: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    PLACES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    feature = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_inside = (token < count) & (feature < FEATURES)
    values = tl.load(tokens + token * FEATURES + feature, mask=is_inside)
    for number in range(PLACES):
        row = tl.load(places + token * PLACES + number, mask=token < count, other=-1)
        tl.store(rows + row * FEATURES + feature, values, mask=is_inside & (row >= 0))


@triton.jit(do_not_specialize=["count"])
def _sum_of_rows(
    tokens: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    FEATURES: tl.constexpr,
    PLACES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    feature = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_inside = (token < count) & (feature < FEATURES)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for number in range(PLACES):
        row = tl.load(places + token * PLACES + number, mask=token < count, other=-1)
        values = tl.load(rows + row * FEATURES + feature, mask=is_inside & (row >= 0), other=0.0)
        total += values.to(tl.float32)
    tl.store(tokens + token * FEATURES + feature, total, mask=is_inside)
