"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from maester.config.architecture import Architecture
from maester.models.families.llama import LLAMA_HF
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.windows import FULL, SLIDING, window_pattern_of


def _block(model: Architecture, index: int) -> Block:
    is_windowed = index >= int(model.options["max_window_layers"])
    window = model.sliding_window if is_windowed else 0
    return Block(model, Attention(model, bias=True), FeedForward(model), window=window)


def _layer_types(layers: int, first_windowed: int) -> list[str]:
    return [FULL if index < first_windowed else SLIDING for index in range(layers)]


def _from_hf(config: Table) -> Table:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    first_windowed = window_pattern_of(
        config.get("layer_types"), config["max_window_layers"], _layer_types, lowest=0
    )
    return {
        "sliding_window": window or 0,
        "options": {"max_window_layers": first_windowed if window else 0},
    }


def _to_hf(model: Architecture) -> Table:
    return {
        "use_sliding_window": bool(model.sliding_window),
        "sliding_window": model.sliding_window or None,
        **model.options,
    }


_COMMON = {"norm_eps": 1e-6, "rope_theta": 1_000_000}
_SMALL = _COMMON | {
    "vocab_size": 151_936,
    "tie_embeddings": True,
    "max_position_embeddings": 32_768,
}
_LARGE = _COMMON | {"vocab_size": 152_064, "max_position_embeddings": 131_072}
_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

QWEN2 = Family(
    flavors={
        "debugmodel": sizes(128, 4, 4, 2, 384) | _COMMON,
        "0.5B": sizes(896, 24, 14, 2, 4864) | _SMALL,
        "1.5B": sizes(1536, 28, 12, 2, 8960) | _SMALL | {"max_position_embeddings": 131_072},
        "3B": sizes(2048, 36, 16, 2, 11_008) | _SMALL,
        "7B": sizes(3584, 28, 28, 4, 18_944) | _LARGE,
        "14B": sizes(5120, 48, 40, 8, 13_824) | _LARGE | {"norm_eps": 1e-5},
        "32B": sizes(5120, 64, 40, 8, 27_648) | _LARGE | {"norm_eps": 1e-5},
        "72B": sizes(8192, 80, 64, 8, 29_568) | _LARGE | {"norm_eps": 1e-5},
    },
    block=_block,
    own_sizes=frozenset({"sliding_window"}),
    options={"max_window_layers": 0},
    miniature=lambda model: {
        "options": {"max_window_layers": min(1, int(model.options["max_window_layers"]))}
    },
    hf=HfFormat(
        class_name="Qwen2ForCausalLM",
        model_types=("qwen2",),
        defaults=LLAMA_HF.defaults | _DEFAULTS,
        constants={"hidden_act": "silu"},
        read_sizes=_from_hf,
        write_sizes=_to_hf,
        forced_tokenizer="Qwen2Tokenizer",
    ),
)

FAMILIES = {"qwen2": QWEN2}
