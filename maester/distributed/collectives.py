"""Collectives for use inside the model: they compile, and each has its transpose as its backward.

`group` is always the name of a process group. The all-to-all is torch's own. The others wrap
torch's functional collectives in autograd functions, because torch 2.10 gets their gradients wrong.
tests/parallel/test_collectives.py shows how.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester import torch_compat
from maester.distributed.activity import waiting
from maester.hardware.abilities import abilities_of


def reduce_over_world(x: Tensor, how: Any = dist.ReduceOp.SUM) -> None:
    """Reduces `x` over all ranks, in place and outside autograd.

    A device without collectives has only one rank, so there it does nothing.
    """
    if abilities_of(x.device).collectives:
        with waiting():
            dist.all_reduce(x, how)


def all_gather(x: Tensor, dim: int, group: str) -> Tensor:
    """Returns the ranks' tensors, joined along `dim`."""
    return _AllGather.apply(x, dim, group)


def reduce_scatter(x: Tensor, dim: int, group: str) -> Tensor:
    """Returns this rank's piece, along `dim`, of the sum of the ranks' tensors."""
    return _ReduceScatter.apply(x, dim, group)


def all_to_all(x: Tensor, arriving: list[int], leaving: list[int], group: str) -> Tensor:
    """Sends `leaving[r]` rows of `x` to rank r, and returns the `arriving[r]` rows from each."""
    return torch_compat.all_to_all(x, arriving, leaving, group)


def all_reduce(x: Tensor, group: str) -> Tensor:
    """Returns the sum of the ranks' tensors. Each rank uses it in its own way, so the gradients are
    summed too."""
    return _AllReduce.apply(x, group)


def all_reduce_gradient(x: Tensor, group: str) -> Tensor:
    """Returns a copy of `x`, and sums its gradient over the ranks in the backward pass.

    This is for a tensor that every rank has, and of whose gradient each computes only a share.
    """
    return _AllReduceGradient.apply(x, group)


class _AllGather(torch.autograd.Function):
    """In torch 2.10, the library's backward fails on a gradient that is not contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: str) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return torch_compat.all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch_compat.reduce_scatter(grad, ctx.dim, ctx.group), None, None


class _ReduceScatter(torch.autograd.Function):
    """In torch 2.10, the library's reduce-scatter has a wrong gradient in eager mode over gloo."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: str) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return torch_compat.reduce_scatter(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch_compat.all_gather(grad, ctx.dim, ctx.group), None, None


class _AllReduce(torch.autograd.Function):
    """In torch 2.10, the library's all-reduce has no backward, and silently gives wrong values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return torch_compat.all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch_compat.all_reduce(grad, ctx.group), None


class _AllReduceGradient(torch.autograd.Function):
    """torch has no functional collective that acts only in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch_compat.all_reduce(grad, ctx.group), None
