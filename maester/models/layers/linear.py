"""Layers that multiply by a matrix, or by one of a stack."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.grouped import grouped_matmul
from maester.kernels.matmul import matmul
from maester.models.layers.base import Layer
from maester.models.layers.footprint import Workload
from maester.models.layers.parameters import INIT_STD, Role, Split


def residual_std(model: Architecture) -> float:
    """What adds to the residual stream starts smaller, so that its variance ignores the depth."""
    return INIT_STD / (2 * model.n_layers) ** 0.5


class Matmul(Layer):
    weight: Tensor

    def saved_input(self, work: Workload) -> tuple[float, float]:
        """Bytes for each element of its input: that it can share with others, and of its own."""
        size = work.matmul_itemsize * self.weight.requires_grad
        return (0, size) if work.is_upcast and not work.is_compiled else (size, 0)


def saved_input(work: Workload, *layers: Matmul) -> float:
    """Bytes for each element of the input that these layers share."""
    shared, own = zip(*(layer.saved_input(work) for layer in layers), strict=True)
    return max(shared) + sum(own)


class Linear(Matmul):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        split: Split = "replicate",
        bias: bool = False,
        role: Role = "projection",
        **more: Any,
    ):
        super().__init__()
        self.declare("weight", (outputs, inputs), role, split, **more)
        self.has_bias, self._bias_share = bias, 1.0
        if bias:
            of_bias: Split = "colwise" if split == "colwise" else "replicate"
            shared = {key: more[key] for key in more.keys() & {"heads", "is_added"}}
            self.declare("bias", (outputs,), "bias", of_bias, **shared)
        self.matmul: Callable[[Tensor, Tensor], Tensor] = matmul

    def forward(self, x: Tensor) -> Tensor:
        return self.add_bias(self.multiply(x))

    def use_matmul(self, kernel: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Multiplies by that kernel, which takes x and the transposed weight."""
        self.matmul = kernel

    def add_bias(self, result: Tensor) -> Tensor:
        return result + self.value("bias") * self._bias_share if self.has_bias else result

    def multiply(self, x: Tensor) -> Tensor:
        return self.matmul(x, self.value().t())  # A weight in float8 has no `.T`.

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        if self.specs["weight"].split == "rowwise":  # The ranks' results are summed.
            self._bias_share = 1 / ranks


class SharedInput(Layer):
    """A layer with several `Linear`s that take the same input."""

    projections: tuple[str, ...]
    """Their names."""
    fused: tuple[str, ...] = ()
    """Those of them that `fused_matmul` multiplies at once. Their parameters stay apart."""
    fused_matmul: Callable[[Tensor, list[Tensor]], Tensor]

    def use_fused_matmul(
        self, names: tuple[str, ...], kernel: Callable[[Tensor, list[Tensor]], Tensor]
    ) -> None:
        """Multiplies by the weights of those projections at once."""
        self.fused, self.fused_matmul = names, kernel

    def project(self, x: Tensor) -> list[Tensor]:
        layers, found = {name: getattr(self, name) for name in self.projections}, {}
        if self.fused:
            weights = [layers[name].value() for name in self.fused]
            results = self.fused_matmul(x, weights).split([len(each) for each in weights], -1)
            found = {n: layers[n].add_bias(y) for n, y in zip(self.fused, results, strict=True)}
        return [found[name] if name in found else layer(x) for name, layer in layers.items()]


class GroupedLinear(Matmul):
    def __init__(self, groups: int, inputs: int, outputs: int, split: Split, **more: Any):
        super().__init__()
        self.declare("weight", (groups, outputs, inputs), "stack", split, **more)
        self.is_plain = False

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """x: (rows, inputs), sorted by group. counts: how many rows each group has."""
        return self.matmul(x, self.value().mT, counts)

    def use_plain_kernel(self) -> None:
        self.is_plain = True

    def matmul(self, x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
        return grouped_matmul(x, matrices, counts, self.is_plain)
