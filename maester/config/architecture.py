"""The sizes of a decoder: what a flavor lists and the `[model]` table overrides."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    model_validator,
)

from maester.config import limits
from maester.config.fields import Group

_READ_BY = {
    "default": "rope_type",
    "linear": "rope_type factor",
    "llama3": "rope_type factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "yarn": "rope_type factor original_max_position_embeddings beta_fast beta_slow truncate "
    "attention_factor mscale mscale_all_dim",
}


class RopeScaling(Group):
    """How RoPE's frequencies are stretched for long inputs. The names are transformers'."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """`default` is no scaling."""
    factor: PositiveFloat = 1.0
    """How much the long wavelengths are stretched."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3`: waves with fewer turns than this in the original length are fully stretched."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3`: waves with more turns than this in the original length are left alone."""
    original_max_position_embeddings: PositiveInt = 8192
    """`llama3`, `yarn`: the original length. Unset, `yarn` keeps the model's, or if that has no
    YaRN takes `max_position_embeddings`."""
    beta_fast: PositiveFloat = 32.0
    """`yarn`: waves with more turns than this in the original length are left alone."""
    beta_slow: PositiveFloat = 1.0
    """`yarn`: waves with fewer turns than this in the original length are fully stretched."""
    truncate: bool = True
    """`yarn`: round those two bounds to whole pairs of a head's elements."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: queries and keys are multiplied by this. Unset, it is 1 + 0.1 ln `factor`."""
    mscale: NonNegativeFloat | None = None
    """`yarn`: with `mscale_all_dim`, DeepSeek's multiplier of that 0.1 for the rotated part."""
    mscale_all_dim: NonNegativeFloat | None = None
    """`yarn`: the same for a whole head of latent attention."""

    def in_use(self) -> dict[str, Any]:
        """The fields that this `rope_type` reads."""
        table = self.model_dump(exclude_none=True)
        return {name: table[name] for name in table if name in _READ_BY[self.rope_type].split()}

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        if self.rope_type != "yarn" or self.attention_factor:
            return self.attention_factor or 1.0
        if self.mscale and self.mscale_all_dim:
            return self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return self._sharpening(1)

    @property
    def softmax_factor(self) -> float:
        """What latent attention multiplies its scores by."""
        return self._sharpening(self.mscale_all_dim or 0) ** 2

    def _sharpening(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, self.factor))

    @model_validator(mode="after")
    def _check(self) -> Self:
        idle = self.model_dump(exclude_defaults=True).keys() - self.in_use().keys()
        if idle:
            raise ValueError(f"rope_type {self.rope_type!r} takes no {', '.join(sorted(idle))}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self


Option = bool | int | float | str
SHAPES = {"dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim", "n_experts"}
SHAPES |= {"dense_ffn_dim", "n_dense_layers", "n_shared_experts"}
"""The sizes by which a family's flavors differ."""


class Sizes(Group):
    dim: limits.Width
    """Width of the residual stream."""
    n_layers: limits.Layers
    """Number of blocks."""
    n_heads: limits.Heads
    """Query heads."""
    n_kv_heads: limits.Heads
    """Key and value heads. Must divide `n_heads`."""
    head_dim: limits.HeadWidth
    """Width of a head. Where the flavor has none, `dim / n_heads`."""
    ffn_dim: limits.Rows
    """Width of the feed-forward layer, or of each expert."""
    vocab_size: limits.Rows
    """Rows of the embedding. A `debugmodel` takes it from the tokenizer. More than the starting
    weights have adds new tokens."""
    tie_embeddings: bool = False
    """The lm_head shares the embedding's weights."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the mean square in each norm."""
    max_position_embeddings: PositiveInt = 8192
    """The context length that an export declares, unless `seq_len` or YaRN's is longer."""
    rope_theta: PositiveFloat = 10_000.0
    """RoPE base. Gemma's windowed layers have their own."""
    rope_scaling: RopeScaling = RopeScaling()
    """RoPE scaling, as `{rope_type = "linear", factor = 8}`. It leaves out the windowed layers of
    Gemma and OLMo 3."""
    sliding_window: NonNegativeInt = 0
    """Gemma, Mistral, OLMo 3, Qwen2: keys that a query of a windowed layer sees, itself
    included. 0 for no windows."""
    sliding_window_pattern: PositiveInt = 6
    """Gemma, OLMo 3: every Nth layer has no window."""
    rope_local_theta: PositiveFloat = 10_000.0
    """Gemma: RoPE base of the windowed layers."""
    query_pre_attn_scalar: NonNegativeInt = 0
    """Gemma 3: attention scores are divided by the root of this. 0 for `head_dim`."""
    n_experts: limits.Stacked = 0
    """MoE: routed experts in each block."""
    n_active_experts: NonNegativeInt = 0
    """MoE: experts that each token goes to."""
    norm_topk_prob: bool = True
    """MoE: the weights of a token's experts sum to 1."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """MoE: the weight of the auxiliary loss that balances the experts."""
    router_bias_rate: NonNegativeFloat = 0.0
    """MoE: balance by a bias on the router's logits, which moves this far in each step.
    0.01 is a good start, and 0.001 with DeepSeek's and GLM's routers. Only theirs is exported."""
    dense_ffn_dim: Annotated[int, Field(ge=0, le=2**24)] = 0
    """DeepSeek, GLM, Gemma 4: width of the dense feed-forward layers. 0 for `ffn_dim`."""
    n_dense_layers: NonNegativeInt = 0
    """DeepSeek, GLM: the first blocks, which have no experts."""
    n_shared_experts: limits.Stacked = 0
    """DeepSeek, GLM: experts that every token goes to."""
    n_expert_groups: PositiveInt = 1
    """DeepSeek, GLM: the routed experts form this many groups..."""
    n_active_groups: PositiveInt = 1
    """...and a token's experts come from this many of them."""
    routed_scaling_factor: PositiveFloat = 1.0
    """DeepSeek, GLM: a multiplier of the routed experts' weights."""
    attention_bias: bool = False
    """DeepSeek, GLM, Gemma 4, OLMo: attention has the biases that transformers' model then has."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """GLM, and Gemma 4's layers without a window: the share of a head that RoPE rotates."""
    logit_softcap: NonNegativeFloat = 0.0
    """Gemma 4: the logits become this times the tanh of their ratio to it. 0 for no cap."""
    options: dict[str, Option] = Field(default={})
    """Sizes that only one family has, a plug-in's too."""

    def context_length(self, seq_len: int) -> int:
        """What an export declares after training at that length."""
        rope = self.rope_scaling
        stretched = rope.factor * rope.original_max_position_embeddings * (rope.rope_type == "yarn")
        return max(self.max_position_embeddings, seq_len, int(stretched))

    def warnings(self) -> list[str]:
        is_fixed = self.n_active_experts == 1 and self.norm_topk_prob
        return [
            "With one active expert and model.norm_topk_prob, its weight is always 1, and the "
            "router learns nothing from the loss. Set that to false."
        ] * is_fixed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_kv_heads ({self.n_kv_heads}) must divide n_heads ({self.n_heads})")
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, for RoPE")
        if self.n_experts and not 1 <= self.n_active_experts <= self.n_experts:
            raise ValueError(f"n_active_experts must be from 1 to n_experts ({self.n_experts})")
        size, rest = divmod(self.n_experts, groups := self.n_expert_groups)
        is_enough = self.n_active_experts <= size * self.n_active_groups <= self.n_experts
        if rest or not is_enough or (groups > 1 and size < 2):
            raise ValueError(
                f"n_expert_groups ({groups}) must split n_experts into groups of at least 2, and "
                "n_active_groups of those must hold n_active_experts"
            )
        return self


def _optional_sizes() -> Any:
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation() | None, Field(None, description=field.description))
        for name, field in Sizes.model_fields.items()
    }
    return create_model("SizeOverrides", __base__=Group, __module__=__name__, **fields)


SizeOverrides: Any = _optional_sizes()

NormType = Literal["compiled_rmsnorm", "rmsnorm", "fused_rmsnorm", "layernorm", "np_layernorm"]


class Mup(Group):
    base_width: PositiveInt
    base_head_dim: PositiveInt | None
    input_alpha: PositiveFloat
    output_alpha: PositiveFloat


class Architecture(Sizes):
    """All that is needed to build a decoder. Every checkpoint holds one."""

    model_name: str
    norm_type: NormType = "compiled_rmsnorm"
    mup: Mup | None = None

    @property
    def has_rmsnorm(self) -> bool:
        return self.norm_type.endswith("rmsnorm")
