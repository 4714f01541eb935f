"""Sorting rows into groups, and a matmul with a matrix for each group."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_grouped_matmul, makes_the_host_wait
from maester.kernels.matmul import upcast
from maester.torch_compat import grouped_mm, select_rows


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`x[order]`. Its backward is a lookup too, and so needs no atomic sums."""
    return _Permute.apply(x, order, inverse)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return select_rows(x, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return select_rows(grad, *ctx.saved_tensors), None, None


def grouped_matmul(x: Tensor, matrices: Tensor, counts: Tensor, plain: bool = False) -> Tensor:
    """x: (rows, inputs). matrices: (groups, inputs, outputs). Each takes its `counts` of rows.

    The `plain` form has static shapes, and does twice the arithmetic.
    """
    ends = counts.cumsum(0, dtype=torch.int32)
    if not abilities_of(x.device).tuned_kernels:
        return _Traced.apply(x, matrices, ends)
    return grouped_operator(x, matrices, ends, plain)


def _plain_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    (tiles,), groups, places = _tiled(ends, x)
    return (tiles @ matrices.index_select(0, groups)).flatten(0, 1).index_select(0, places)


def _plain_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    (left, right), groups, _ = _tiled(ends, grad, x)
    return x.new_zeros(len(ends), grad.size(1), x.size(1)).index_add(0, groups, left.mT @ right)


class _Traced(torch.autograd.Function):
    """Autograd itself would save each tile's copy of its matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        return _plain_matmul(x, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, matrices, ends = ctx.saved_tensors
        of_matrices = _plain_gradient(grad, x, ends).mT if ctx.needs_input_grad[1] else None
        return _plain_matmul(grad, matrices.mT, ends), of_matrices, None


def _tiled(ends: Tensor, *tensors: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """Each group's rows, padded to whole tiles of the mean group's size. So there are at most twice
    as many tiles as groups. Also gives each tile's group, and each row's place among the tiles'."""
    count, rows, ends = len(ends), len(tensors[0]), ends.long()
    size, starts = max(1, -(-rows // count)), F.pad(ends[:-1], (1, 0))
    own = (ends - starts + size - 1) // size
    tile_ends, numbers = own.cumsum(0), torch.arange(max(rows, 2 * count), device=ends.device)
    shifts = (tile_ends - own) * size - starts
    of_rows = (numbers[:rows, None] >= ends[:-1]).sum(1)
    groups = (numbers[: 2 * count, None] >= tile_ends[:-1]).sum(1)
    places = numbers[:rows] + shifts.index_select(0, of_rows)
    padded = (x.new_zeros(2 * count * size, x.size(1)).index_copy(0, places, x) for x in tensors)
    return [each.unflatten(0, (-1, size)) for each in padded], groups, places


# Operators of our own, because torch 2.13 compiles its grouped matmul only in bfloat16. The small
# work around them stays outside, where the compiler can share and fuse it.


@torch.library.custom_op("maester::grouped_matmul", mutates_args=())
def grouped_operator(x: Tensor, matrices: Tensor, ends: Tensor, plain: bool) -> Tensor:
    precision, x, matrices = x.dtype, upcast(x).contiguous(), upcast(matrices)
    if plain:
        result = _plain_matmul(x, matrices, ends)
    elif _has_kernel(x, matrices):
        result = grouped_mm(x, matrices, ends)
    else:
        result = x.new_empty(len(x), matrices.size(2))
        for matrix, rows in zip(matrices, _runs(ends), strict=True):
            torch.mm(x[rows], matrix, out=result[rows])
    return result.to(precision)


@torch.library.custom_op("maester::grouped_gradient", mutates_args=())
def _grouped_gradient(grad: Tensor, x: Tensor, ends: Tensor, plain: bool) -> Tensor:
    """The matrices' gradient, as (groups, outputs, inputs), in which way they are stored."""
    precision, grad, x = x.dtype, upcast(grad).contiguous(), upcast(x).contiguous()
    if plain:
        result = _plain_gradient(grad, x, ends)
    elif _has_kernel(x, grad):
        result = grouped_mm(grad.T, x, ends)
    else:
        result = torch.stack([grad[rows].T @ x[rows] for rows in _runs(ends)])
    return result.to(precision)


def is_a_waiting_loop(inputs: int, outputs: int, dtype: torch.dtype, device: torch.device) -> bool:
    """On some GPUs torch's own operator is such a loop, and does not say so. So this tries."""
    x, stack = (
        torch.zeros(2, *shape, dtype=dtype, device=device)
        for shape in ([inputs], [outputs, inputs])
    )
    counts = torch.ones(2, dtype=torch.int64, device=device)
    with suppress(RuntimeError):  # One that fails is `kernel_check`'s to report.
        return makes_the_host_wait(lambda: grouped_matmul(x, stack.mT, counts), device)
    return False


def _has_kernel(x: Tensor, other: Tensor) -> bool:
    """It wants some rows, and all of them to begin at multiples of 16 bytes."""
    sizes = (each.size(-1) * x.itemsize for each in (x, other))
    is_aligned = not any(each % 16 for each in (*sizes, x.data_ptr(), other.data_ptr()))
    return len(x) > 0 and is_aligned and has_grouped_matmul(x)


def _runs(ends: Tensor) -> list[slice]:
    return [slice(*each) for each in pairwise([0, *ends.tolist()])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.plain = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, matrices, ends), of_matrices = ctx.saved_tensors, None
    if ctx.needs_input_grad[1]:
        stack = _grouped_gradient(grad, x, ends, ctx.plain)
        if not x.is_cpu:  # Nothing promises that a GPU's kernel writes a group without rows.
            stack = torch.where((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0, stack)
        of_matrices = stack.mT
    return grouped_operator(grad, matrices.mT, ends, ctx.plain), of_matrices, None, None


grouped_operator.register_fake(lambda x, matrices, *_: x.new_empty(x.size(0), matrices.size(2)))
_grouped_gradient.register_fake(lambda grad, x, n, _: x.new_empty(len(n), grad.size(1), x.size(1)))
grouped_operator.register_autograd(_differentiate, setup_context=_save)
