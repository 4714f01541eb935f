"""transformers' own module for a config. Only the installed library's code ever runs."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import nn

from maester.errors import UserError, first_line
from maester.models.family import Table

Module = Any
"""This is a `PreTrainedModel` of transformers with an lm_head."""

_CHOOSES_CODE = re.compile(r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*")
"""These keys name code in a model's folder, or kernels on the hub."""
_RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
_WHILE_TRAINING = {"use_cache": False, "output_router_logits": False}


def text_config_of(config: Table) -> Table:
    """Returns the config.json of the text model, which for most models is the same.

    Raises:
        UserError: The installed transformers has no causal language model of that type.
    """
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    version = transformers.__version__
    if version.startswith("4."):
        raise UserError(f"transformers' own modules need transformers 5, and this is {version}.")
    outer = {key: config[key] for key in ["tie_word_embeddings"] if key in config}
    text = config.get("text_config")
    for table in ([text | outer] if isinstance(text, dict) else []) + [config]:
        if isinstance(table.get("model_type"), str) and table["model_type"] in classes:
            return table
    own_code = " Maester runs no code from a model's folder." if "auto_map" in config else ""
    raise UserError(
        f"its model_type is {config.get('model_type')!r}, for which neither Maester nor "
        f"transformers {version} has a causal language model.{own_code}"
    )


def parsed(config: Table) -> Any:
    """Returns transformers' config object, with nothing random in the forward pass."""
    from transformers import CONFIG_MAPPING

    try:
        with quietly():
            given = json.loads(json.dumps(config), object_hook=_decoded)
            result = CONFIG_MAPPING[config["model_type"]].from_dict(given)
            _turn_off_randomness(result)
    except Exception as error:  # Its validators raise what they like.
        raise UserError(f"transformers refuses it: {' '.join(str(error).split())}") from None
    for key, value in _WHILE_TRAINING.items():
        if hasattr(result, key):
            setattr(result, key, value)
    return result


def _decoded(table: Table) -> Any:
    """Drops the keys that choose code, and reads infinity as transformers writes it."""
    if table.keys() == {"__float__"}:
        return float(table["__float__"])
    return {key: value for key, value in table.items() if not _CHOOSES_CODE.fullmatch(key)}


def _turn_off_randomness(config: Any) -> None:
    """Dropout would depend on the layout, and differ when a checkpointed block runs again."""
    for key in random_keys(vars(config)):
        setattr(config, key, 0.0)
    for key in config.sub_configs:
        if inner := getattr(config, key, None):
            _turn_off_randomness(inner)


def random_keys(config: Table) -> list[str]:
    """Lists the keys that turn on dropout or other noise."""
    return [key for key, x in config.items() if _RANDOMNESS.search(key) and type(x) is float and x]


def new_module(config: Table, dtype: torch.dtype = torch.float32) -> Module:
    """Builds the module on the present device, with the plain forms of attention and experts."""
    with quietly():
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_config(
            parsed(config),
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
        ).train()


def skeleton(config: Table) -> Module:
    """Returns the module with its parameters on the meta device. Copy it before changing it.

    Its buffers, such as RoPE's frequencies, have their initial values on the CPU. One that the
    model's initialization passes over is NaN.
    """
    return _skeleton(json.dumps(config))


@lru_cache(8)
def _skeleton(text: str) -> Module:
    try:
        with torch.device("meta"):
            module = new_module(json.loads(text))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"transformers cannot build it: {first_line(error)}") from None
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        unset = torch.nan if buffer.is_floating_point() else 0
        setattr(*owner_of(module, name), torch.full_like(buffer, unset, device="cpu"))
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        initialize(module)  # This is how `from_pretrained` fills those buffers too.
    return module


def float32_tensors(config: Table) -> frozenset[str]:
    """Names the tensors that transformers keeps in float32 when it loads the model in bfloat16."""
    return _float32_tensors(json.dumps(config))


@lru_cache(8)
def _float32_tensors(text: str) -> frozenset[str]:
    with torch.device("meta"):
        module = new_module(json.loads(text), torch.bfloat16)
    patterns = [x.replace("*", ".*") for x in module._keep_in_fp32_modules_strict or ()]
    return frozenset(
        name
        for name, tensor in named_tensors(module).items()
        if tensor.dtype == torch.float32 or any(re.search(each, name) for each in patterns)
    )


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters and the buffers. A tied one is there under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def use_implementations(module: nn.Module, attention: str, experts: str = "eager") -> None:
    """Chooses among the functions that are registered with transformers' two interfaces."""
    for each in module.modules():
        if hasattr(config := getattr(each, "config", None), "_attn_implementation"):
            config._attn_implementation, config._experts_implementation = attention, experts


def without_hub_kernels(module: nn.Module) -> None:
    """Takes off a wrapper that the package `kernels` puts around attention's forward pass.

    It only serves kernels from the hub, which Maester never asks for. As it sets a global variable,
    torch 2.13 cannot compile it under selective activation checkpointing.
    """
    for each in module.modules():
        forward = type(each).forward
        if "_kernel_funcs" in vars(each) and forward.__code__.co_name == "new_forward":
            each.__class__ = _unwrapped_class(type(each))


@cache
def _unwrapped_class(kind: Any) -> type:
    members = {"__module__": kind.__module__, "forward": kind.forward.__wrapped__}
    return type(kind.__name__, (kind,), members)


def logits_of(module: Module, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Runs the module as its users do, on ids of (batch, length)."""
    return module(input_ids=ids, use_cache=False, **inputs).logits


def initialize(module: Module) -> None:
    """Runs the module's own initialization, also if that has run before."""
    for each in module.modules():
        vars(each).pop("_is_hf_initialized", None)
    with quietly():
        module.initialize_weights()


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the submodule that has the tensor with this full name, and its name there."""
    path, _, key = name.rpartition(".")
    return module.get_submodule(path), key


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' advice, which is about tiny copies and ways of running that are tried."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
