"""How transformers spells an architecture and its parameters' names."""

from torch import Tensor

from maester.config.architecture import BACKEND, Architecture
from maester.errors import UserError, first_line
from maester.models.backend.family import architecture_from_config
from maester.models.decoder import Decoder
from maester.models.family import Family, HfFormat, Table
from maester.models.hf_rope import rope_of, rotary_share, without_ignored_keys
from maester.models.layers.base import parameter_specs
from maester.models.layers.parameters import ParameterSpec
from maester.models.registry import FAMILIES, family_of, make_architecture
from maester.models.windows import FULL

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
_USUALLY_ABSENT = {"attention_dropout": 0.0, "per_layer_config": None, "is_causal": True}
"""Any model in transformers obeys these keys. A family that reads one has a default for it."""
_SMALLEST_GAIN = 1 / 8


def fold_multiplier(weight: Tensor, spec: ParameterSpec) -> Tensor:
    """Folds muP's multiplier, which transformers' model lacks, into a float32 weight."""
    if spec.multiplier == 1:
        return weight
    return (weight + spec.offset) * spec.multiplier - spec.offset


def check_export(model: Decoder, dtype: str) -> None:
    """Raises a `UserError` if the model cannot be exported in that precision."""
    if model.architecture.model_name != BACKEND:
        architecture_to_hf(model.architecture)
    for name, spec in parameter_specs(model).items():
        if spec.offset and dtype != "float32" and spec.multiplier < _SMALLEST_GAIN:
            raise UserError(
                f"This model cannot be exported in {dtype}: its {name} must be multiplied by "
                f"{spec.multiplier:.3g}, and as transformers stores that gain less 1, it would "
                "lose most of its digits. Export it in float32."
            )


def architecture_to_hf(model: Architecture) -> Table:
    """Returns the architecture as a config.json.

    RoPE is in transformers 4's keys, which version 5 reads too. Version 4 would silently ignore
    version 5's `rope_parameters`.
    """
    if (hf := family_of(model.model_name).hf) is None:
        raise UserError(
            f"A {model.model_name} model cannot be exported: its family has no Hugging Face format."
        )
    if not model.has_rmsnorm:
        raise UserError(
            f"A model with norm_type {model.norm_type!r} cannot be exported: "
            f"transformers' {hf.class_name} has only RMSNorm."
        )
    if hf.needs_whole_heads and model.dim % model.n_heads:
        raise UserError(
            f"A model whose n_heads ({model.n_heads}) does not divide its dim ({model.dim}) "
            "cannot be exported: transformers refuses it."
        )
    if model.options and not hf.write_sizes(model):
        raise UserError(
            f"A {model.model_name} model cannot be exported: its HfFormat has no write_sizes for "
            "model.options."
        )
    scaling = model.rope_scaling
    config = {
        "architectures": [hf.class_name],
        "model_type": model.hf_model_type or hf.model_types[0],
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "rope_scaling": None if scaling.rope_type == "default" else scaling.in_use(),
        **hf.constants,
        **hf.write_sizes(model),
    }
    return {key: value for key, value in config.items() if value is not ...}


def architecture_from_hf(config: Table) -> Architecture:
    """Reads a config.json of transformers 4 or 5. Of a multimodal model, takes the text model.

    A type that has no family gets transformers' own module.
    """
    typed = config["text_config"] if _wraps_a_text_model(config) else config
    if (found := _format_of(typed)) is None:
        return architecture_from_config(config)
    name, hf = found
    outer = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
    unread = {key: value for key, value in _USUALLY_ABSENT.items() if key not in hf.defaults}
    try:
        text = hf.defaults | (config.get("text_config") or config) | outer
        _refuse_unsupported_keys(text, FAMILIES[name], unread | hf.constants)
        sizes = {ours: text[key] for ours, key in _SIZES.items() if text.get(key) is not None}
        rope = rope_of(text)
        rope.pop("partial_rotary_factor", None)
        if "rope_theta" in rope:
            sizes["rope_theta"] = rope.pop("rope_theta")
        sizes |= {"rope_scaling": rope, **hf.read_sizes(text), "model_name": name}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"a key is missing or has the wrong type: {first_line(error)}.") from None
    if typed["model_type"] not in hf.model_types:
        sizes["hf_model_type"] = typed["model_type"]
    sizes["rope_scaling"] = without_ignored_keys(sizes["rope_scaling"])
    return make_architecture(sizes)


def _wraps_a_text_model(config: Table) -> bool:
    """Tells whether a type that no family lists is one of transformers' multimodal models.

    Those run text alone through the model of their `text_config`, as Mistral 3 and LLaVA do.
    """
    model_type = config.get("model_type")
    is_listed = any(each.hf and model_type in each.hf.model_types for each in FAMILIES.values())
    if is_listed or not (isinstance(config.get("text_config"), dict) and type(model_type) is str):
        return False
    from transformers.models.auto import modeling_auto

    tables = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES"
    return any(model_type in getattr(modeling_auto, name, ()) for name in tables)


def _format_of(config: Table) -> tuple[str, HfFormat] | None:
    """Finds a config's family by its `model_type`, or else by the class that it names.

    Kimi K2, for example, is a `DeepseekV3ForCausalLM` with a `model_type` of its own.
    """
    model_type = config.get("model_type")
    formats = {name: family.hf for name, family in FAMILIES.items() if family.hf}
    for name, hf in formats.items():
        if model_type in hf.model_types:
            return name, hf
    for name, hf in formats.items():
        if config.get("architectures") == [hf.class_name] and _may_be(model_type, hf.class_name):
            return name, hf
    return None


def _may_be(model_type: object, class_name: str) -> bool:
    """Tells whether that is a `model_type` for which transformers has no other class."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    return isinstance(model_type, str) and classes.get(model_type, class_name) == class_name


def _refuse_unsupported_keys(config: Table, family: Family, constants: Table) -> None:
    for key, value in constants.items():
        if (config.get(key, value) or None) != (value or None):
            raise UserError(f"it has {key} = {config[key]!r}, and Maester has only {value!r}.")
    if "partial_rotary_factor" not in family.own_sizes and rotary_share(config, 1) != 1:
        raise UserError("it has a partial_rotary_factor, and Maester's family has none.")
    layer_types = set(config.get("layer_types") or [])
    reads_them = "sliding_window" in family.own_sizes or "full_attention_interval" in family.options
    if not reads_them and layer_types - {FULL}:
        raise UserError(f"its layer_types are not all {FULL}, as Maester's family has them.")
