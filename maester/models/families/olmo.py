"""OLMo 2, and OLMo 3, which adds windows. Their norms come after the sublayers."""

from dataclasses import replace

from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import local_theta
from maester.models.layers.attention import Attention
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.norm import Norm
from maester.models.layers.rope import Rope
from maester.models.windows import FULL, SLIDING, periodic_layer_types, window_of, window_pattern_of


class AllHeadsNorm(Norm):
    """Normalizes all of a token's heads together, although a tensor rank has only some."""

    def __init__(self, model: Architecture, heads: int):
        if not model.has_rmsnorm:
            raise UserError(f"{model.model_name} needs an RMSNorm as its norm_type.")
        super().__init__(model, heads * model.head_dim, split="colwise", heads=heads)
        self._ranks = 1

    def forward(self, x: Tensor) -> Tensor:
        in_float32 = x.float()
        mean_square = self.sum_over_ranks(in_float32.square().mean(-1, keepdim=True)) / self._ranks
        return (in_float32 * (mean_square + self.eps).rsqrt() * self.value().float()).to(x.dtype)

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        self._ranks = ranks


class OlmoAttention(Attention):
    def __init__(self, model: Architecture):
        super().__init__(model, bias=model.attention_bias, output_bias=model.attention_bias)
        self.q_norm = AllHeadsNorm(model, model.n_heads)
        self.k_norm = AllHeadsNorm(model, model.n_kv_heads)

    def heads(self, x: Tensor, norm: Layer | None) -> Tensor:
        return super().heads(x if norm is None else norm(x), None)


def _block(model: Architecture, index: int) -> Block:
    window = window_of(model, index)
    theta = model.options.get("rope_local_theta")
    return Block(
        model,
        OlmoAttention(model),
        FeedForward(model),
        pre_norms=False,
        post_norms=True,
        window=window,
        rope=Rope(model.head_dim, float(theta or model.rope_theta)) if window else None,
    )


def _bias_from_hf(config: Table) -> Table:
    return {"attention_bias": config["attention_bias"]}


def _bias_to_hf(model: Architecture) -> Table:
    return {"attention_bias": model.attention_bias}


def _from_hf(config: Table) -> Table:
    full = ((config.get("rope_parameters") or {}).get(FULL) or config).get("rope_theta")
    local = local_theta(config, config["rope_theta"])
    return _bias_from_hf(config) | {
        "sliding_window": config["sliding_window"] or 0,
        "sliding_window_pattern": window_pattern_of(config.get("layer_types"), 4),
        "options": {"rope_local_theta": 0.0 if local == full else float(local)},
    }


def _to_hf(model: Architecture) -> Table:
    """Returns OLMo 3's own keys, among them transformers 5's `rope_parameters`.

    From version 4's keys alone, version 5 would give the windowed blocks its default RoPE.
    """
    pattern = model.sliding_window_pattern if model.sliding_window else 1
    local = model.options["rope_local_theta"] or model.rope_theta
    return _bias_to_hf(model) | {
        "sliding_window": model.sliding_window or model.max_position_embeddings,
        "layer_types": periodic_layer_types(model.n_layers, pattern),
        "rope_parameters": {
            FULL: model.rope_scaling.in_use() | {"rope_theta": model.rope_theta},
            SLIDING: {"rope_type": "default", "rope_theta": local},
        },
    }


_COMMON = {"norm_eps": 1e-6, "rope_theta": 500_000}
_DEFAULTS = LLAMA_HF.defaults | {"rms_norm_eps": 1e-5, "attention_bias": False}
_OLMO2_SIZES = _COMMON | {"vocab_size": 100_352, "max_position_embeddings": 4096}
_OLMO3_SIZES = _COMMON | {
    "vocab_size": 100_278,
    "max_position_embeddings": 65_536,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "rope_scaling": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 8192},
}
_HF = HfFormat(
    class_name="Olmo2ForCausalLM",
    model_types=("olmo2",),
    defaults=_DEFAULTS,
    constants={"hidden_act": "silu"},
    read_sizes=_bias_from_hf,
    write_sizes=_bias_to_hf,
)

OLMO2 = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 384) | _COMMON,
        "1B": sizes(2048, 16, 16, 16, 8192) | _OLMO2_SIZES,
        "7B": sizes(4096, 32, 32, 32, 11_008) | _OLMO2_SIZES,
        "13B": sizes(5120, 40, 40, 40, 13_824) | _OLMO2_SIZES,
        "32B": sizes(5120, 64, 40, 8, 27_648) | _OLMO2_SIZES,
    },
    block=_block,
    own_sizes=frozenset({"attention_bias"}),
    hf=_HF,
)

OLMO3 = Family(
    flavors={
        "debugmodel": OLMO2.flavors["debugmodel"]
        | {"sliding_window": 64, "sliding_window_pattern": 2},
        "7B": sizes(4096, 32, 32, 32, 11_008) | _OLMO3_SIZES,
        "32B": sizes(5120, 64, 40, 8, 27_648) | _OLMO3_SIZES,
    },
    block=_block,
    own_sizes=frozenset({"attention_bias", "sliding_window", "sliding_window_pattern"}),
    options={"rope_local_theta": 0.0},
    hf=replace(
        _HF,
        class_name="Olmo3ForCausalLM",
        model_types=("olmo3",),
        defaults=_DEFAULTS | {"rope_theta": 500_000, "sliding_window": 4096},
        read_sizes=_from_hf,
        write_sizes=_to_hf,
    ),
)

FAMILIES = {"olmo2": OLMO2, "olmo3": OLMO3}
