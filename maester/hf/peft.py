"""A checkpoint's LoRA adapters alone, in PEFT's format."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maester.checkpoint.state import State, StoredWeights, read_state
from maester.config.tuning import LoraSettings
from maester.errors import UserError
from maester.files import write_json
from maester.hf.export import (
    check_finite,
    new_export,
    read_plain,
    save_weights,
    write_input_adapter,
)
from maester.hf.layout import in_hf_order
from maester.hf.peft_experts import expert_adapters, expert_config, expert_weights
from maester.hf.weights import is_multimodal
from maester.hub import fetch
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, hf_name
from maester.models.transforms.lora import adapted_layers, matched_lora_targets, trained_rows


def export_adapter(checkpoint: Path, out: Path, dtype: str) -> None:
    """Writes the checkpoint's LoRA weights to `out`. The caller has verified the checkpoint."""
    state = read_state(checkpoint)
    lora = state.lora
    if lora is None:
        raise UserError(f"{checkpoint} was trained without [lora], and has no adapter.")
    model = replace(state.model, speech=None).build()
    stored = StoredWeights(checkpoint)
    parameters = declared(model)
    added = {name: each for name, each in parameters.items() if each.spec.is_added}
    # PEFT can replace embedding rows that the base model has, but cannot add any.
    row_tables = [x for x in added if x.endswith(".new_rows") and lora.first_new_token is None]
    experts = expert_adapters(model)
    of_experts = {name for each in experts for name in each.parameter_names}
    matrices = [name for name in added if name not in row_tables and name not in of_experts]
    for name in matrices:
        if added[name].spec.role != "matrix":
            raise UserError(f"An adapter for PEFT has no place for {name}. Leave out --adapter.")

    targets: Any = _target_modules(model, lora)
    text_model = "model."
    if _base_is_multimodal(state):  # Its vision model has layers of the same names.
        text_model = "model.language_model."
        endings = "|".join(re.escape(target.removeprefix("model.")) for target in targets)
        targets = targets and rf"model\.language_model\.(.*\.)?({endings})"
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": state.base_model,
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "bias": "none",
        "inference_mode": True,
        **expert_config(experts, lora),
    }

    def read(name: str) -> Tensor:
        return read_plain(stored, name, parameters[name])

    def in_text_model(name: str) -> str:
        return re.sub(r"^model\.", text_model, name)

    trained_ids = trained_rows(lora, state.architecture.vocab_size)
    with new_export(checkpoint, state, out, dtype, replace=False) as folder:
        weights = {hf_name(model, x): in_hf_order(read(x), added[x].spec) for x in matrices}
        weights |= expert_weights(experts, read)
        for table in row_tables:
            name = table.replace(".new_rows", ".weight")
            module = hf_name(model, name).removesuffix(".weight")
            config.setdefault("trainable_token_indices", {})[in_text_model(module)] = trained_ids
            weights[f"{module}.token_adapter.trainable_tokens_delta"] = read(name)[trained_ids]
        write_json(folder / "adapter_config.json", config)
        weights = {
            f"base_model.model.{in_text_model(name)}": weight.to(getattr(torch, dtype))
            for name, weight in weights.items()
        }
        check_finite(weights, checkpoint)
        save_weights(weights, folder / "adapter_model.safetensors")
        write_input_adapter([checkpoint], state, folder)


def _target_modules(model: Decoder, lora: LoraSettings) -> list[str]:
    """Returns targets by which PEFT finds the linear layers that have adapters, and no experts.

    In a model with experts, PEFT takes a bare `down_proj` for theirs too. So there each target
    also names the layer's parent, as in `shared_experts.down_proj`.
    """
    least_parts = 2 if model.architecture.n_experts else 1
    endings = [
        ".".join(layer.split(".")[-max(least_parts, target.count(".") + 1) :])
        for target in matched_lora_targets(model, lora)
        for layer in adapted_layers(model, target)
    ]
    return list(dict.fromkeys(endings))


def _base_is_multimodal(state: State) -> bool:
    """A state of format version 1 does not say, so then the base model's config is fetched."""
    if state.base_is_multimodal is not None or state.base_model is None:
        return bool(state.base_is_multimodal)
    if state.architecture.model_name != "gemma3":  # Version 1 had no other such family.
        return False
    return is_multimodal(fetch(state.base_model, ["config.json"], "The adapter's base model"))
