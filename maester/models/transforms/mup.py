"""muP: widening a model so that its best learning rates stay put."""

from typing import Any

from maester.config.architecture import Architecture, Mup
from maester.config.settings import ModelSettings
from maester.divisors import divisors
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.family import Family
from maester.models.layers.attention import Attention, DotProduct
from maester.models.layers.base import Layer, declared, modules_of
from maester.models.layers.parameters import HIDDEN_ROLES

_SETTINGS = {
    "base_width": "base_model_width",
    "base_head_dim": "base_head_dim",
    "input_alpha": "mup_input_alpha",
    "output_alpha": "mup_output_alpha",
}


def with_mup(
    model: Architecture, family: Family, settings: ModelSettings, source: Architecture | None
) -> Architecture:
    """Returns the architecture with the settings' muP, and resized to their `model_width`.

    `source` is the architecture of the starting weights, whose muP supplies what is not set.
    """
    inherited = mup_settings(source) if source else {}
    values: dict[str, Any] = dict(settings) | {
        name: value for name, value in inherited.items() if name not in settings.model_fields_set
    }
    if not values["enable_mup"]:
        return model.changed(mup=None)
    width = values["model_width"]
    heads = _nearest_divisor(width, model.n_heads * width / model.dim)
    sizes = {
        "dim": width,
        "n_heads": heads,
        "n_kv_heads": _nearest_divisor(heads, model.n_kv_heads * heads / model.n_heads),
        "ffn_dim": max(1, round(model.ffn_dim * width / model.dim)),
        "dense_ffn_dim": round(model.dense_ffn_dim * width / model.dim),
        **family.widened(model, width / model.dim),
    }
    mup = Mup(**{ours: values[theirs] for ours, theirs in _SETTINGS.items()})
    return model.changed(mup=mup) if width == model.dim else model.changed(mup=mup, **sizes)


def mup_settings(model: Architecture) -> dict[str, Any]:
    """Returns the settings that give this architecture's muP."""
    if model.mup is None:
        return {}
    named = {theirs: getattr(model.mup, ours) for ours, theirs in _SETTINGS.items()}
    return {"enable_mup": True, "model_width": model.dim, **named}


def apply_mup(model: Decoder, mup: Mup) -> None:
    """Sets the multipliers, and tells each parameter how much wider it has become."""
    sizes = model.architecture
    ratio = sizes.dim / mup.base_width
    for each in declared(model).values():
        if not each.spec.has_fixed_width:
            std = each.spec.std / ratio**0.5 if each.spec.role in HIDDEN_ROLES else each.spec.std
            each.change(width_ratio=ratio, std=std)

    # Gemma multiplies its embeddings by the root of `dim`, which stays that of the base width.
    input_multiplier = mup.input_alpha * (ratio**-0.5 if model.family.scaled_embeddings else 1)
    output_multiplier = mup.output_alpha / ratio
    model.input_multiplier, model.output_multiplier = input_multiplier, output_multiplier
    _fold_on_export(model.tok_embeddings, input_multiplier)
    if model.output:
        _fold_on_export(model.output, output_multiplier)
    else:  # A tied lm_head gets the embedding's multiplier, so the last norm makes up the rest.
        _fold_on_export(model.norm, output_multiplier / input_multiplier)
    if mup.base_head_dim is not None and mup.base_head_dim != sizes.head_dim:
        _scale_scores(model, (mup.base_head_dim / sizes.head_dim) ** 0.5)


def _fold_on_export(layer: Layer, multiplier: float) -> None:
    for each in declared(layer).values():
        each.change(multiplier=multiplier)


def _scale_scores(model: Decoder, multiplier: float) -> None:
    """Rescales attention scores, which muP divides by `head_dim` and not by its square root."""
    layers = modules_of(model, Attention)
    if len(layers) != len(modules_of(model, DotProduct)):
        raise UserError(f"base_head_dim has no rule for {model.architecture.model_name}.")
    for layer in layers:
        layer.dot_product.scale *= multiplier
        _fold_on_export(layer.q_norm or layer.q_proj, multiplier)


def _nearest_divisor(number: int, wanted: float) -> int:
    return min(divisors(number), key=lambda n: max(n / wanted, wanted / n))
