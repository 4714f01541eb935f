"""An export's config.json: the job's architecture, set into the config of its starting weights."""

import inspect
import sys
from contextlib import suppress

from maester.checkpoint.state import State
from maester.config.architecture import BACKEND
from maester.errors import UserError
from maester.hf.generation import token_ids, version_stamp
from maester.hf.source import Remainder
from maester.models.backend.modules import parsed, skeleton
from maester.models.backend.sizes import config_of
from maester.models.family import Table
from maester.models.hf_format import architecture_to_hf

_SUPERSEDED = {
    *("rope_parameters", "rope_scaling", "original_max_position_embeddings", "per_layer_config"),
    *("layer_types", "quantization_config", "_name_or_path"),
}
"""The source's values of these keys may no longer hold, even where the export has none of them."""
_OF_MORE_TOKENS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
"""These count the blocks for multi-token prediction, of which a family itself has none."""
_OF_THE_WHOLE = ("tie_word_embeddings", "dtype", "torch_dtype")
_ALSO_OUTSIDE = ("vocab_size", "bos_token_id", "eos_token_id")
"""Some multimodal configs repeat these keys of their text model."""


def export_config(state: State, remainder: Remainder, dtype: str) -> Table:
    """Returns the config, with all keys of the source's that the job does not decide."""
    if state.architecture.model_name == BACKEND:
        return _of_backend(state, remainder.source.config, dtype)
    own = architecture_to_hf(state.architecture) | token_ids(state)
    own |= {
        "max_position_embeddings": state.architecture.context_length(state.seq_len),
        "dtype": dtype,
        "torch_dtype": dtype,  # This is transformers 4's name for it.
    }
    source = remainder.source
    text = source.config.get("text_config")
    if remainder.tensors:
        own |= {k: v for k, v in (text or source.config).items() if k in _OF_MORE_TOKENS}
    if not text:
        if not source.naming.prefix and "architectures" in source.config:
            del own["architectures"]  # The tensors keep the names of a class without a head.
        # Without this, Gemma assumes that id 0 pads, and would never train that embedding.
        return _merged(source.config, own) | {"pad_token_id": None} | version_stamp()

    del own["architectures"]
    return _around(_merged(text, own), source.config)


def _of_backend(state: State, source: Table, dtype: str) -> Table:
    """Returns the config of transformers' own module, which is the one that it was built from."""
    own = config_of(state.architecture)
    module = skeleton(own)
    ids = {key: _accepted(own, key, value) for key, value in token_ids(state).items()}
    if "config.eos_token_id" in inspect.getsource(sys.modules[type(module).__module__]):
        del ids["eos_token_id"]  # Its forward pass may depend on that, as Qwen4's n-grams do.
    own = own | ids | {"dtype": dtype, "torch_dtype": dtype}
    own.pop("_name_or_path", None)
    if source and source["model_type"] != own["model_type"]:
        return _around(own, source)
    return (
        own
        | {"architectures": own.get("architectures") or [type(module).__name__]}
        | version_stamp()
    )


def _accepted(config: Table, key: str, ids: int | list[int] | None) -> object:
    """Returns special ids as the config's class takes them, which may be only as a single one.

    generation_config.json still has all of them.
    """
    for value in (ids, ids[0]) if isinstance(ids, list) else (ids,):
        with suppress(UserError):
            parsed(config | {key: value})
            return value
    return getattr(parsed(config), key)


def _around(text: Table, source: Table) -> Table:
    """Returns a multimodal source's config, with that text model."""
    outer = {key: value for key, value in source.items() if key not in _SUPERSEDED}
    outer |= {key: text[key] for key in _OF_THE_WHOLE if key in text}
    outer |= {key: text[key] for key in _ALSO_OUTSIDE if key in outer and key in text}
    return outer | {"text_config": text} | version_stamp()


def _merged(theirs: Table, own: Table) -> Table:
    """Returns the text model's config. Of the source's RoPE it keeps what text does not need."""
    config = {key: value for key, value in theirs.items() if key not in _SUPERSEDED} | own
    before = (theirs.get("rope_parameters") or {}) | (theirs.get("rope_scaling") or {})
    name = "rope_parameters" if "rope_parameters" in own else "rope_scaling"
    if of_images := {key: value for key, value in before.items() if key.startswith("mrope")}:
        config[name] = (config.get(name) or {"rope_type": "default"}) | of_images
    if "auto_map" in theirs and "type" in before and config.get(name):  # Its own code reads this.
        config[name] = config[name] | {"type": config[name]["rope_type"]}
    return config
