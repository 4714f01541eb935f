"""The jobs whose steps `make bench-cuda` models."""

import json
from typing import NamedTuple


class TitanOptions(NamedTuple):
    microbatch: int
    checkpointing: str
    reshard: str
    reduce: str
    """Gradients are reduced after "each" microbatch, or "once" in a step."""

    def __str__(self):
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items())


class Workload(NamedTuple):
    recipe: str
    ranks: int
    global_batch: int
    settings: tuple[tuple[str, object], ...] = ()
    titan_options: tuple[TitanOptions, ...] = ()
    """torchtitan gets the fastest of these that fits the card."""
    inference: str | None = None
    """If this is "scoring" or "generation", the recipe only names the model."""


def _fresh(name, flavor, ranks, sequences, **more):
    """Pretrains a model with the default settings, on that many sequences a rank."""
    settings = {"model_name": name, "flavor": flavor, "seq_len": 4096, **more}
    return Workload("gemma3_1b", ranks, ranks * sequences, tuple(settings.items()))


_SPARSE = {"expert_parallel_degree": 8}
_LONG = {"seq_len": 32_768, "context_parallel_degree": 4}
LLAMA_8B = {
    "model_type": "llama",
    **{"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256},
    "max_position_embeddings": 8192,
}


def through_transformers(config):
    """Returns the settings that put transformers' module for that config in a recipe's model."""
    return {"model_name": "transformers", "flavor": "custom", "model.config": json.dumps(config)}


RECIPES = {
    "llama3_8b": Workload(
        "llama3_8b",
        64,
        128,
        titan_options=(
            TitanOptions(1, "none", "never", "each"),
            TitanOptions(1, "selective", "never", "once"),
        ),
    ),
    "qwen3_30b_a3b": Workload(
        "qwen3_30b_a3b",
        64,
        256,
        titan_options=(
            TitanOptions(2, "none", "never", "each"),
            TitanOptions(2, "selective", "never", "once"),
        ),
    ),
    "gemma3_1b": Workload("gemma3_1b", 8, 128),
    "smollm2_135m": Workload("smollm2_135m", 1, 128),
    "llama3_8b_qlora": Workload("llama3_8b_qlora", 1, 8),
}
# No kernel or setting was chosen for these.
OTHERS = {
    "llama3_70b": Workload("llama3_70b", 64, 128),
    "llama3_8b_transformers": Workload(
        "llama3_8b", 64, 128, tuple(through_transformers(LLAMA_8B).items())
    ),
    "gemma3_27b": Workload("gemma3_27b", 256, 512),
    "qwen2_0.5b": _fresh("qwen2", "0.5B", 8, 16),
    "qwen2_32b": _fresh("qwen2", "32B", 128, 4),
    "qwen3_1.7b": _fresh("qwen3", "1.7B", 8, 8),
    "qwen3_5_9b": _fresh("qwen3_5", "9B", 64, 2, seq_len=8192),
    "qwen3_5_35b_a3b": Workload("qwen3_5_35b_a3b", 64, 256),
    "mistral_12b": _fresh("mistral", "12B", 32, 4),
    "olmo2_1b": _fresh("olmo2", "1B", 8, 16),
    "olmo3_32b": _fresh("olmo3", "32B", 128, 2, seq_len=8192),
    "deepseek_16b_a3b": _fresh("deepseek_v3", "16B-A3B", 16, 8, **_SPARSE),
    "glm_106b_a12b": _fresh("glm4_moe", "106B-A12B", 128, 4, **_SPARSE),
    "gpt_oss_20b": _fresh("gpt_oss", "20B", 16, 4, **_SPARSE),
    "gemma4_e2b": _fresh("gemma4", "E2B", 8, 8),
    "gemma4_26b_a4b": _fresh("gemma4", "26B-A4B", 64, 4, **_SPARSE),
    "gemma3_4b_sft": Workload("gemma3_4b_sft", 8, 32),
    "distillation": _fresh("llama3", "1B", 8, 8, **{"distillation.teacher": "8B"}),
    "speech_stage2": Workload("speech_stage2", 8, 64),
    "long_context": Workload("llama3_8b", 64, 32, tuple(_LONG.items())),
    **{
        f"{kind}_{name}": Workload(recipe, 1, 1, inference=kind)
        for kind in ("scoring", "generation")
        for name, recipe in {"135m": "smollm2_135m", "8b": "llama3_8b_qlora"}.items()
    },
}
WORKLOADS = RECIPES | OTHERS
