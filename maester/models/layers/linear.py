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
    """Returns the initial standard deviation of a matrix that adds to the residual stream.

    It shrinks with the depth, so that the stream's variance does not grow with it.
    """
    return INIT_STD / (2 * model.n_layers) ** 0.5


class Matmul(Layer):
    """This is the base of the layers that multiply their input by a `weight`."""

    weight: Tensor

    def saved_input(self, work: Workload) -> tuple[float, float]:
        """Returns the bytes that backward needs for each element of the input.

        The first number can be shared with other layers that take the same input, and the second is
        for a copy of this layer's own.
        """
        size = work.matmul_itemsize if self.weight.requires_grad else 0
        return (0, size) if work.is_upcast and not work.is_compiled else (size, 0)


def saved_input(work: Workload, *layers: Matmul) -> float:
    """Returns the bytes that these layers save for each element of their common input."""
    shared, own = zip(*(layer.saved_input(work) for layer in layers), strict=True)
    return max(shared) + sum(own)


class Linear(Matmul):
    """Multiplies by a weight of (outputs, inputs). `more` are fields of its `ParameterSpec`."""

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
        self.has_bias = bias
        self._bias_share = 1.0
        if bias:
            bias_split: Split = "colwise" if split == "colwise" else "replicate"
            shared = {key: more[key] for key in more.keys() & {"heads", "is_added"}}
            self.declare("bias", (outputs,), "bias", bias_split, **shared)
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
    """This is the base of layers with several `Linear`s that take the same input."""

    projections: tuple[str, ...]
    """These are the names of those `Linear`s."""
    fused: tuple[str, ...] = ()
    """`fused_matmul` multiplies by these of them at once. Their parameters stay apart."""
    fused_matmul: Callable[[Tensor, list[Tensor]], Tensor]

    def use_fused_matmul(
        self, names: tuple[str, ...], kernel: Callable[[Tensor, list[Tensor]], Tensor]
    ) -> None:
        """Multiplies by the weights of those projections at once."""
        self.fused, self.fused_matmul = names, kernel

    def project(self, x: Tensor) -> list[Tensor]:
        """Returns the result of each of the `projections`, in their order."""
        layers = {name: getattr(self, name) for name in self.projections}
        results = {}
        if self.fused:
            weights = [layers[name].value() for name in self.fused]
            parts = self.fused_matmul(x, weights).split([len(each) for each in weights], -1)
            for name, part in zip(self.fused, parts, strict=True):
                results[name] = layers[name].add_bias(part)
        return [results[name] if name in results else layer(x) for name, layer in layers.items()]


class GroupedLinear(Matmul):
    """Holds a matrix for each expert, in one weight of (groups, outputs, inputs)."""

    def __init__(self, groups: int, inputs: int, outputs: int, split: Split, **more: Any):
        super().__init__()
        self.declare("weight", (groups, outputs, inputs), "stack", split, **more)
        self.is_plain = False
        self.matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_matmul

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Maps x, (rows, inputs) and sorted by group, to (rows, outputs).

        `counts`, (groups,), says how many rows each group has.
        """
        return self.matmul(x, self.value().mT, counts)

    def use_plain_kernel(self) -> None:
        self.is_plain = True
        self.matmul = _plain_grouped_matmul

    def use_matmul(self, kernel: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """Multiplies by that kernel, which takes the arguments of `grouped_matmul`."""
        self.matmul = kernel


def _plain_grouped_matmul(x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return grouped_matmul(x, matrices, counts, plain=True)
