"""Sorting tokens by expert, and a matmul with a matrix for each expert's group of rows."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.hardware.abilities import abilities_of
from maester.hardware.compilers import has_triton
from maester.hardware.device import flushes_small_factors, has_grouped_matmul, makes_the_host_wait
from maester.kernels.matmul import matmul, upcast
from maester.torch_compat import grouped_mm, select_rows


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Returns `x[order]`. Its backward is a lookup by `inverse`, and so needs no atomic sums."""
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
    """Multiplies each group of rows by its own matrix, and returns (rows, outputs).

    x is (rows, inputs), sorted by group, and `counts` says how many rows each group has. `matrices`
    are (groups, inputs, outputs). The `plain` form has static shapes, and does twice the work.
    """
    ends = counts.cumsum(0, dtype=torch.int32)
    if not abilities_of(x.device).tuned_kernels:
        return _Traced.apply(x, matrices, ends)
    return grouped_operator(x, matrices, ends, plain)


def add_grouped_bias(x: Tensor, biases: Tensor, counts: Tensor) -> Tensor:
    """Adds its group's row of `biases`, (groups, width), to each row of x, (rows, width).

    x is sorted by group, and `counts` says how many rows each group has.
    """
    rows = torch.arange(x.size(0), device=x.device)
    return _GroupedBias.apply(x, biases, (rows[:, None] >= counts.cumsum(0)).sum(1))


class _GroupedBias(torch.autograd.Function):
    """Sums the biases' gradient by a matmul. A lookup's own backward would add thousands of rows
    to the same few by atomics, which is slow, in 16 bits, and in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, biases: Tensor, groups: Tensor) -> Tensor:
        ctx.save_for_backward(groups)
        ctx.count = len(biases)
        return x + biases.index_select(0, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        (groups,) = ctx.saved_tensors
        is_member = groups[:, None] == torch.arange(ctx.count, device=grad.device)
        add_up = _sums_operator if abilities_of(grad.device).tuned_kernels else _group_sums
        return grad, add_up(is_member.to(grad.dtype), grad), None


def _group_sums(is_member: Tensor, x: Tensor) -> Tensor:
    return matmul(is_member.T, x)


# With expert parallelism the compiler does not know the number of rows, and need not.
_sums_operator = torch.library.custom_op("maester::group_sums", _group_sums, mutates_args=())
_sums_operator.register_fake(lambda is_member, x: x.new_empty(is_member.size(1), x.size(1)))


def _plain_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    (tiles,), groups, places = _tiled(ends, x)
    return (tiles @ matrices.index_select(0, groups)).flatten(0, 1).index_select(0, places)


def _plain_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    (left, right), groups, _ = _tiled(ends, grad, x)
    return x.new_zeros(len(ends), grad.size(1), x.size(1)).index_add(0, groups, left.mT @ right)


class _Traced(torch.autograd.Function):
    """Runs the plain form without a custom operator.

    It has its own backward because autograd would save each tile's copy of its matrix.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        return _plain_matmul(x, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, matrices, ends = ctx.saved_tensors
        grad_matrices = _plain_gradient(grad, x, ends).mT if ctx.needs_input_grad[1] else None
        return _plain_matmul(grad, matrices.mT, ends), grad_matrices, None


def _tiled(ends: Tensor, *tensors: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """Pads each group's rows to whole tiles, which are as large as the mean group.

    So there are at most twice as many tiles as groups. Returns each tensor as (tiles, size, width),
    each tile's group, and each row's place among the padded rows.
    """
    n_groups, n_rows = len(ends), len(tensors[0])
    n_tiles = 2 * n_groups
    size = max(1, -(-n_rows // n_groups))
    ends = ends.long()
    starts = F.pad(ends[:-1], (1, 0))
    tiles_per_group = (ends - starts + size - 1) // size
    tile_ends = tiles_per_group.cumsum(0)
    indices = torch.arange(max(n_rows, n_tiles), device=ends.device)
    shifts = (tile_ends - tiles_per_group) * size - starts
    row_groups = (indices[:n_rows, None] >= ends[:-1]).sum(1)
    tile_groups = (indices[:n_tiles, None] >= tile_ends[:-1]).sum(1)
    places = indices[:n_rows] + shifts.index_select(0, row_groups)
    padded = (x.new_zeros(n_tiles * size, x.size(1)).index_copy(0, places, x) for x in tensors)
    return [each.unflatten(0, (-1, size)) for each in padded], tile_groups, places


# These are custom operators because torch 2.13 compiles its grouped matmul only in bfloat16. The
# small work around them stays outside, where the compiler can share and fuse it.


@torch.library.custom_op("maester::grouped_matmul", mutates_args=())
def grouped_operator(x: Tensor, matrices: Tensor, ends: Tensor, plain: bool) -> Tensor:
    if not len(x):  # No token has chosen any of this rank's experts.
        return x.new_empty(0, matrices.size(2))
    precision = x.dtype
    x, matrices = upcast(x).contiguous(), upcast(matrices)
    if plain:
        result = _plain_matmul(x, matrices, ends)
    elif _has_kernel(x, matrices):
        result = grouped_mm(x, matrices, ends)
    elif _takes_triton(x):
        result = triton_matmul(x, matrices, ends, x.dtype, None, None)
    else:
        result = x.new_empty(len(x), matrices.size(2))
        for matrix, rows in zip(matrices, _row_slices(ends), strict=True):
            torch.mm(x[rows], matrix, out=result[rows])
    return result.to(precision)


@torch.library.custom_op("maester::grouped_gradient", mutates_args=())
def _grouped_gradient(grad: Tensor, x: Tensor, ends: Tensor, plain: bool) -> Tensor:
    if not len(x):
        return x.new_zeros(len(ends), grad.size(1), x.size(1))
    precision = x.dtype
    grad, x = upcast(grad).contiguous(), upcast(x).contiguous()
    if plain:
        result = _plain_gradient(grad, x, ends)
    elif _has_kernel(x, grad):
        result = grouped_mm(grad.T, x, ends)
    elif _takes_triton(x):
        result = _triton_gradient(grad, x, ends)
    else:
        result = torch.stack([grad[rows].T @ x[rows] for rows in _row_slices(ends)])
    return result.to(precision)


# The Triton kernels are operators of their own so that a profile shows them with their shapes.


@torch.library.custom_op("maester::triton_grouped_matmul", mutates_args=())
def triton_matmul(
    x: Tensor,
    matrices: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    row_scales: Tensor | None,
    output_scales: Tensor | None,
) -> Tensor:
    from maester.kernels.triton_kernels.grouped import multiply

    return multiply(x, matrices, ends, dtype, row_scales, output_scales)


@torch.library.custom_op("maester::triton_grouped_gradient", mutates_args=())
def _triton_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    from maester.kernels.triton_kernels.grouped import matrix_gradients

    return matrix_gradients(grad, x, ends)


def falls_back_to_a_loop(
    inputs: int, outputs: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Returns whether the grouped matmul is really a loop for which the host waits.

    It is one without Triton. torch's own operator may be one and not say so, so this tries it.
    """
    x = torch.zeros(2, inputs, dtype=dtype, device=device)
    stack = torch.zeros(2, outputs, inputs, dtype=dtype, device=device)
    counts = torch.ones(2, dtype=torch.int64, device=device)
    with suppress(RuntimeError):  # The kernel check reports a kernel that fails.
        return makes_the_host_wait(lambda: grouped_matmul(x, stack.mT, counts), device)
    return False


def _has_kernel(x: Tensor, other: Tensor) -> bool:
    """Returns whether torch's kernel applies. It needs rows that are aligned to 16 bytes."""
    sizes = (each.size(-1) * x.itemsize for each in (x, other))
    is_aligned = not any(each % 16 for each in (*sizes, x.data_ptr(), other.data_ptr()))
    return is_aligned and has_grouped_matmul(x)


def _takes_triton(x: Tensor) -> bool:
    return has_triton(x.device) and not flushes_small_factors(x.device, x.dtype)


def _row_slices(ends: Tensor) -> list[slice]:
    return [slice(*each) for each in pairwise([0, *ends.tolist()])]


def stack_gradient(grad: Tensor, x: Tensor, ends: Tensor, plain: bool) -> Tensor:
    """Returns the matrices' gradient as they are stored, (groups, outputs, inputs)."""
    stack = _grouped_gradient(grad, x, ends, plain)
    if x.is_cpu:
        return stack
    # Nothing promises that torch's kernel for GPUs writes a group without rows.
    is_empty = ends == F.pad(ends[:-1], (1, 0))
    return torch.where(is_empty[:, None, None], 0, stack)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.plain = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, matrices, ends = ctx.saved_tensors
    grad_matrices = stack_gradient(grad, x, ends, ctx.plain).mT if ctx.needs_input_grad[1] else None
    return grouped_operator(grad, matrices.mT, ends, ctx.plain), grad_matrices, None, None


@grouped_operator.register_fake
def _(x: Tensor, matrices: Tensor, ends: Tensor, plain: bool) -> Tensor:
    return x.new_empty(x.size(0), matrices.size(2))


@_grouped_gradient.register_fake
def _(grad: Tensor, x: Tensor, ends: Tensor, plain: bool) -> Tensor:
    return x.new_empty(len(ends), grad.size(1), x.size(1))


grouped_operator.register_autograd(_differentiate, setup_context=_save)
