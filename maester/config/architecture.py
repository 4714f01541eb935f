"""The sizes of a decoder, which a flavor lists and the `[model]` table overrides."""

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

FIELDS_BY_ROPE_TYPE = {
    "default": "rope_type",
    "linear": "rope_type factor",
    "llama3": "rope_type factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "yarn": "rope_type factor original_max_position_embeddings beta_fast beta_slow truncate "
    "attention_factor mscale mscale_all_dim",
}


class RopeScaling(Group):
    """Says how RoPE's frequencies are stretched for long inputs, in transformers' names."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """The kind of scaling: `linear`, `llama3`, `yarn`, or `default` for none."""
    factor: PositiveFloat = 1.0
    """How much the long wavelengths are stretched."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3`: waves with fewer turns than this in the original length are fully stretched."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3`: waves with more turns than this in the original length are left alone."""
    original_max_position_embeddings: PositiveInt = 8192
    """`llama3`, `yarn`: the context length before scaling. Unset, `yarn` keeps the model's value,
    or takes `max_position_embeddings` if the model has no YaRN."""
    beta_fast: PositiveFloat = 32.0
    """`yarn`: waves with more turns than this in the original length are left alone."""
    beta_slow: PositiveFloat = 1.0
    """`yarn`: waves with fewer turns than this in the original length are fully stretched."""
    truncate: bool = True
    """`yarn`: round the bounds from `beta_fast` and `beta_slow` to whole pairs of a head's
    elements."""
    attention_factor: PositiveFloat | None = None
    """`yarn`: queries and keys are multiplied by this. Unset, it is 1 + 0.1 ln `factor`."""
    mscale: NonNegativeFloat | None = None
    """`yarn`: DeepSeek's multiplier of the 0.1 ln `factor` term, for the rotated part of a head. It
    needs `mscale_all_dim`."""
    mscale_all_dim: NonNegativeFloat | None = None
    """`yarn`: DeepSeek's multiplier of the 0.1 ln `factor` term, for a whole head of latent
    attention."""

    def in_use(self) -> dict[str, Any]:
        """Returns the fields that this `rope_type` reads."""
        used = FIELDS_BY_ROPE_TYPE[self.rope_type].split()
        table = self.model_dump(exclude_none=True)
        return {name: value for name, value in table.items() if name in used}

    @property
    def amplitude(self) -> float:
        """Returns the factor by which RoPE's cosines and sines are multiplied."""
        if self.rope_type != "yarn" or self.attention_factor:
            return self.attention_factor or 1.0
        if self.mscale and self.mscale_all_dim:
            return self._yarn_mscale(self.mscale) / self._yarn_mscale(self.mscale_all_dim)
        return self._yarn_mscale(1)

    @property
    def softmax_factor(self) -> float:
        """Returns the factor by which latent attention multiplies its scores."""
        return self._yarn_mscale(self.mscale_all_dim or 0) ** 2

    def _yarn_mscale(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, self.factor))

    @model_validator(mode="after")
    def _check(self) -> Self:
        unused = self.model_dump(exclude_defaults=True).keys() - self.in_use().keys()
        if unused:
            raise ValueError(f"rope_type {self.rope_type!r} takes no {', '.join(sorted(unused))}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self


BACKEND = "transformers"
"""This `model_name` trains transformers' own module, and not a family."""
Option = bool | int | float | str
SHAPES = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim", "dense_ffn_dim"),
    *("n_experts", "n_dense_layers", "n_shared_experts"),
}
"""These are the sizes by which a family's flavors differ."""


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
    """Width of a head. It is `dim / n_heads` if the flavor does not give it."""
    ffn_dim: limits.Rows
    """Width of the feed-forward layer, or of each expert."""
    vocab_size: limits.Rows
    """Rows of the embedding. A `debugmodel` takes the tokenizer's size. A value above that of the
    starting weights adds new tokens."""
    tie_embeddings: bool = False
    """The lm_head shares the embedding's weights."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon that each norm adds to the mean square."""
    max_position_embeddings: PositiveInt = 8192
    """The context length that an export declares, unless `seq_len` or YaRN gives a longer one."""
    rope_theta: PositiveFloat = 10_000.0
    """RoPE base. Gemma's windowed layers use `rope_local_theta`."""
    rope_scaling: RopeScaling = RopeScaling()
    """RoPE scaling, as `{rope_type = "linear", factor = 8}`. It leaves out the windowed layers of
    Gemma and OLMo 3."""
    sliding_window: NonNegativeInt = 0
    """Gemma, gpt-oss, Mistral, OLMo 3, Qwen2: keys that a query of a windowed layer sees, itself
    included. 0 for no windows."""
    sliding_window_pattern: PositiveInt = 6
    """Gemma, gpt-oss, OLMo 3: every Nth layer has no window."""
    rope_local_theta: PositiveFloat = 10_000.0
    """Gemma: RoPE base of the windowed layers."""
    query_pre_attn_scalar: NonNegativeInt = 0
    """Gemma 3: attention scores are divided by the square root of this. 0 means `head_dim`."""
    n_experts: limits.Experts = 0
    """MoE: routed experts in each block."""
    n_active_experts: NonNegativeInt = 0
    """MoE: experts that each token goes to."""
    norm_topk_prob: bool = True
    """MoE: the weights of a token's experts sum to 1."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """MoE: the weight of the auxiliary loss that balances the experts."""
    router_bias_rate: NonNegativeFloat = 0.0
    """MoE: balance the experts by a bias on the router's logits, which moves this far in each step.
    Try 0.01, or 0.001 for DeepSeek and GLM. Only those two export the bias."""
    dense_ffn_dim: Annotated[int, Field(ge=0, le=2**24)] = 0
    """DeepSeek, GLM, Gemma 4: width of the dense feed-forward layers. Qwen3.5: width of the
    shared expert. 0 for `ffn_dim`."""
    n_dense_layers: NonNegativeInt = 0
    """DeepSeek, GLM: how many of the first blocks have no experts."""
    n_shared_experts: limits.Experts = 0
    """DeepSeek, GLM: experts that every token goes to."""
    n_expert_groups: PositiveInt = 1
    """DeepSeek, GLM: how many groups the routed experts form."""
    n_active_groups: PositiveInt = 1
    """DeepSeek, GLM: how many groups of experts a token's experts may come from."""
    routed_scaling_factor: PositiveFloat = 1.0
    """DeepSeek, GLM: a multiplier of the routed experts' weights."""
    attention_bias: bool = False
    """DeepSeek, GLM, Gemma 4, gpt-oss, OLMo, Qwen3.5: give attention's projections biases, as this
    option does in transformers."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """GLM, Qwen3.5, and Gemma 4's layers without a window: the share of a head that RoPE
    rotates."""
    logit_softcap: NonNegativeFloat = 0.0
    """Gemma 4: the logits become `cap * tanh(logits / cap)`. 0 means no cap."""
    options: dict[str, Option] = Field(default={})
    """A table of the sizes that only one family has, such as a plug-in's. With `model_name =
    "transformers"`, it has keys to change in the model's `config.json`."""
    config: str = ""
    """With `model_name = "transformers"`, the `config.json` of a model to train from fresh weights:
    a file, a folder, a hub name, or the JSON itself."""

    def context_length(self, seq_len: int) -> int:
        """Returns the context length that an export declares after training at `seq_len`."""
        rope, lengths = self.rope_scaling, [self.max_position_embeddings, seq_len]
        if rope.rope_type == "yarn":
            lengths.append(int(rope.factor * rope.original_max_position_embeddings))
        return max(lengths)

    def warnings(self) -> list[str]:
        if self.n_active_experts == 1 and self.norm_topk_prob:
            return [
                "With one active expert and model.norm_topk_prob, its weight is always 1, and the "
                "router learns nothing from the loss. Set that to false."
            ]
        return []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n_heads % self.n_kv_heads:
            raise ValueError(f"n_kv_heads ({self.n_kv_heads}) must divide n_heads ({self.n_heads})")
        if self.head_dim % 2:
            raise ValueError(f"head_dim ({self.head_dim}) must be even, for RoPE")
        if self.n_experts and not 1 <= self.n_active_experts <= self.n_experts:
            raise ValueError(f"n_active_experts must be from 1 to n_experts ({self.n_experts})")
        groups = self.n_expert_groups
        group_size, rest = divmod(self.n_experts, groups)
        is_enough = self.n_active_experts <= group_size * self.n_active_groups <= self.n_experts
        if rest or not is_enough or (groups > 1 and group_size < 2):
            raise ValueError(
                f"n_expert_groups ({groups}) must split n_experts into groups of at least 2, and "
                "n_active_groups of those must hold n_active_experts"
            )
        return self


def _optional_sizes() -> Any:
    """Makes the class of the `[model]` table: `Sizes`, with every field optional."""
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
    """Holds all that is needed to build a decoder. Every checkpoint stores one."""

    model_name: str
    norm_type: NormType = "compiled_rmsnorm"
    mup: Mup | None = None
    hf_model_type: str | None = None
    """The starting weights had this `model_type` in place of the family's, and exports keep it."""

    @property
    def has_rmsnorm(self) -> bool:
        return self.norm_type.endswith("rmsnorm")

    def warnings(self) -> list[str]:
        if self.hf_model_type is None:
            return super().warnings()
        return [
            *super().warnings(),
            f"The model_type {self.hf_model_type!r} is trained as {self.model_name}, whose class "
            "its config.json names. Exports keep that type. The model's own code is never run.",
        ]
