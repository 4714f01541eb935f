"""A checkpoint's LoRA adapters alone, in PEFT's format."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from maester.checkpoint.state import State, StoredWeights, read_state
from maester.errors import UserError
from maester.files import write_json
from maester.hf.export import (
    check_finite,
    new_export,
    read_plain,
    save_weights,
    write_input_adapter,
)
from maester.hf.weights import is_multimodal
from maester.hub import fetch
from maester.models.layers.base import declared, hf_name
from maester.models.transforms.lora import targets_of, trained_rows


def export_adapter(checkpoint: Path, out: Path, dtype: str) -> None:
    """Takes a verified checkpoint."""
    if (lora := (state := read_state(checkpoint)).lora) is None:
        raise UserError(f"{checkpoint} was trained without [lora], and has no adapter.")
    model, stored = replace(state.model, speech=None).build(), StoredWeights(checkpoint)
    added = {name: each for name, each in declared(model).items() if each.spec.is_added}
    # PEFT can replace rows that the base model has.
    tables = [x for x in added if x.endswith(".new_rows") and lora.first_new_token is None]
    for name, each in added.items():
        if each.spec.role != "matrix" and name not in tables:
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

    def their_name(name: str) -> str:
        return re.sub(r"^model\.", text_model, hf_name(model, name))

    ids = trained_rows(lora, state.architecture.vocab_size)
    with new_export(checkpoint, state, out, dtype, replace=False) as folder:
        weights = {their_name(x): read_plain(stored, x, added[x]) for x in added if x not in tables}
        for name in (each.replace(".new_rows", ".weight") for each in tables):
            module = their_name(name).removesuffix(".weight")
            config.setdefault("trainable_token_indices", {})[module] = ids
            rows = read_plain(stored, name, declared(model)[name])[ids]
            weights[f"{module}.token_adapter.trainable_tokens_delta"] = rows
        write_json(folder / "adapter_config.json", config)
        weights = {f"base_model.model.{x}": y.to(getattr(torch, dtype)) for x, y in weights.items()}
        check_finite(weights, checkpoint)
        save_weights(weights, folder / "adapter_model.safetensors")
        write_input_adapter([checkpoint], state, folder)


def _base_is_multimodal(state: State) -> bool:
    if state.base_is_multimodal is not None or state.base_model is None:
        return bool(state.base_is_multimodal)
    if state.architecture.model_name != "gemma3":  # The only such family that version 1 had.
        return False
    return is_multimodal(fetch(state.base_model, ["config.json"], "The adapter's base model"))
