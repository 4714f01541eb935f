"""Collectives. Each of those inside the model has its transpose as its backward, and compiles."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester import torch_compat
from maester.hardware.abilities import abilities_of


def reduce_over_world(x: Tensor, how: Any = dist.ReduceOp.SUM) -> None:
    """In place, and outside the model. A device without collectives has only one rank."""
    if abilities_of(x.device).collectives:
        dist.all_reduce(x, how)


def all_gather(x: Tensor, dim: int, group: str) -> Tensor:
    """The ranks' tensors, joined along `dim`. `group` is a process group's name."""
    return _AllGather.apply(x, dim, group)


def reduce_scatter(x: Tensor, dim: int, group: str) -> Tensor:
    """This rank's piece, along `dim`, of the sum of the ranks' tensors."""
    return _ReduceScatter.apply(x, dim, group)


def all_to_all(x: Tensor, arriving: list[int], leaving: list[int], group: str) -> Tensor:
    """That many rows go to each rank, and that many arrive from each."""
    return _AllToAll.apply(x, arriving, leaving, group)


def all_reduce(x: Tensor, group: str) -> Tensor:
    """The sum of the ranks' tensors, which each then uses in its own way."""
    return _AllReduce.apply(x, group)


def all_reduce_gradient(x: Tensor, group: str) -> Tensor:
    """`x`, of which every rank has a copy and computes only a share of the gradient."""
    return _AllReduceGradient.apply(x, group)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: str) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return torch_compat.all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch_compat.reduce_scatter(grad, ctx.dim, ctx.group), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: str) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return torch_compat.reduce_scatter(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch_compat.all_gather(grad, ctx.dim, ctx.group), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, arriving: list[int], leaving: list[int], group: str) -> Tensor:
        ctx.arriving, ctx.leaving, ctx.group = arriving, leaving, group
        return torch_compat.all_to_all(x, arriving, leaving, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return torch_compat.all_to_all(grad, ctx.leaving, ctx.arriving, ctx.group), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return torch_compat.all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch_compat.all_reduce(grad, ctx.group), None


class _AllReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch_compat.all_reduce(grad, ctx.group), None
