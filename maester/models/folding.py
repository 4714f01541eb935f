"""muP's multipliers as part of the weights, which makes an ordinary model."""

from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.models.registry import family_of

_SMALLEST_GAIN = 1 / 8


def input_multiplier(model: Architecture) -> float:
    """Beside the root of `dim` that Gemma has, which muP holds at that of the base width."""
    undone = model.width_ratio**-0.5 if family_of(model.model_name).scaled_embeddings else 1
    return model.mup.input_alpha * undone if model.mup else 1.0


def output_multiplier(model: Architecture) -> float:
    return model.mup.output_alpha / model.width_ratio if model.mup else 1.0


def folded(name: str, weight: Tensor, model: Architecture) -> Tensor:
    """Takes and returns float32."""
    if (factor := _factor(name, model)) == 1:
        return weight
    offset = int(weight.ndim == 1 and family_of(model.model_name).zero_centered_norms)
    return (weight + offset) * factor - offset


def check_folding(model: Architecture, dtype: str) -> None:
    family = family_of(model.model_name)
    for name in ("norm.weight", "q_norm.weight") if family.zero_centered_norms else ():
        if dtype != "float32" and (factor := _factor(name, model)) < _SMALLEST_GAIN:
            raise UserError(
                f"This muP model cannot be exported in {dtype}: its {name} must be multiplied by "
                f"{factor:.3g}, and as {family.hf_class} stores a gain less 1, that would lose "
                "most of its digits. Export it in float32."
            )


def _factor(name: str, model: Architecture) -> float:
    if name == "tok_embeddings.weight":
        return input_multiplier(model)
    if name == "norm.weight" and model.tie_embeddings:  # The head has got the embedding's.
        return output_multiplier(model) / input_multiplier(model)
    if name == "output.weight":
        return output_multiplier(model)
    has_norm = family_of(model.model_name).qk_norm
    queries = ("q_norm.weight",) if has_norm else ("q_proj.weight", "q_proj.lora_B.weight")
    return model.query_multiplier if name.endswith(queries) else 1.0
