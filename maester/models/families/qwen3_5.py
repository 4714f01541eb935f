"""Qwen3.5 and Qwen3-Next, in which most blocks have a Gated DeltaNet in place of attention."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.kernels.attention import Mask
from maester.models.families import qwen
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import rotary_share
from maester.models.layers.attention import Attention
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.deltanet import DeltaSizes, FusedGatedDeltaNet, GatedDeltaNet
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import Linear
from maester.models.layers.moe import MoE, Routing
from maester.models.layers.norm import Norm
from maester.models.layers.rope import partial_rope, rotate
from maester.models.windows import FULL, window_pattern_of

_INTERVAL = "full_attention_interval"
_KEY_HEADS, _VALUE_HEADS = "linear_num_key_heads", "linear_num_value_heads"
_DELTA_SIZES = {
    _KEY_HEADS: 16,
    _VALUE_HEADS: 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
"""These are transformers' names and defaults for the fields of `DeltaSizes`, in their order."""
_OPTIONS = _DELTA_SIZES | {_INTERVAL: 4}
_SHARED_WIDTH = "shared_expert_intermediate_size"

_norm = partial(Norm, offset=1)


class GatedAttention(Attention):
    """Multiplies each head's result by a gate, whose logits follow its query in `q_proj`."""

    def __init__(self, model: Architecture):
        bias = model.attention_bias
        super().__init__(model, _norm, bias, output_bias=bias)
        self.q_proj = Linear(model.dim, 2 * model.n_heads * model.head_dim, "colwise", bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Tensor:
        both, k, v = self.project(x)
        q, gate = (each.flatten(2) for each in both.unflatten(-1, (-1, 2, self.head_dim)).unbind(3))
        q = rotate(self.heads(q, self.q_norm), cos, sin)
        k = rotate(self.heads(k, self.k_norm), cos, sin)
        result = self.dot_product(q, k, self.heads(v, None).contiguous(), mask)
        return self.o_proj(result.flatten(2) * gate.sigmoid())

    def footprint(self, work: Workload) -> Footprint:
        """Backward also needs the gate, and the result from before it."""
        queries = self.dot_product.widths(work.tensor)[0] * work.itemsize
        return combined([Footprint(2 * queries, queries), super().footprint(work)])


class GatedSharedMoE(MoE):
    """Has one shared expert, whose result each token weighs by a gate."""

    shared_experts: FeedForward

    def __init__(self, model: Architecture):
        super().__init__(model)
        self.shared_experts = FeedForward(model.changed(ffn_dim=_shared_width(model)))
        self.shared_expert_gate = Linear(model.dim, 1, role="matrix", has_fixed_outputs=True)
        self.hf_names = {**MoE.hf_names, "shared_experts": "shared_expert"}

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x)
        result = self.routed(x, weights, routing)
        return result + self.shared_expert_gate(x).sigmoid() * self.shared_experts(x), routing

    def footprint(self, work: Workload) -> Footprint:
        return combined([Footprint(self.dim * work.itemsize), super().footprint(work)])


def _shared_width(model: Architecture) -> int:
    return model.dense_ffn_dim or model.ffn_dim


def _delta_sizes(model: Architecture) -> DeltaSizes:
    for key in _OPTIONS:
        if int(model.options[key]) < 1:
            raise UserError(f"model.options.{key} must be at least 1.")
    found = DeltaSizes(*(int(model.options[key]) for key in _DELTA_SIZES))
    if found.value_heads % found.key_heads:
        raise UserError(
            f"model.options.{_KEY_HEADS} ({found.key_heads}) must divide {_VALUE_HEADS} "
            f"({found.value_heads})."
        )
    return found


def _layer_types(layers: int, interval: int) -> list[str]:
    return ["linear_attention" if (index + 1) % interval else FULL for index in range(layers)]


def _block(
    model: Architecture,
    index: int,
    feed_forward: Layer,
    ffn_name: str = "feed_forward",
    delta_net: type[GatedDeltaNet] = GatedDeltaNet,
) -> Block:
    delta_sizes = _delta_sizes(model)
    is_linear = (index + 1) % int(model.options[_INTERVAL])
    mixer = delta_net(model, delta_sizes) if is_linear else GatedAttention(model)
    rope = partial_rope(model)
    block = Block(model, mixer, feed_forward, ffn_name=ffn_name, norm=_norm, rope=rope)
    if is_linear:
        block.hf_names = {**block.hf_names, "attention": "linear_attn"}
    return block


def _dense_block(model: Architecture, index: int) -> Block:
    return _block(model, index, FeedForward(model))


def _moe_block(model: Architecture, index: int) -> Block:
    return _block(model, index, GatedSharedMoE(model), "moe")


def _next_block(model: Architecture, index: int) -> Block:
    return _block(model, index, GatedSharedMoE(model), "moe", FusedGatedDeltaNet)


def _from_hf(config: Table) -> Table:
    interval = window_pattern_of(config.get("layer_types"), config[_INTERVAL], _layer_types)
    return {
        "partial_rotary_factor": rotary_share(config, 0.25),
        "attention_bias": config["attention_bias"],
        "options": {key: config[key] for key in _DELTA_SIZES} | {_INTERVAL: interval},
    }


def _to_hf(model: Architecture) -> Table:
    return model.options | {
        "partial_rotary_factor": model.partial_rotary_factor,
        "attention_bias": model.attention_bias,
        "layer_types": _layer_types(model.n_layers, int(model.options[_INTERVAL])),
    }


def _next_from_hf(config: Table) -> Table:
    return _from_hf(config) | qwen.read_moe_sizes(config) | {"dense_ffn_dim": config[_SHARED_WIDTH]}


def _next_to_hf(model: Architecture) -> Table:
    return _to_hf(model) | qwen.write_moe_sizes(model) | {_SHARED_WIDTH: _shared_width(model)}


def _moe_from_hf(config: Table) -> Table:
    """Qwen3.5's router always normalizes its weights, whatever the config says."""
    return _next_from_hf(config) | {"norm_topk_prob": True}


def _moe_to_hf(model: Architecture) -> Table:
    return _next_to_hf(model) | {"norm_topk_prob": ...}


def _miniature(model: Architecture) -> Table:
    """Makes every second block a DeltaNet, if the model has any."""
    interval = min(2, int(model.options[_INTERVAL]))
    return {"options": model.options | {_INTERVAL: interval}}


def _widened(model: Architecture, ratio: float) -> Table:
    found = _delta_sizes(model)
    key_heads = max(1, round(found.key_heads * ratio))
    return {
        "options": model.options | {_KEY_HEADS: key_heads, _VALUE_HEADS: key_heads * found.group}
    }


def _value_heads(count: int) -> Table:
    return {"options": {_VALUE_HEADS: count}}


_COMMON = {"norm_eps": 1e-6, "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
_PUBLISHED = _COMMON | {"head_dim": 256, "vocab_size": 248_320, "max_position_embeddings": 262_144}
_TIED = _PUBLISHED | {"tie_embeddings": True}
_DEBUG = _COMMON | {"options": dict(zip(_DELTA_SIZES, (4, 8, 16, 16, 4), strict=True))}
_SPARSE_DEBUG = sizes(128, 4, 4, 2, 96) | _DEBUG | qwen.moe_sizes(8, 2, 0.05)

_HF = HfFormat(
    class_name="Qwen3_5ForCausalLM",
    model_types=("qwen3_5_text", "qwen3_5"),
    defaults=LLAMA_HF.defaults
    | _OPTIONS
    | {"max_position_embeddings": 32_768, "head_dim": 256, "num_key_value_heads": 4}
    | {"vocab_size": 248_320, "attention_bias": False},
    constants={"hidden_act": "silu"},
    read_sizes=_from_hf,
    write_sizes=_to_hf,
    is_unused=lambda name, model: name.startswith("mtp."),
    forced_tokenizer="Qwen3_5Tokenizer",
)
_MOE_DEFAULTS = _HF.defaults | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    _SHARED_WIDTH: 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.001,
}

QWEN3_5 = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 384) | _DEBUG,
        "0.8B": sizes(1024, 24, 8, 2, 3584) | _TIED | _value_heads(16),
        "2B": sizes(2048, 24, 8, 2, 6144) | _TIED | _value_heads(16),
        "4B": sizes(2560, 32, 16, 4, 9216) | _TIED,
        "9B": sizes(4096, 32, 16, 4, 12_288) | _PUBLISHED,
        "27B": sizes(5120, 64, 24, 4, 17_408) | _PUBLISHED | _value_heads(48),
    },
    block=_dense_block,
    norm=_norm,
    own_sizes=frozenset({"partial_rotary_factor", "attention_bias"}),
    options=_OPTIONS,
    hf=_HF,
    miniature=_miniature,
    widened=_widened,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    flavors={
        "debugmodel": _SPARSE_DEBUG,
        "35B-A3B": sizes(2048, 40, 16, 2, 512) | _PUBLISHED | qwen.moe_sizes(256, 8, 0.001),
        "122B-A10B": sizes(3072, 48, 32, 2, 1024)
        | _PUBLISHED
        | qwen.moe_sizes(256, 8, 0.001)
        | _value_heads(64),
        "397B-A17B": sizes(4096, 60, 32, 2, 1024)
        | _PUBLISHED
        | qwen.moe_sizes(512, 10, 0.001)
        | _value_heads(64),
    },
    block=_moe_block,
    own_sizes=QWEN3_5.own_sizes | qwen.QWEN3_MOE.own_sizes - {"norm_topk_prob"} | {"dense_ffn_dim"},
    hf=replace(
        _HF,
        class_name="Qwen3_5MoeForCausalLM",
        model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
        defaults=_MOE_DEFAULTS,
        read_sizes=_moe_from_hf,
        write_sizes=_moe_to_hf,
    ),
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    flavors={
        "debugmodel": _SPARSE_DEBUG,
        "80B-A3B": sizes(2048, 48, 16, 2, 512)
        | _PUBLISHED
        | qwen.moe_sizes(512, 10, 0.001)
        | {"vocab_size": 151_936},
    },
    block=_next_block,
    own_sizes=QWEN3_5_MOE.own_sizes | {"norm_topk_prob"},
    hf=replace(
        _HF,
        class_name="Qwen3NextForCausalLM",
        model_types=("qwen3_next",),
        defaults=_MOE_DEFAULTS
        | {"vocab_size": 151_936, "num_experts": 512, "num_experts_per_tok": 10},
        constants=_HF.constants | {"decoder_sparse_step": 1, "mlp_only_layers": []},
        read_sizes=_next_from_hf,
        write_sizes=_next_to_hf,
        forced_tokenizer=None,
    ),
)

FAMILIES = {"qwen3_5": QWEN3_5, "qwen3_5_moe": QWEN3_5_MOE, "qwen3_next": QWEN3_NEXT}
