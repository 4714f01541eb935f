"""The base of layers that carry a state from token to token, in place of attending to keys."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from maester.kernels.attention import InferenceMask, Mask, PositionMask
from maester.kernels.inference import Tensors
from maester.models.layers.base import Layer

Scan = Callable[[Tensors, Tensors, Tensor], Tensor]
"""Returns a recurrence's result in training, given its inputs, its weights and the positions."""


class Recurrence(Layer):
    """Runs a subclass's `scan` over whole sequences, whatever the job does with them.

    As a `DotProduct` does, it has no parameters, and each of its `heads` works by itself. So tensor
    and context parallelism can split the heads, and inference can keep their states.
    """

    def __init__(self, heads: int, *state_shapes: tuple[int, ...]):
        """Each of the `state_shapes` is the shape of a tensor that one head carries along."""
        super().__init__()
        self.heads, self.state_shapes = heads, state_shapes
        self._around_scan: Callable[..., Tensor] | None = None

    def scan(
        self, inputs: Tensors, weights: Tensors, positions: Tensor, state: Tensors
    ) -> tuple[Tensor, Tensors]:
        """Returns the result, (batch, length, heads, ...), and the state after the last token.

        The `inputs` are (batch, length, heads, ...), and the `weights` (heads, ...). Nothing may
        pass on to a token whose entry in `positions`, (batch, length), is 0: it starts a document.

        In training, `state` is an empty tuple, and the returned one is not used. In inference, it
        has the float32 tensors from before the first token, each (batch, heads, *its shape).
        """
        raise NotImplementedError

    def forward(self, mask: Mask, inputs: Tensors, weights: Tensors = ()) -> Tensor:
        """Returns the result of `scan`. `mask` is the one that the block has given its sublayer."""
        if isinstance(mask, InferenceMask):
            run, empty = partial(self._scan_from, weights), partial(self._empty_state, inputs[0])
            return mask.inference.scan(self, run, [each[0] for each in inputs], empty)[None]
        assert isinstance(mask, PositionMask)
        if self._around_scan:
            return self._around_scan(self._scan_afresh, inputs, weights, mask.positions)
        return self._scan_afresh(inputs, weights, mask.positions)

    def use_whole_sequences(
        self, around: Callable[[Scan, Tensors, Tensors, Tensor], Tensor]
    ) -> None:
        """Context parallelism gives a function that calls a `Scan` with the other ranks' tokens."""
        self._around_scan = around

    def state_bytes(self, tensor_ranks: int) -> int:
        """Returns the size of one sequence's state on a tensor rank."""
        return 4 * self.heads // tensor_ranks * sum(map(math.prod, self.state_shapes))

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        if self.heads % ranks:
            return f"does not divide the heads of {type(self).__name__} ({self.heads})"
        return None

    def _empty_state(self, like: Tensor, batch: int) -> list[Tensor]:
        """Returns the state of `batch` new sequences, with the heads of an input."""
        shapes = ((batch, like.size(2), *shape) for shape in self.state_shapes)
        return [like.new_zeros(shape, dtype=torch.float32) for shape in shapes]

    def _scan_afresh(self, inputs: Tensors, weights: Tensors, positions: Tensor) -> Tensor:
        return self.scan(inputs, weights, positions, ())[0]

    def _scan_from(
        self, weights: Tensors, inputs: Tensors, positions: Tensor, state: Tensors
    ) -> tuple[Tensor, Tensors]:
        return self.scan(inputs, weights, positions, state)
