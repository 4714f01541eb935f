"""A computation whose exact answer the host knows, to find a device that computes wrongly."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_host_memory_only
from maester.kernels.matmul import matmul

_REPEATS = 16
"""A bad device may get only some products wrong."""
_INNER = 512
_UNIT = 2**7
"""Factors are 8-bit whole numbers over this. They fill bfloat16's mantissa, and `_INNER` of their
products add up exactly in float32, in any order and so on any hardware."""
_ROUNDING = 0.5
"""The largest results are about 30, of which this is four of bfloat16's steps."""
_ROWS, _COLUMNS = 61, 67
"""The host computes a product of this size, and the device one in which that repeats. The sizes are
primes, so that no two of a kernel's tiles are alike."""


class Errors(NamedTuple):
    """Counts the elements of the results that are not the known ones."""

    inexact: int
    beyond_rounding: int
    """These cannot come from a library that rounds to 16 bits in a way of its own. That would put
    many elements a little off, and none in float32."""


def matmul_errors(device: torch.device, dtype: torch.dtype, seed: int, effort: int = 1) -> Errors:
    """Multiplies matrices in `dtype` and in float32, and compares the products with the host's.

    On a GPU each product has a tile for every multiprocessor. `effort` multiplies their number.
    """
    is_gpu = abilities_of(device).tuned_kernels and not has_host_memory_only(device)
    size, repeats = 2048 if is_gpu else 64, _REPEATS * effort
    chance = np.random.default_rng(seed)
    a, b = (chance.integers(1 - _UNIT, _UNIT, (x, _INNER)) / _UNIT for x in (_ROWS, _COLUMNS))
    answer = np.einsum("ik,jk->ij", a, b)  # Unlike `@`, this shares no BLAS with a CPU's torch.
    rows, columns = (torch.arange(size, device=device) % x for x in (_ROWS, _COLUMNS))
    all_inexact = beyond_rounding = 0
    for precision in dict.fromkeys([dtype, torch.float32]):
        left, right, expected = (_on_device(x, precision, device) for x in (a, b, answer))
        left, right, expected = left[rows], right[columns], expected[rows][:, columns]
        wrong = torch.zeros(2, dtype=torch.int64, device=device)
        for _ in range(repeats):
            error = matmul(left, right.T).sub_(expected).abs_()
            # Compared this way round, NaN is wrong too.
            wrong += error.numel() - torch.stack([(error <= x).sum() for x in (0, _ROUNDING)])
        inexact, far_off = wrong.tolist()
        may_be_rounding = precision.itemsize == 2 and inexact > size * size * repeats / 100
        all_inexact += inexact
        beyond_rounding += far_off if may_be_rounding else inexact
    return Errors(all_inexact, beyond_rounding)


def _on_device(values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(dtype).to(device)
