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
        """Its gain is `offset` plus its weight."""
        super().__init__()
        self.dim, self.kind, self.eps, self.offset = dim, model.norm_type, model.norm_eps, offset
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
        """As on the residual stream, of which a tensor rank has a share."""
        return Footprint(self.dim / work.tensor * self.saved_input(work))

    def saved_input(self, work: Workload) -> int:
        """Bytes for each element."""
        is_trained = all(each.requires_grad for each in self.parameters())
        return work.itemsize if work.is_compiled else 4 + 4 * is_trained


MakeNorm = Callable[..., Norm]
"""Takes what `Norm` takes."""
