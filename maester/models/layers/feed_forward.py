"""The gated feed-forward layer."""

from collections.abc import Callable

from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.gate import GATES, Activation, gated_linear
from maester.models.layers.footprint import Footprint, Workload
from maester.models.layers.linear import Linear, Matmul, SharedInput, residual_std, saved_input


class FeedForward(SharedInput):
    projections = ("gate_proj", "up_proj")

    def __init__(self, model: Architecture, activation: Activation = "silu"):
        super().__init__()
        self.gate_proj = Linear(model.dim, model.ffn_dim, "colwise")
        self.up_proj = Linear(model.dim, model.ffn_dim, "colwise")
        self.down_proj = Linear(model.ffn_dim, model.dim, "rowwise", std=residual_std(model))
        self.activation = activation
        self.gated: Callable[..., Tensor] = GATES[activation]
        self.fuses_gate = False

    def use_gate(self, gated: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Takes another kernel for the activation of the gate and its product."""
        self.gated = gated

    def use_fused_gate(self) -> None:
        """Runs the gate together with `down_proj`. This needs `use_fused_matmul` too."""
        self.fuses_gate = True

    def forward(self, x: Tensor) -> Tensor:
        if self.fuses_gate:
            both = self.fused_matmul(x, [self.gate_proj.value(), self.up_proj.value()])
            return gated_linear(both, self.down_proj.value(), self.activation)
        return self.down_proj(self.gated(*self.project(x)))

    def footprint(self, work: Workload) -> Footprint:
        dim = self.down_proj.specs["weight"].shape[0]
        result = dim + dim / work.tensor if work.tensor > 1 else float(dim)
        if work.is_compiled and not work.needs_result:  # The compiler then does not keep it.
            result = 0.0
        own = gated_footprint(work, self.gate_proj, self.up_proj, self.down_proj)
        return own._replace(saved_selectively=own.saved_selectively + result * work.matmul_itemsize)


def gated_footprint(
    work: Workload, gate: Matmul, up: Matmul, down: Matmul, copies: int = 1
) -> Footprint:
    """Returns the footprint of a gated MLP without its result.

    In an MoE layer, each token goes through it in as many `copies` as it has active experts.
    """
    *_, features, dim = gate.specs["weight"].shape_on_rank(work.tensor)
    inputs = dim * saved_input(work, gate, up) + features * saved_input(work, down)
    return Footprint(
        saved=copies * (features * work.itemsize * (2 if work.is_compiled else 3) + inputs),
        saved_selectively=copies * features * work.matmul_itemsize,
        temporary=(copies * (2 * features + dim) + dim) * work.matmul_itemsize,
    )
