"""One matmul with several weights that take the same input, such as those of Q, K and V.

Each form takes x, (..., inputs), and weights of (outputs, inputs). It returns their results side by
side, (..., all outputs).
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from maester.kernels.grouped import grouped_operator, stack_gradient


def matmul_with_copy(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Concatenates the weights, which is free where the compiler has to cast them anyway."""
    return x @ torch.cat(weights).T


def matmul_with_recomputed_copy(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Concatenates the weights again in backward, so that the copy takes no memory in between."""
    return x @ checkpoint(torch.cat, weights, use_reentrant=False, preserve_rng_state=False).T


def matmul_in_place(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Multiplies without a copy by weights that follow each other in one storage."""
    return _matmul(x.flatten(0, -2), weights, False).unflatten(0, x.shape[:-1])


def as_one_matrix(weights: list[Tensor]) -> Tensor:
    """Returns `torch.cat(weights)`, as a view if they lie that way already."""
    first = weights[0]
    end = first.data_ptr()
    for each in weights:
        is_shared = each.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (is_shared and each.is_contiguous() and each.data_ptr() == end):
            return torch.cat(weights)
        end += each.nbytes
    return first.as_strided((sum(map(len, weights)), first.size(1)), (first.size(1), 1))


# This is a custom operator because the compiler cannot know where its inputs lie.
@torch.library.custom_op("maester::joint_matmul", mutates_args=())
def _matmul(x: Tensor, weights: list[Tensor], is_backward: bool) -> Tensor:
    matrix = as_one_matrix(weights)
    return x @ (matrix if is_backward else matrix.T)


@_matmul.register_fake
def _(x: Tensor, weights: list[Tensor], is_backward: bool) -> Tensor:
    return x.new_empty(len(x), weights[0].size(1) if is_backward else sum(map(len, weights)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _ = inputs
    ctx.is_trained = any(each.requires_grad for each in weights)
    ctx.save_for_backward(x if ctx.is_trained else None, *weights)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weights = ctx.saved_tensors
    sizes = [len(each) for each in weights]
    grad_weights = (grad.T @ x).split(sizes) if ctx.is_trained else [None] * len(sizes)
    return _matmul(grad, weights, True), list(grad_weights), None


_matmul.register_autograd(_differentiate, setup_context=_save)


def joined_grouped_matmul(x: Tensor, stacks: list[Tensor], counts: Tensor) -> Tensor:
    """Is `grouped_matmul` with several stacks of (groups, outputs, inputs) at once.

    They are concatenated again in backward, so that the copy takes no memory in between.
    """
    return _JoinedStacks.apply(x, counts.cumsum(0, dtype=torch.int32), *stacks)


class _JoinedStacks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, *stacks: Tensor) -> Tensor:
        ctx.save_for_backward(x, ends, *stacks)
        return grouped_operator(x, _concatenated(list(stacks), False).mT, ends, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, *stacks = ctx.saved_tensors
        grad_x = grouped_operator(grad, _concatenated(stacks, True), ends, False)
        sizes = [each.size(1) for each in stacks]
        return grad_x, None, *stack_gradient(grad, x, ends, False).split(sizes, 1)


@torch.library.custom_op("maester::concatenated_stacks", mutates_args=())
def _concatenated(stacks: list[Tensor], is_backward: bool) -> Tensor:
    """`is_backward` only keeps the compiler from reusing the forward pass's copy."""
    return torch.cat(stacks, 1)


_concatenated.register_fake(lambda stacks, _: torch.cat(stacks, 1))
