"""Grouped-query attention with RoPE."""

from collections.abc import Mapping

from torch import Tensor

from maester.config.architecture import Architecture
from maester.kernels.attention import InferenceMask, Mask, MaxLogitMask, PositionMask, attention
from maester.kernels.peaks import report_max_logits
from maester.models.layers.base import Layer
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import Linear, SharedInput, residual_std, saved_input
from maester.models.layers.norm import MakeNorm
from maester.models.layers.rope import rotate


class DotProduct(Layer):
    """Computes scaled dot-product attention.

    It is a layer of its own so that context parallelism can bring it the other ranks' keys.
    """

    def __init__(self, model: Architecture, sinks: bool = False):
        """With `sinks`, each head has a trained logit that takes weight away from all keys."""
        super().__init__()
        self.has_sinks = sinks
        if sinks:
            self.declare("sinks", (model.n_heads,), "vector", "colwise")
        self.heads, self.kv_heads, self.head_dim = model.n_heads, model.n_kv_heads, model.head_dim
        self.scale = (model.query_pre_attn_scalar or model.head_dim) ** -0.5
        self.peaks: Tensor | None = None
        """Under a `MaxLogitMask`, this tensor's gradient is each local head's largest logit."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """Returns the attention's result in the shape of q, (batch, length, heads, dim).

        k and v are (batch, length, kv_heads, dim).
        """
        return self.attend(q, k, v, self.value("sinks") if self.has_sinks else None, mask=mask)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, *, mask: Mask
    ) -> Tensor:
        """Does the work of `forward` with the given `sinks`, (heads,), and so needs no weights."""
        if isinstance(mask, InferenceMask):
            row = q[0], k[0], v[0]
            return mask.inference.attend(self, *row, mask.window, self.scale, sinks)[None]
        if isinstance(mask, PositionMask):
            mask = mask.mask
        if isinstance(mask, MaxLogitMask):
            q = report_max_logits(q, k, self.peaks, mask.first, mask.last, self.scale)
            mask = mask.mask
        return attention(q, k, v, mask, self.scale, sinks)

    def use_max_logits(self, peaks: Tensor) -> None:
        """Reports each head's largest logit as the gradient of that tensor."""
        self.peaks = peaks

    def widths(self, tensor_ranks: int) -> tuple[float, float]:
        """Returns how many features of a token's queries and of its keys a tensor rank has."""
        heads = self.heads / tensor_ranks
        kv_heads = max(1, self.kv_heads / tensor_ranks)
        return heads * self.head_dim, kv_heads * self.head_dim

    def flops(self, keys: float) -> float:
        return 4 * self.heads * self.head_dim * keys

    def footprint(self, work: Workload) -> Footprint:
        """Counts the saved inputs, which include every context rank's keys and values."""
        queries, keys = self.widths(work.tensor)
        context = work.ranks["context"]
        return Footprint(
            saved=(queries + 2 * keys * context) * work.matmul_itemsize,
            saved_selectively=queries * work.matmul_itemsize,
            sent={"context": 2 * keys * (context - 1) * work.itemsize},
        )

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        if self.heads % ranks:
            return f"does not divide n_heads ({self.heads})"
        if self.kv_heads % ranks and ranks % self.kv_heads:
            return f"neither divides n_kv_heads ({self.kv_heads}) nor is a multiple of it"
        return None


class Attention(SharedInput):
    """Projects to queries, keys and values, applies RoPE, attends, and projects back."""

    hf_names: Mapping[str, str] = {"dot_product": ""}
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        model: Architecture,
        qk_norm: MakeNorm | None = None,
        bias: bool = False,
        output_bias: bool = False,
        sinks: bool = False,
    ):
        """With `qk_norm`, queries and keys are normalized, head by head, before RoPE.

        `bias` gives a bias to the projections of the queries, keys and values.
        """
        super().__init__()
        self.dim, self.head_dim = model.dim, model.head_dim
        queries, keys = model.n_heads * model.head_dim, model.n_kv_heads * model.head_dim
        self.dot_product = DotProduct(model, sinks)
        self.q_proj = Linear(model.dim, queries, "colwise", bias)
        self.k_proj = Linear(model.dim, keys, "colwise", bias, heads=model.n_kv_heads)
        self.v_proj = Linear(model.dim, keys, "colwise", bias, heads=model.n_kv_heads)
        self.o_proj = Linear(queries, model.dim, "rowwise", output_bias, std=residual_std(model))
        self.q_norm = qk_norm(model, model.head_dim, has_fixed_width=True) if qk_norm else None
        self.k_norm = qk_norm(model, model.head_dim, has_fixed_width=True) if qk_norm else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Tensor:
        """Takes and returns (batch, length, dim)."""
        q, k, v = self.project(x)
        q = rotate(self.heads(q, self.q_norm), cos, sin)
        k = rotate(self.heads(k, self.k_norm), cos, sin)
        v = self.heads(v, None).contiguous()  # A view would keep a fused matmul's whole result.
        return self.o_proj(self.dot_product(q, k, v, mask).flatten(2))

    def heads(self, x: Tensor, norm: Layer | None) -> Tensor:
        """Splits the last dimension into (heads, head_dim), and applies any norm."""
        x = x.unflatten(-1, (-1, self.head_dim))
        return x if norm is None else norm(x)

    def logit_powers(self) -> dict[str, list[float]]:
        if self.q_norm:
            return {}
        if self.dot_product.kv_heads < self.dot_product.heads:  # Other heads have the same keys.
            return {"q_proj": [1] * self.head_dim}
        return dict.fromkeys(["q_proj", "k_proj"], [0.5] * self.head_dim)

    def footprint(self, work: Workload) -> Footprint:
        queries, keys = self.dot_product.widths(work.tensor)
        normed = (queries + keys) * self.q_norm.saved_input(work) if self.q_norm else 0
        projections = [getattr(self, name) for name in self.projections]
        inputs = self.dim * saved_input(work, *projections)
        own = Footprint(
            saved=normed + inputs + queries * saved_input(work, self.o_proj),
            saved_selectively=(queries + keys) * work.matmul_itemsize,
            temporary=2 * (queries + self.dim) * work.matmul_itemsize,
        )
        return combined([own, self.dot_product.footprint(work)])
