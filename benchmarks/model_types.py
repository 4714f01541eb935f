"""The decoder-only text models of the installed transformers, each as a tiny config."""

from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from maester.models.backend.modules import quietly
from maester.models.backend.tiny import add_noise, tiny_copy

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
_LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers")
_OTHER_MODALITIES = ("vision", "audio", "text_config")

_HEADS = {"head_dim": 128}
_EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2}
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"layer_group_size": 2, "first_k_dense_replace": 1},
    "bamba": {"attn_layer_indices": [1]},
    "bert-generation": {"is_decoder": True},
    "blt": {
        f"{part}_config": {"num_hidden_layers": 1}
        for part in ("patcher", "encoder", "decoder", "global")
    },
    "dbrx": {
        "attn_config": {"rope_theta": 500_000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048},
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 64, "moe_topk": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": _HEADS,
    "nemotron": {"num_key_value_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3, "block_types": ["recurrent", "attention"]},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
}
"""With its defaults alone, such a type does not run, or lacks the layers that set it apart."""


def decoder_only_types() -> list[str]:
    """Lists the causal language models, without encoders, halves of encoder-decoders, and
    multimodal models. The text models of those are types of their own."""
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    return [
        name
        for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if name not in others
        and not any(
            word in key for key in CONFIG_MAPPING[name].sub_configs for word in _OTHER_MODALITIES
        )
    ]


def default_config(model_type: str, **keys: Any) -> dict[str, Any]:
    """Returns the type's default config, which for most has the sizes of a published model."""
    with quietly():
        return CONFIG_MAPPING[model_type](**_COMPLETIONS.get(model_type, {}) | keys).to_dict()


def tiny_model(model_type: str) -> tuple[dict[str, Any], Any]:
    """Returns a tiny config with few layers but each kind of them, and its module.

    It raises an error if transformers cannot run a forward and a backward pass of that.
    """
    whole = default_config(model_type)
    key = next((key for key in _LAYER_COUNTS if whole.get(key)), None)
    candidates = [{key: count} for count in (2, 4, 6, 8, 12) if key and count < whole[key]]
    if key and len(kinds := [*dict.fromkeys(whole.get("layer_types") or [])]) > 1:
        # One of each kind is far cheaper than a whole period of them.
        candidates.insert(1, {key: len(kinds), "layer_types": kinds})
        candidates.insert(2, {key: 2 * len(kinds), "layer_types": 2 * kinds})
    for keys in [*candidates, {}]:
        try:
            config = default_config(model_type, **keys)
            if keys and _kinds(config) != _kinds(whole):
                continue
            tiny, module = tiny_copy(config)
            add_noise(module)
            with quietly():
                module(
                    input_ids=torch.arange(24).view(2, -1), use_cache=False
                ).logits.sum().backward()
        except Exception:
            if not keys:
                raise
        else:
            module.zero_grad()
            return tiny, module
    raise AssertionError


def _kinds(config: dict[str, Any]) -> list[set[Any]]:
    count = next((config[key] for key in _LAYER_COUNTS if config.get(key)), None)
    dense = config.get("first_k_dense_replace") or config.get("num_dense_layers") or 0
    return [
        {count and count > dense},
        *(set((config.get(key) or [])[:count]) for key in _LAYER_KINDS),
    ]
