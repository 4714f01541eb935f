"""Adapters on experts, in the form that PEFT has for transformers 5's stacked experts.

There a block's experts are two parameters, `gate_up_proj` and `down_proj`. PEFT adapts such
`target_parameters` with one A and one B for all the experts of each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maester.config.tuning import LoraSettings
from maester.models.backend.decoder import BackendDecoder
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, hf_name
from maester.models.layers.moe import Experts
from maester.models.transforms.lora import LoraStack

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""These are transformers' parameters in their order, and the stacks that each of them joins."""


class ExpertAdapter(NamedTuple):
    """Describes PEFT's adapter on one of transformers' parameters."""

    module: str
    parameter: str
    """These two are transformers' names of a block's experts, and of the parameter in them."""
    stacks: list[str | None]
    """These are our layers that the parameter joins. One without an adapter is None."""
    is_interleaved: bool
    """If true, their outputs take turns in the parameter."""

    @property
    def parameter_names(self) -> list[str]:
        return [f"{stack}.lora_{x}.weight" for stack in self.stacks if stack for x in "AB"]


def expert_adapters(model: Decoder) -> list[ExpertAdapter]:
    """Lists the adapters that PEFT needs for the model's experts, in its own order."""
    targets = {x for x, y in model.named_modules() if isinstance(y, LoraStack) and y.is_target}
    holders = [name for name, layer in model.named_modules() if isinstance(layer, Experts)]
    adapters = []
    if isinstance(model, BackendDecoder):  # Its stacks are transformers' parameters themselves.
        for name in (name for name, _ in model.named_modules() if name in targets):
            module, _, parameter = hf_name(model, name).rpartition(".")
            adapters.append(ExpertAdapter(module, parameter, [name]))
    for holder in holders:
        module = hf_name(model, holder).removesuffix(".{}")
        for parameter, parts in _FUSED.items():
            names = [f"{holder}.{part}" for part in parts]
            stacks = [name if name in targets else None for name in names]
            if any(stacks):
                spec = declared(model.get_submodule(names[0]))["weight"].spec
                adapters.append(ExpertAdapter(module, parameter, stacks, spec.hf_is_interleaved))
    return adapters


def expert_config(adapters: list[ExpertAdapter], lora: LoraSettings) -> dict[str, Any]:
    """Returns the keys of `adapter_config.json` for those adapters."""
    if not adapters:
        return {}
    counts = {each.parameter: len(list(filter(None, each.stacks))) for each in adapters}
    joined = {parameter: count for parameter, count in counts.items() if count > 1}
    return {
        "target_parameters": [f"experts.{parameter}" for parameter in counts],
        # The ranks of joined adapters add up, and alpha follows so that their scale stays.
        "rank_pattern": {parameter: count * lora.r for parameter, count in joined.items()},
        "alpha_pattern": {parameter: count * lora.alpha for parameter, count in joined.items()},
        "lora_dropout": 0.0,  # PEFT refuses any other with target_parameters.
    }


def expert_weights(
    adapters: list[ExpertAdapter], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Returns the adapters' tensors by PEFT's names. `read` gives a parameter by our name."""
    weights = {}
    for index, adapter in enumerate(adapters):
        # PEFT wraps the module once for each parameter, so the first ends up innermost.
        depth = sum(later.module == adapter.module for later in adapters[index + 1 :])
        stem = adapter.module + ".base_layer" * depth
        a, b = _joined(adapter.stacks, read)
        if adapter.is_interleaved:
            b = b.unflatten(1, (len(adapter.stacks), -1)).transpose(1, 2).flatten(1, 2)
        weights[f"{stem}.lora_A.weight"] = a.flatten(0, 1)
        weights[f"{stem}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
    return weights


def _joined(stacks: list[str | None], read: Callable[[str], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns A, (experts, rank, inputs), and a block-diagonal B, (experts, outputs, rank)."""
    a_parts, b_parts = [], []
    for position, stack in enumerate(stacks):
        if stack is None:
            continue
        a_parts.append(read(f"{stack}.lora_A.weight"))
        own = read(f"{stack}.lora_B.weight")
        rows = [own if each == position else torch.zeros_like(own) for each in range(len(stacks))]
        b_parts.append(torch.cat(rows, 1))
    return torch.cat(a_parts, 1), torch.cat(b_parts, 2)
