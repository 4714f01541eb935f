"""Splitting a backward pass: the input's gradient first, and the weights' when there is time.

PyTorch splits by walking the autograd graph twice, which would run a compiled or checkpointed block
twice. Here a matmul's backward hands out the two factors of its weight's gradient, as the
"gradients" of placeholders, and so works wherever autograd does. Any other parameter gets its
gradient in the first pass.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from maester.kernels.matmul import matmul
from maester.models.families.qwen3_5 import GatedAttention
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.deltanet import FusedGatedDeltaNet, GatedDeltaNet
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import Linear


def postponable(block: Block) -> Iterator[list[Linear]]:
    """Yields the layers whose weight gradients can wait, in groups that share their input.

    Those are the plain, trained projections, which each run once on all tokens.
    """
    for layer in block.sublayers:
        if type(layer) is Attention or type(layer) is GatedAttention:
            last = layer.o_proj
        elif type(layer) is GatedDeltaNet or type(layer) is FusedGatedDeltaNet:
            last = layer.out_proj
        elif type(layer) is FeedForward:
            last = layer.down_proj
        else:
            continue
        first = [getattr(layer, name) for name in layer.projections]
        for group in first, [last]:
            plain = [each for each in group if type(each) is Linear and each.matmul is matmul]
            if trained := [each for each in plain if each.weight.requires_grad]:
                yield trained


class WeightGradients:
    """Postpones a block's weight gradients, and later computes them microbatch by microbatch."""

    def __init__(self, block: Block, placeholder: partial[Tensor], tensor_ranks: int):
        """`placeholder` takes a width and makes one. The block must not be parallel yet."""
        self._groups: list[tuple[Tensor, dict[Linear, Tensor]]] = []
        """Each group has a placeholder for its input, and one for each layer's result."""
        self._edges: dict[Linear, GradientEdge] = {}
        self._pending: deque[list[tuple[Linear, Tensor, Tensor]]] = deque()
        """For each microbatch, this lists each layer with its input and its result's gradient."""
        for group in list(postponable(block)):
            shapes = [layer.specs["weight"].shape_on_rank(tensor_ranks) for layer in group]
            if any(size % 1 for shape in shapes for size in shape):
                continue  # The ranks' widths differ.
            of_input = placeholder(int(shapes[0][1]))
            of_results = {
                layer: placeholder(int(shape[0]))
                for layer, shape in zip(group, shapes, strict=True)
            }
            self._groups.append((of_input, of_results))
            for layer in group:
                layer.use_matmul(
                    _Matmul(of_results[layer], of_input if layer is group[0] else None)
                )
        block.register_forward_pre_hook(self._find_weights)

    def _find_weights(self, *_: object) -> None:
        """Notes where autograd takes each weight's gradient, which FSDP2 shows only in forward."""
        if torch.is_grad_enabled() and not self._edges:
            layers = (layer for _, of_results in self._groups for layer in of_results)
            self._edges = {layer: get_gradient_edge(layer.value()) for layer in layers}

    def after_input_gradient_pass(self) -> None:
        """Keeps the two factors of each weight's gradient."""
        self._pending.append([])
        for of_input, of_results in self._groups:
            x = _take_grad(of_input)
            self._pending[-1] += [
                (layer, x, _take_grad(each)) for layer, each in of_results.items()
            ]

    def run_weight_gradient_pass(self) -> None:
        """Multiplies the factors of the oldest microbatch."""
        factors = self._pending.popleft()
        while factors:
            layer, x, grad = factors.pop()
            torch.autograd.backward(self._edges[layer], matmul(grad.T, x), retain_graph=True)


def make_placeholder(tokens: int, dtype: torch.dtype, device: torch.device, width: int) -> Tensor:
    """Makes a (tokens, width) tensor that takes no memory, and only receives a gradient."""
    shape = tokens, width
    return torch.empty_strided(shape, (0, 0), dtype=dtype, device=device, requires_grad=True)


def _take_grad(placeholder: Tensor) -> Tensor:
    grad = placeholder.grad
    assert grad is not None
    placeholder.grad = None
    return grad


class _Matmul:
    """Stands in for a linear layer's matmul, and leaves out the weight's gradient."""

    def __init__(self, of_result: Tensor, of_input: Tensor | None):
        self.of_result, self.of_input = of_result, of_input

    def __call__(self, x: Tensor, matrix: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return matmul(x, matrix)
        rows = _WithoutWeightGradient.apply(
            x.flatten(0, -2), matrix.detach(), self.of_result, self.of_input
        )
        return rows.unflatten(0, x.shape[:-1])


class _WithoutWeightGradient(torch.autograd.Function):
    """Multiplies, and in backward hands the weight gradient's factors to the placeholders."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, of_result: Tensor, of_input: Tensor | None
    ) -> Tensor:
        if of_input is None:  # Another layer of the group hands out the input.
            ctx.save_for_backward(matrix)
        else:
            ctx.save_for_backward(matrix, x)
        return matmul(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor | None]:
        matrix, *x = ctx.saved_tensors
        return matmul(grad, matrix.T), None, grad, x[0] if x else None
