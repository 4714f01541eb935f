"""The norm that `norm_type` names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from maester.config.architecture import Architecture, NormType
from maester.kernels.norm import normalize
from maester.models.layers.base import Layer
from maester.models.layers.footprint import Footprint, Workload


class Norm(Layer):
    def __init__(self, model: Architecture, dim: int, offset: int = 0, **more: Any):
        """The gain is the weight plus `offset`, which is 1 in Gemma 3."""
        super().__init__()
        self.dim = dim
        self.kind = model.norm_type
        self.eps = model.norm_eps
        self.offset = offset
        if self.kind == "fused_rmsnorm":  # Liger's is swapped in where it can run.
            self.kind = "compiled_rmsnorm"
        self.has_gain = self.kind != "np_layernorm"
        if self.has_gain:
            self.declare("weight", (dim,), "gain", mean=1.0 - offset, offset=offset, **more)

    def use_kernel(self, kind: NormType) -> None:
        """Takes another kind of RMSNorm, which computes the same."""
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        gain = self.value().float() + self.offset if self.has_gain else None
        return normalize(x, gain, self.eps, self.kind)

    def footprint(self, work: Workload) -> Footprint:
        """Assumes a norm on the residual stream, of which each tensor rank has a share."""
        return Footprint(self.dim / work.tensor * self.saved_input(work))

    def saved_input(self, work: Workload) -> int:
        """Returns the bytes that backward needs for each element of the input."""
        if work.is_compiled:
            return work.itemsize
        is_trained = all(each.requires_grad for each in self.parameters())
        return 8 if is_trained else 4  # The gain's gradient needs a second float32 copy.


MakeNorm = Callable[..., Norm]
"""A norm maker takes the arguments of `Norm`."""
