"""Tiny models of types that have no family, with rows for the toy tokenizers."""

import json

import torch
import transformers

from benchmarks.model_types import tiny_model
from maester.models.backend.tiny import add_noise


def tiny_keys(model_type, **keys):
    return tiny_model(model_type)[0] | {"vocab_size": 305} | keys


def module_of(model_type, **keys):
    config = transformers.AutoConfig.for_model(**tiny_keys(model_type, **keys))
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    add_noise(module)
    return module.eval()


def saved(folder, model_type, **keys):
    module_of(model_type, **keys).save_pretrained(folder / model_type)
    return folder / model_type


def from_config(model_type, **keys):
    """Returns the settings of a job that trains that type from fresh weights."""
    text = json.dumps(tiny_keys(model_type, **keys))
    return {"model_name": "transformers", "model": {"config": text}}
