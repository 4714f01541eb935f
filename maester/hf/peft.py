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
from maester.models.transforms.lora import matched_lora_targets, trained_rows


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
    matrices = [name for name in added if name not in row_tables]
    for name in matrices:
        if added[name].spec.role != "matrix":
            raise UserError(f"An adapter for PEFT has no place for {name}. Leave out --adapter.")

    targets: Any = matched_lora_targets(model, lora)
    text_model = "model."
    if _base_is_multimodal(state):  # Its vision model has layers of the same names.
        text_model = "model.language_model."
        endings = "|".join(re.escape(target.removeprefix("model.")) for target in targets)
        targets = rf"model\.language_model\.(.*\.)?({endings})"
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

    def peft_name(name: str) -> str:
        return re.sub(r"^model\.", text_model, hf_name(model, name))

    trained_ids = trained_rows(lora, state.architecture.vocab_size)
    with new_export(checkpoint, state, out, dtype, replace=False) as folder:
        weights = {peft_name(name): read_plain(stored, name, added[name]) for name in matrices}
        for table in row_tables:
            name = table.replace(".new_rows", ".weight")
            module = peft_name(name).removesuffix(".weight")
            config.setdefault("trainable_token_indices", {})[module] = trained_ids
            rows = read_plain(stored, name, parameters[name])[trained_ids]
            weights[f"{module}.token_adapter.trainable_tokens_delta"] = rows
        write_json(folder / "adapter_config.json", config)
        weights = {
            f"base_model.model.{name}": weight.to(getattr(torch, dtype))
            for name, weight in weights.items()
        }
        check_finite(weights, checkpoint)
        save_weights(weights, folder / "adapter_model.safetensors")
        write_input_adapter([checkpoint], state, folder)


def _base_is_multimodal(state: State) -> bool:
    """A state of format version 1 does not say, so then the base model's config is fetched."""
    if state.base_is_multimodal is not None or state.base_model is None:
        return bool(state.base_is_multimodal)
    if state.architecture.model_name != "gemma3":  # Version 1 had no other such family.
        return False
    return is_multimodal(fetch(state.base_model, ["config.json"], "The adapter's base model"))
