"""Llama 2, Llama 3 (at 3.1's and 3.2's sizes and RoPE scaling) and SmolLM2."""

from dataclasses import replace

from maester.config.architecture import Architecture
from maester.models.family import Family, HfFormat, Table, sizes
from maester.models.layers.attention import Attention
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward


def _block(model: Architecture, index: int) -> Block:
    return Block(model, Attention(model), FeedForward(model))


def _llama3(rope_factor: float, tied: bool) -> Table:
    return {
        "vocab_size": 128_256,
        "tie_embeddings": tied,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000,
        "rope_scaling": {"rope_type": "llama3", "factor": rope_factor},
    }


_DEBUG = sizes(128, 4, 4, 2, 384)
_LLAMA2 = {"vocab_size": 32_000, "max_position_embeddings": 4096}
_SMOLLM2 = {"tie_embeddings": True, "rope_theta": 100_000}

LLAMA_HF = HfFormat(
    class_name="LlamaForCausalLM",
    model_types=("llama",),
    defaults={
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "tie_word_embeddings": False,
    },
    constants={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    needs_whole_heads=True,
)

LLAMA3 = Family(
    flavors={
        "debugmodel": _DEBUG | {"rope_theta": 500_000},
        "1B": sizes(2048, 16, 32, 8, 8192) | _llama3(32, tied=True),
        "3B": sizes(3072, 28, 24, 8, 8192) | _llama3(32, tied=True),
        "8B": sizes(4096, 32, 32, 8, 14_336) | _llama3(8, tied=False),
        "70B": sizes(8192, 80, 64, 8, 28_672) | _llama3(8, tied=False),
        "405B": sizes(16_384, 126, 128, 8, 53_248) | _llama3(8, tied=False),
    },
    block=_block,
    hf=LLAMA_HF,
)

LLAMA2 = replace(
    LLAMA3,
    flavors={
        "debugmodel": _DEBUG | {"n_kv_heads": 4},
        "7B": sizes(4096, 32, 32, 32, 11_008) | _LLAMA2,
        "13B": sizes(5120, 40, 40, 40, 13_824) | _LLAMA2,
        "70B": sizes(8192, 80, 64, 8, 28_672) | _LLAMA2,
    },
)

SMOLLM2 = replace(
    LLAMA3,
    flavors={
        "debugmodel": _DEBUG | _SMOLLM2,
        "135M": sizes(576, 30, 9, 3, 1536) | _SMOLLM2 | {"vocab_size": 49_152},
    },
)

FAMILIES = {"llama3": LLAMA3, "llama2": LLAMA2, "smollm2": SMOLLM2}
