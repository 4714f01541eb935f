"""A frozen copy of LoRA's starting adapters, with which a model is its own reference."""

from functools import partial

import torch
from torch import Tensor

from maester.models.decoder import Decoder, ReferenceSwitch
from maester.models.layers.base import Layer, declared

_SUFFIX = "_at_start"


def add_reference_adapters(model: Decoder) -> None:
    """Gives each parameter that LoRA has added a frozen twin, for `Decoder.as_reference`.

    The model is on the meta device. A twin is declared as its original is, and so is split alike.
    Turning the adapters off would not do, as a job may start from trained ones.
    """
    model.reference_switch = switch = ReferenceSwitch()
    for layer, key in [each for each in declared(model).values() if each.spec.is_added]:
        spec, twin = layer.specs[key], key + _SUFFIX
        with torch.device("meta"):
            layer.declare(twin, spec.shape, spec.role)
        layer.specs[twin] = spec
        weight = layer.get_parameter(twin).requires_grad_(False)
        weight.data = weight.data.to(layer.get_parameter(key).dtype)
        # It comes first, so that the transforms of precision and parallelism apply to both.
        layer.transforms[key].insert(0, partial(_selected, layer=layer, twin=twin, switch=switch))


def original_of(name: str) -> str | None:
    """Returns the name of the parameter whose twin has that name, or None if it is no twin's."""
    return name.removesuffix(_SUFFIX) if name.endswith(_SUFFIX) else None


def _selected(weight: Tensor, layer: Layer, twin: str, switch: ReferenceSwitch) -> Tensor:
    return getattr(layer, twin) if switch.is_on else weight
