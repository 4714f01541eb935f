"""transformers' models, configured without the code that is under test."""

import copy
import re

import pytest
import torch

from maester.errors import UserError
from maester.hub import fetch
from maester.models.layers.base import buffer_specs, parameter_specs
from maester.models.spec import ModelSpec

transformers = pytest.importorskip("transformers")  # `make gpu-check` does without.

SLIDING, FULL = "sliding_attention", "full_attention"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"

_COMMON = {
    "vocab_size": 305,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
}


_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "original_max_position_embeddings": 40}
_YARN |= {"factor": 8.0}
_WINDOWS = {"sliding_window": 20, "layer_types": [SLIDING, FULL, SLIDING]}
_SPARSE = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 12, "qk_rope_head_dim": 8}
_GEMMA4 = {
    "sliding_window": 20,
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 305,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
}
_MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
_GATED_SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 20,
}
# Each with its awkward options on: its class, and what it has beside the common sizes.
AWKWARD = {
    "qwen2": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
        | {"rope_parameters": _YARN | {"beta_fast": 4, "truncate": False}, "head_dim": 12},
    ),
    "mistral": ("Mistral", {"sliding_window": 20, "tie_word_embeddings": True}),
    "olmo2": ("Olmo2", {"attention_bias": True, "num_key_value_heads": 1}),
    "olmo3": (
        "Olmo3",
        _WINDOWS
        | {
            "rope_parameters": {
                FULL: _YARN | {"attention_factor": 1.3},
                SLIDING: {"rope_type": "default", "rope_theta": 900.0},
            }
        },
    ),
    "deepseek_v3": (
        "DeepseekV3",
        _SPARSE
        | _LATENT
        | {"q_lora_rank": 20, "qk_nope_head_dim": 16, "v_head_dim": 12}
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3_wide_values": (
        "DeepseekV3",
        _SPARSE
        | _LATENT
        | {"q_lora_rank": None, "qk_nope_head_dim": 4, "v_head_dim": 20, "rope_interleave": False}
        | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    ),
    "glm4_moe": (
        "Glm4Moe",
        _SPARSE | {"use_qk_norm": True, "rope_parameters": _YARN | {"partial_rotary_factor": 0.25}},
    ),
    "gpt_oss": (
        "GptOss",
        _WINDOWS
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 28}
        # Many values are clamped. In the tests none is within 1e-5 of this limit, where rounding
        # would decide whether it has a gradient.
        | {"swiglu_limit": 1.0, "swiglu_alpha": 1.3}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "gemma4": (
        "Gemma4Text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, FULL, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 10, "attention_bias": True},
    ),
    "gemma4_moe": (
        "Gemma4Text",
        _GEMMA4
        | {"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
    ),
    "qwen3_5": (
        "Qwen3_5Text",
        _DELTA_NET | {"rope_parameters": _YARN | _MROPE, "attention_bias": True},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeText",
        _DELTA_NET
        | _GATED_SHARED
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0} | _MROPE}
        | {"linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
    ),
    "qwen3_next": ("Qwen3Next", _DELTA_NET | _GATED_SHARED | {"norm_topk_prob": False}),
}
FAMILIES = ["llama3", "gemma3", "qwen3", "qwen3_moe", *AWKWARD]


def hf_config(family):
    if family in AWKWARD:
        name, own = copy.deepcopy(AWKWARD[family])
        return getattr(transformers, f"{name}Config")(**_COMMON | own)
    if family == "llama3":
        return transformers.LlamaConfig(**_COMMON, rope_parameters=dict(_LLAMA3_ROPE))
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}}
    if family == "qwen3":
        return transformers.Qwen3Config(**_COMMON, **rope)
    if family.startswith("qwen3_moe"):
        active = 6 if family.endswith("all_active") else 2
        experts = {"num_experts": 6, "num_experts_per_tok": active, "moe_intermediate_size": 24}
        normalized = not family.endswith("unnormalized")
        return transformers.Qwen3MoeConfig(**_COMMON, **rope, **experts, norm_topk_prob=normalized)
    return transformers.Gemma3TextConfig(
        **_COMMON,
        rope_parameters={key: dict(value) for key, value in _GEMMA3_ROPE.items()},
        sliding_window=20,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        query_pre_attn_scalar=24,
    )


def randomized(model):
    """Builds a model whose weights make attention sharp, and whose norms are not all alike."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        stored = model.state_dict().keys()
        for parameter in [
            *model.parameters(),
            *(y for x, y in model.named_buffers() if x in stored),
        ]:
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.1)
        for name, parameter in model.named_parameters():
            if name.endswith(".A_log"):  # Else every head would forget within a token or two.
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
    return model


def hf_model(family):
    torch.manual_seed(0)
    config = hf_config(family)
    return randomized(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


def model_with_keys(model_type, **keys):
    """Builds a tiny model with those keys of a config.json, and the common sizes otherwise."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | keys)
    return randomized(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


def multimodal_gemma(text_config):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    both = transformers.Gemma3Config(
        text_config=text_config, vision_config=vision, mm_tokens_per_image=4
    )
    return randomized(transformers.Gemma3ForConditionalGeneration(both))


def load_hf(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def hf_names(spec):
    """Maps our parameters' names to transformers'. A stack has one name, as in their memory."""
    return {k: v.hf_name.replace(".{}", "") for k, v in parameter_specs(spec.build()).items()}


def by_our_names(theirs, architecture, take=None):
    """Returns all their buffers and parameters, or `take` of each parameter, by our names."""
    named = {name: take(x) if take else x for name, x in theirs.named_parameters()}
    result, spec = {}, ModelSpec(architecture)
    for ours, name in hf_names(spec).items():
        if architecture.model_name == "gpt_oss" and ".experts." in name:
            result[ours] = _of_gpt_oss(named[name], ours)
        elif found := re.fullmatch(r"(.*\.experts\.)(gate|up|down)_proj\.weight", ours):
            stem = name[: name.index(".experts.")] + ".experts."
            stacks = *named[f"{stem}gate_up_proj"].chunk(2, dim=1), named[f"{stem}down_proj"]
            result[ours] = stacks[["gate", "up", "down"].index(found[2])]
        else:
            result[ours] = named.pop(name)
        if ".linear_attn.in_proj_qkv." in name or ".linear_attn.conv1d." in name:
            rows = by_key_head(result[ours], theirs.config.get_text_config())
            result[ours] = rows.flatten() if "conv1d" in name else rows
    assert all(".experts." in name for name in named)
    for ours, each in {} if take else buffer_specs(spec.build()).items():
        result[ours] = theirs.get_buffer(each.hf_name)
    return result


def _of_gpt_oss(stack, our_name):
    """Its experts have their outputs last, and there the gate's take turns with `up_proj`'s."""
    if ".down_" not in our_name:
        stack = stack[..., int(".up_" in our_name) :: 2]
    return stack.flatten() if our_name.endswith("_bias") else stack.mT


def by_key_head(rows, config):
    """Sorts a DeltaNet's rows, which are all queries, all keys and all values, by key head."""
    heads = config.linear_num_key_heads
    keys = heads * config.linear_key_head_dim
    parts = rows.split([keys, keys, len(rows) - 2 * keys])
    return torch.cat([part.chunk(heads)[head] for head in range(heads) for part in parts])


def downloaded(name, weights=True):
    try:
        return fetch(name, ["*.json", "*.txt", *["*.safetensors"] * weights], "the test")
    except UserError as error:
        pytest.skip(f"Cannot download {name}: {error}")
