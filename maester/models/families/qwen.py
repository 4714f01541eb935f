"""Qwen3, and Qwen3-MoE, in which every block has experts."""

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.moe import MoE
from maester.models.layers.norm import Norm

_COMMON = {"norm_eps": 1e-6, "rope_theta": 1_000_000}
_PUBLISHED = _COMMON | {"head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
_HF_DEFAULTS = LLAMA_HF.defaults | {"max_position_embeddings": 32_768}
_HF_CONSTANTS = {"hidden_act": "silu", "attention_bias": False, "use_sliding_window": False}


def _block(model: Architecture, index: int) -> Block:
    return Block(model, Attention(model, qk_norm=Norm), FeedForward(model))


def _moe_block(model: Architecture, index: int) -> Block:
    return Block(model, Attention(model, qk_norm=Norm), MoE(model), ffn_name="moe")


QWEN3 = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 384) | _COMMON,
        "0.6B": sizes(1024, 28, 16, 8, 3072) | _PUBLISHED | {"tie_embeddings": True},
        "1.7B": sizes(2048, 28, 16, 8, 6144) | _PUBLISHED | {"tie_embeddings": True},
        "4B": sizes(2560, 36, 32, 8, 9728) | _PUBLISHED | {"tie_embeddings": True},
        "8B": sizes(4096, 36, 32, 8, 12_288) | _PUBLISHED,
        "14B": sizes(5120, 40, 40, 8, 17_408) | _PUBLISHED,
        "32B": sizes(5120, 64, 64, 8, 25_600) | _PUBLISHED,
    },
    block=_block,
    hf=HfFormat(
        class_name="Qwen3ForCausalLM",
        model_types=("qwen3",),
        defaults=_HF_DEFAULTS | {"head_dim": 128},
        constants=_HF_CONSTANTS,
    ),
)

_MOE_SIZES = {
    "ffn_dim": "moe_intermediate_size",
    "n_experts": "num_experts",
    "n_active_experts": "num_experts_per_tok",
    "norm_topk_prob": "norm_topk_prob",
    "router_aux_loss_coef": "router_aux_loss_coef",
}


def moe_sizes(count: int, active: int, aux_loss: float) -> Table:
    return {"n_experts": count, "n_active_experts": active, "router_aux_loss_coef": aux_loss}


def read_moe_sizes(config: Table) -> Table:
    found = {ours: config[theirs] for ours, theirs in _MOE_SIZES.items()}
    renamed = config.get("num_local_experts", found["n_experts"])  # Version 5's name.
    return found | {"n_experts": renamed}


def write_moe_sizes(model: Architecture) -> Table:
    if model.router_bias_rate:
        raise UserError(
            "A model with a router bias cannot be exported, as transformers' Qwen models have "
            "none. Train its last steps with model.router_bias_rate = 0."
        )
    return {theirs: getattr(model, ours) for ours, theirs in _MOE_SIZES.items()}


_MOE_DEFAULTS = {
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
}
_MOE_HF = HfFormat(
    class_name="Qwen3MoeForCausalLM",
    model_types=("qwen3_moe",),
    defaults=_HF_DEFAULTS | _MOE_DEFAULTS,
    constants=_HF_CONSTANTS | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    read_sizes=read_moe_sizes,
    write_sizes=write_moe_sizes,
)

QWEN3_MOE = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 192) | _COMMON | moe_sizes(8, 2, 0.05),
        "30B-A3B": sizes(2048, 48, 32, 4, 768) | _PUBLISHED | moe_sizes(128, 8, 0.001),
        "235B-A22B": sizes(4096, 94, 64, 4, 1536) | _PUBLISHED | moe_sizes(128, 8, 0.001),
    },
    block=_moe_block,
    hf=_MOE_HF,
    own_sizes=frozenset({*_MOE_SIZES, "router_bias_rate"} - {"ffn_dim"}),
)

FAMILIES = {"qwen3": QWEN3, "qwen3_moe": QWEN3_MOE}
