"""muP: widening a model so that its best rates stay put."""

from typing import Any

from maester.config.architecture import Architecture, Mup
from maester.config.settings import ModelSettings
from maester.errors import UserError

_SETTINGS = {
    "base_width": "base_model_width",
    "base_head_dim": "base_head_dim",
    "input_alpha": "mup_input_alpha",
    "output_alpha": "mup_output_alpha",
}


def with_mup(
    model: Architecture, settings: ModelSettings, source: Architecture | None
) -> Architecture:
    """Starting weights that have muP supply what the settings leave out."""
    inherited = settings_of(source) if source and source.mup else {}
    values: dict[str, Any] = dict(settings) | {
        name: value for name, value in inherited.items() if name not in settings.model_fields_set
    }
    if not values["enable_mup"]:
        return model.model_copy(update={"mup": None})
    if model.n_experts:
        raise UserError("enable_mup is for dense models, and this one has experts.")
    width = values["model_width"]
    heads = _nearest_divisor(width, model.n_heads * width / model.dim)
    sizes = {
        "dim": width,
        "n_heads": heads,
        "n_kv_heads": _nearest_divisor(heads, model.n_kv_heads * heads / model.n_heads),
        "ffn_dim": max(1, round(model.ffn_dim * width / model.dim)),
    }
    mup = Mup(**{ours: values[theirs] for ours, theirs in _SETTINGS.items()})
    return model.model_copy(update={"mup": mup, **(sizes if width != model.dim else {})})


def settings_of(model: Architecture) -> dict[str, Any]:
    if model.mup is None:
        return {}
    named = {theirs: getattr(model.mup, ours) for ours, theirs in _SETTINGS.items()}
    return {"enable_mup": True, "model_width": model.dim, **named}


def _nearest_divisor(number: int, wanted: float) -> int:
    found = (n for n in range(1, number + 1) if number % n == 0)
    return min(found, key=lambda n: max(n / wanted, wanted / n))
