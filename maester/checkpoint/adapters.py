"""A checkpoint's LoRA adapters alone, in PEFT's format."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from maester.checkpoint.hf_export import (
    check_finite,
    new_export,
    read_plain,
    save_weights,
    write_input_adapter,
)
from maester.checkpoint.hf_import import is_multimodal
from maester.checkpoint.state import State, StoredWeights, read_state
from maester.errors import UserError
from maester.files import write_json
from maester.hub import fetch
from maester.models.layers.base import declared, hf_name
from maester.models.transforms.lora import targets_of


def export_adapter(checkpoint: Path, out: Path, dtype: str) -> None:
    """Takes a verified checkpoint."""
    if (lora := (state := read_state(checkpoint)).lora) is None:
        raise UserError(f"{checkpoint} was trained without [lora], and has no adapter.")
    model, stored = replace(state.model, modality=None).build(), StoredWeights(checkpoint)
    for name, each in declared(model).items():
        if each.spec.is_added and each.spec.role != "matrix":
            raise UserError(f"An adapter for PEFT has no place for {name}. Leave out --adapter.")
    targets: Any = targets_of(model, lora)
    text_model = "model."
    if _base_is_multimodal(state):  # Its vision model has layers of the same names.
        text_model = "model.language_model."
        ends = "|".join(re.escape(each.removeprefix("model.")) for each in targets)
        targets = rf"model\.language_model\.(.*\.)?({ends})"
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
    }
    with new_export(checkpoint, state, out, dtype, replace=False) as folder:
        write_json(folder / "adapter_config.json", config)
        weights = {
            f"base_model.model.{hf_name(model, name).replace('model.', text_model, 1)}": read_plain(
                stored, name, each
            )
            for name, each in declared(model).items()
            if each.spec.is_added
        }
        weights = {name: each.to(getattr(torch, dtype)) for name, each in weights.items()}
        check_finite(weights, checkpoint)
        save_weights(weights, folder / "adapter_model.safetensors")
        write_input_adapter([checkpoint], state, folder)


def _base_is_multimodal(state: State) -> bool:
    if state.base_is_multimodal is not None or state.base_model is None:
        return bool(state.base_is_multimodal)
    if state.architecture.model_name != "gemma3":  # The only such family that version 1 had.
        return False
    return is_multimodal(fetch(state.base_model, ["config.json"], "The adapter's base model"))
