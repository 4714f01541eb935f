"""A block: two sublayers, each with a norm before it and a residual connection around it."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from maester.config.architecture import Architecture
from maester.kernels.attention import Mask
from maester.models.layers.base import Layer, modules_of
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.norm import MakeNorm, Norm
from maester.models.layers.recurrence import Recurrence
from maester.models.layers.rope import Rope

Function = Callable[..., Any]

_HF_NORMS = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HF_NORMS_WITH_POST_NORMS = _HF_NORMS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}


class SplitBackward(Protocol):
    """Computes a block's weight gradients apart from its backward pass, for a pipeline."""

    def after_input_gradient_pass(self) -> None: ...
    def run_weight_gradient_pass(self) -> None: ...


class Block(Layer):
    reads: tuple[str, ...] = ()
    """It is also called with these tensors, from earlier blocks or the family's `block_inputs`."""
    writes: tuple[str, ...] = ()
    """It also returns these tensors, for later blocks."""

    def __init__(
        self,
        model: Architecture,
        attention: Layer,
        feed_forward: Layer,
        *,
        ffn_name: str = "feed_forward",
        norm: MakeNorm = Norm,
        pre_norms: bool = True,
        post_norms: bool = False,
        window: int = 0,
        rope: Rope | None = None,
    ):
        """`attention` is called with `(x, cos, sin, mask)`, and `feed_forward` with `x`. The second
        may return a pair, of its result and a side output for the objectives.

        `post_norms` puts a norm after each sublayer too. A `window` of 0 sees all earlier tokens.
        """
        super().__init__()
        self.dim = model.dim
        self.ffn_name = ffn_name
        self.window = window
        self.is_recurrent = bool(modules_of(attention, Recurrence))
        self.rope = rope or Rope(model.head_dim, model.rope_theta, model.rope_scaling)
        self.attention_norm = norm(model, model.dim) if pre_norms else nn.Identity()
        self.attention = attention
        self.post_attention_norm = norm(model, model.dim) if post_norms else nn.Identity()
        self.ffn_norm = norm(model, model.dim) if pre_norms else nn.Identity()
        self.add_module(ffn_name, feed_forward)
        self.post_ffn_norm = norm(model, model.dim) if post_norms else nn.Identity()
        norms = _HF_NORMS_WITH_POST_NORMS if post_norms else _HF_NORMS
        self.hf_names = {"attention": "self_attn", ffn_name: "mlp", **norms}
        self._wrapped: Function = self.compute
        self.split_backward: SplitBackward | None = None

    @property
    def sublayers(self) -> tuple[Layer, ...]:
        return self.attention, getattr(self, self.ffn_name)

    def use_split_backward(self, split_backward: SplitBackward) -> None:
        self.split_backward = split_backward

    def wrap(self, wrapper: Callable[[Function], Function]) -> None:
        """Wraps `compute`, to compile or checkpoint it. FSDP2's hooks stay outside the wrapper."""
        self._wrapped = wrapper(self._wrapped)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask, *read: Tensor) -> Any:
        """Takes x, (batch, length, dim), and returns a tuple that begins with the result.

        Then come the feed-forward layer's side output or None, and the tensors in `writes`.
        """
        return self._wrapped(x, cos, sin, mask, *read)

    def compute(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Any:
        """Does the block's work. Subclasses override this and not `forward`, which `wrap` needs."""
        x = x + self.post_attention_norm(self.attention(self.attention_norm(x), cos, sin, mask))
        output = getattr(self, self.ffn_name)(self.ffn_norm(x))
        result, side_output = output if isinstance(output, tuple) else (output, None)
        return x + self.post_ffn_norm(result), side_output

    def footprint(self, work: Workload) -> Footprint:
        residual = self.dim / work.tensor * work.matmul_itemsize
        own = Footprint(
            # It keeps its input, and attention's result once the tensor ranks have summed it.
            saved_selectively=2 * residual if work.tensor > 1 else residual,
            sent={"tensor": 4 * self.dim * (1 - 1 / work.tensor) * work.itemsize},
        )
        if self.window:  # A context rank fetches only the keys before each of its two pieces.
            seen = min(work.ranks["context"], 1 + 2 * self.window / work.length)
            work = work._replace(ranks={**work.ranks, "context": seen})
        needs_result = isinstance(self.post_ffn_norm, Norm)
        return combined([own, super().footprint(work._replace(needs_result=needs_result))])
