"""How transformers spells an architecture and its parameters' names."""

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.models.family import Table
from maester.models.registry import FAMILIES, family_of, make_architecture

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "max_position_embeddings": "max_position_embeddings",
    "rope_theta": "rope_theta",
}
_MODULES = {
    "tok_embeddings": "embed_tokens",
    "attention": "self_attn",
    "feed_forward": "mlp",
    "moe": "mlp",
}


def hf_parameter_name(name: str, model: Architecture) -> str:
    if name == "output.weight":
        return "lm_head.weight"
    names = {**_MODULES, **family_of(model.model_name).hf_block_names}
    parts = name.replace(".router.", ".").split(".")
    return ".".join(["model", *(names.get(part, part) for part in parts)])


def hf_tensor_names(name: str, model: Architecture) -> list[str]:
    """In its files, a stack of experts is a tensor for each."""
    before, experts, after = hf_parameter_name(name, model).partition(".experts.")
    return (
        [f"{before}{experts}{n}.{after}" for n in range(model.n_experts)] if experts else [before]
    )


def architecture_to_hf(model: Architecture) -> Table:
    """A config.json with RoPE in transformers 4's keys, which version 5 reads too. Version 4
    would silently ignore version 5's `rope_parameters`."""
    family = family_of(model.model_name)
    if not model.has_rmsnorm:
        raise UserError(
            f"A model with norm_type {model.norm_type!r} cannot be exported: "
            f"transformers' {family.hf_class} has only RMSNorm."
        )
    if model.dim % model.n_heads:
        raise UserError(
            f"A model whose n_heads ({model.n_heads}) does not divide its dim ({model.dim}) "
            "cannot be exported: transformers refuses it."
        )
    if model.router_bias_rate:
        raise UserError(
            f"A model with a router bias cannot be exported, as transformers' {family.hf_class} "
            "has none. Train its last steps with model.router_bias_rate = 0."
        )
    scaling = model.rope_scaling
    return {
        "architectures": [family.hf_class],
        "model_type": family.hf_model_types[0],
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "rope_scaling": None if scaling.rope_type == "default" else scaling.in_use(),
        **family.sizes_to_hf(model),
        **family.hf_constants,
    }


def architecture_from_hf(config: Table) -> Architecture:
    """Read a config.json of transformers 4 or 5. Of a multimodal model, take the text model."""
    kind = config.get("model_type")
    name = next((name for name, f in FAMILIES.items() if kind in f.hf_model_types), None)
    if name is None:
        known = sorted({kind for family in FAMILIES.values() for kind in family.hf_model_types})
        raise UserError(f"its model_type is {kind!r}, and Maester has {', '.join(known)}.")
    if config.get("quantization_config"):
        raise UserError("it is quantized. Use the unquantized weights.")
    family = FAMILIES[name]
    outer = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
    text = family.hf_defaults | (config.get("text_config") or config) | outer
    for key, value in family.hf_constants.items():
        if (text.get(key, value) or None) != (value or None):
            raise UserError(f"it has {key} = {text[key]!r}, and Maester has only {value!r}.")

    sizes = {ours: text[theirs] for ours, theirs in _SIZES.items() if text.get(theirs) is not None}
    parameters = text.get("rope_parameters") or {}
    rope = (parameters.get("full_attention") or parameters) | (text.get("rope_scaling") or {})
    rope.pop("sliding_attention", None)
    sizes["rope_theta"] = rope.pop("rope_theta", sizes["rope_theta"])
    rope.setdefault("rope_type", rope.pop("type", "default"))
    own = family.sizes_from_hf(text)
    return make_architecture({**sizes, **own, "rope_scaling": rope, "model_name": name})
