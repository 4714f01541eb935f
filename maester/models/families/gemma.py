"""Gemma 3's text model."""

from functools import partial

from maester.config.architecture import Architecture
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.hf_rope import local_theta
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.norm import Norm
from maester.models.layers.rope import Rope
from maester.models.windows import periodic_layer_types, window_of, window_pattern_of

_norm = partial(Norm, offset=1)


def _block(model: Architecture, index: int) -> Block:
    window = window_of(model, index)
    return Block(
        model,
        Attention(model, qk_norm=_norm),
        FeedForward(model, "gelu_tanh"),
        norm=_norm,
        post_norms=True,
        window=window,
        rope=Rope(model.head_dim, model.rope_local_theta) if window else None,
    )


def _sizes(*shape: int) -> Table:
    return sizes(*shape) | {
        "head_dim": 256,
        "tie_embeddings": True,
        "norm_eps": 1e-6,
        "rope_theta": 1_000_000,
    }


_SMALL = {"vocab_size": 262_144, "sliding_window": 512, "max_position_embeddings": 32_768}
_LARGE = {
    "vocab_size": 262_208,
    "sliding_window": 1024,
    "max_position_embeddings": 131_072,
    "rope_scaling": {"rope_type": "linear", "factor": 8},
}
_DEBUG = {"head_dim": 32, "sliding_window": 64, "sliding_window_pattern": 2}


def _from_hf(config: Table) -> Table:
    pattern = window_pattern_of(config.get("layer_types"), config["sliding_window_pattern"])
    return {
        "sliding_window": config["sliding_window"] or 0,
        "sliding_window_pattern": pattern,
        "rope_local_theta": local_theta(config, config["rope_local_base_freq"]),
        "query_pre_attn_scalar": config["query_pre_attn_scalar"],
    }


def _to_hf(model: Architecture) -> Table:
    pattern = model.sliding_window_pattern if model.sliding_window else 1
    return {
        "sliding_window": model.sliding_window or model.max_position_embeddings,
        "sliding_window_pattern": pattern,
        "layer_types": periodic_layer_types(model.n_layers, pattern),
        "rope_local_base_freq": model.rope_local_theta,
        "query_pre_attn_scalar": model.query_pre_attn_scalar or model.head_dim,
    }


_HF = HfFormat(
    class_name="Gemma3ForCausalLM",
    model_types=("gemma3_text", "gemma3"),
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    constants={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    read_sizes=_from_hf,
    write_sizes=_to_hf,
    needs_whole_heads=True,
)

GEMMA3 = Family(
    flavors={
        "debugmodel": _sizes(128, 4, 4, 2, 384) | _DEBUG,
        "270M": _sizes(640, 18, 4, 1, 2048) | _SMALL,
        "1B": _sizes(1152, 26, 4, 1, 6912) | _SMALL,
        "4B": _sizes(2560, 34, 8, 4, 10_240) | _LARGE,
        "12B": _sizes(3840, 48, 16, 8, 15_360) | _LARGE,
        "27B": _sizes(5376, 62, 32, 16, 21_504)
        | _LARGE
        | {"head_dim": 128, "query_pre_attn_scalar": 168},
    },
    block=_block,
    norm=_norm,
    hf=_HF,
    own_sizes=frozenset(
        {"sliding_window", "sliding_window_pattern", "rope_local_theta", "query_pre_attn_scalar"}
    ),
    scaled_embeddings=True,
)

FAMILIES = {"gemma3": GEMMA3}
