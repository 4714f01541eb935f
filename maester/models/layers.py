"""The modules that hold a weight."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maester.config.architecture import Architecture
from maester.kernels.embedding import look_up
from maester.kernels.norm import normalize
from maester.kernels.product import product
from maester.models.registry import family_of

HeadFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the hidden states and the head's weight. `F.linear` gives logits."""


def activation_of(model: Architecture) -> nn.Module:
    silu = family_of(model.model_name).activation == "silu"
    return nn.SiLU() if silu else nn.GELU(approximate="tanh")


class Noise:
    """A random number for each token of the microbatch, from which dropout follows."""

    keys: Tensor | None = None
    """(batch, length). None outside training."""


class Weighted(nn.Module):
    """Computes with `value()`: its weight after `transforms`, through which tensor parallelism
    takes a rank's part and mixed precision casts it."""

    def __init__(self, *shape: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.transforms: list[Callable[[Tensor], Tensor]] = []

    def value(self) -> Tensor:
        weight: Tensor = self.weight
        for transform in self.transforms:
            weight = transform(weight)
        return weight


class Linear(Weighted):
    def __init__(self, inputs: int, outputs: int):
        super().__init__(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.value().T)


class Embedding(Weighted):
    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.value())


class Head(Weighted):
    """Lends its weight to the loss, inside a forward call, where FSDP2 has gathered it."""

    def forward(self, hidden: Tensor, function: HeadFunction) -> Tensor:
        return function(hidden, self.value())


class Norm(Weighted):
    def __init__(self, model: Architecture, dim: int):
        super().__init__(dim)
        self.kind, self.eps = model.norm_type, model.norm_eps
        self.zero_centered = family_of(model.model_name).zero_centered_norms
        if self.kind == "np_layernorm":
            self.register_parameter("weight", None)

    def forward(self, x: Tensor) -> Tensor:
        gain = None if self.weight is None else self.value().float() + int(self.zero_centered)
        return normalize(x, gain, self.eps, self.kind)
