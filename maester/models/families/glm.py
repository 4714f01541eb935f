"""GLM-4.5: DeepSeek-V3's experts, with grouped-query attention that rotates part of each head."""

from maester.config.architecture import Architecture
from maester.models.families import deepseek
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import rotary_share
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.norm import Norm
from maester.models.layers.rope import partial_rope


def _block(model: Architecture, index: int) -> Block:
    qk_norm = Norm if model.options["use_qk_norm"] else None
    attention = Attention(model, qk_norm, bias=model.attention_bias)
    return deepseek.moe_block(model, index, attention, partial_rope(model))


def _from_hf(config: Table) -> Table:
    own = {"partial_rotary_factor": rotary_share(config, 0.5)}
    return (
        deepseek.read_moe_sizes(config) | own | {"options": {"use_qk_norm": config["use_qk_norm"]}}
    )


def _to_hf(model: Architecture) -> Table:
    own = {"partial_rotary_factor": model.partial_rotary_factor}
    return deepseek.write_moe_sizes(model) | own | model.options


_COMMON = {"rope_theta": 1_000_000, "partial_rotary_factor": 0.5, "attention_bias": True}
_PUBLISHED = _COMMON | {"vocab_size": 151_552, "head_dim": 128, "max_position_embeddings": 131_072}
_AIR_EXPERTS = deepseek.moe_sizes(128, 8, dense_layers=1, dense_dim=10_944, scaling=1.0)
_AIR = sizes(4096, 46, 96, 8, 1408) | _AIR_EXPERTS
_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131_072, "num_key_value_heads": 8}

GLM4_MOE = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 96)
        | deepseek.moe_sizes(8, 2, dense_layers=1, dense_dim=384, scaling=1.0)
        | _COMMON,
        "106B-A12B": _AIR | _PUBLISHED,
        "355B-A32B": sizes(5120, 92, 96, 8, 1536)
        | deepseek.moe_sizes(160, 8, dense_layers=3, dense_dim=12_288, scaling=2.5)
        | _PUBLISHED
        | {"options": {"use_qk_norm": True}},
    },
    block=_block,
    own_sizes=deepseek.OWN_SIZES | {"partial_rotary_factor"},
    options={"use_qk_norm": False},
    hf=HfFormat(
        class_name="Glm4MoeForCausalLM",
        model_types=("glm4_moe",),
        defaults=LLAMA_HF.defaults
        | deepseek.moe_hf_defaults(_AIR)
        | _DEFAULTS
        | {"use_qk_norm": False},
        constants={"hidden_act": "silu"},
        read_sizes=_from_hf,
        write_sizes=_to_hf,
        is_unused=deepseek.is_mtp_tensor,
    ),
)

FAMILIES = {"glm4_moe": GLM4_MOE}
