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
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.linear import Linear


def postponable(block: Block) -> Iterator[list[Linear]]:
    """Groups of plain, trained layers with the same input, which each run once on all tokens."""
    for layer in block.sublayers:
        if isinstance(layer, Attention | FeedForward) and type(layer) in (Attention, FeedForward):
            last = layer.o_proj if isinstance(layer, Attention) else layer.down_proj
            for group in [getattr(layer, name) for name in layer.projections], [last]:
                plain = [x for x in group if type(x) is Linear and x.matmul is matmul]
                if trained := [x for x in plain if x.weight.requires_grad]:
                    yield trained


class WeightGradients:
    """The weight gradients that a block still owes, microbatch by microbatch."""

    def __init__(self, block: Block, placeholder: partial[Tensor], tensor_ranks: int):
        """`placeholder` makes one of a given width. The block is not yet parallel."""
        self._groups: list[tuple[Tensor, dict[Linear, Tensor]]] = []
        self._edges: dict[Linear, GradientEdge] = {}
        self._owed: deque[list[tuple[Linear, Tensor, Tensor]]] = deque()
        for group in list(postponable(block)):
            shapes = [x.specs["weight"].shape_on_rank(tensor_ranks) for x in group]
            if any(size % 1 for shape in shapes for size in shape):
                continue  # The ranks' widths differ.
            of_input = placeholder(int(shapes[0][1]))
            of_results = {x: placeholder(int(y[0])) for x, y in zip(group, shapes, strict=True)}
            self._groups.append((of_input, of_results))
            for layer in group:
                layer.use_matmul(
                    _Matmul(of_results[layer], of_input if layer is group[0] else None)
                )
        block.register_forward_pre_hook(self._find_weights)

    def _find_weights(self, *_: object) -> None:
        """FSDP2 shows autograd's end of a weight only during a forward pass."""
        if torch.is_grad_enabled() and not self._edges:
            layers = (layer for _, of_results in self._groups for layer in of_results)
            self._edges = {layer: get_gradient_edge(layer.value()) for layer in layers}

    def after_input_gradient_pass(self) -> None:
        """Keeps the two factors of each weight's gradient."""
        self._owed.append([])
        for of_input, of_results in self._groups:
            x = _taken(of_input)
            self._owed[-1] += [(layer, x, _taken(each)) for layer, each in of_results.items()]

    def run_weight_gradient_pass(self) -> None:
        """Multiplies the factors of the oldest microbatch."""
        owed = self._owed.popleft()
        while owed:
            layer, x, grad = owed.pop()
            torch.autograd.backward(self._edges[layer], matmul(grad.T, x), retain_graph=True)


def make_placeholder(tokens: int, dtype: torch.dtype, device: torch.device, width: int) -> Tensor:
    """It takes no memory."""
    shape = tokens, width
    return torch.empty_strided(shape, (0, 0), dtype=dtype, device=device, requires_grad=True)


def _taken(placeholder: Tensor) -> Tensor:
    found, placeholder.grad = placeholder.grad, None
    assert found is not None
    return found


class _Matmul:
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
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, of_result: Tensor, of_input: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(matrix, *([] if of_input is None else [x]))
        return matmul(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor | None]:
        matrix, *x = ctx.saved_tensors
        return matmul(grad, matrix.T), None, grad, x[0] if x else None
