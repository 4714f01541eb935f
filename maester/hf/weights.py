"""Starting weights from a Hugging Face folder."""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError, first_line
from maester.files import read_json
from maester.models.hf_format import architecture_from_hf, hf_groups, hf_tensor_names
from maester.models.layers.base import buffer_specs, parameter_specs
from maester.models.registry import family_of
from maester.models.spec import ModelSpec
from maester.parallel.shards import Part

INDEX_FILE = "model.safetensors.index.json"

# The text model has these prefixes in Gemma's multimodal files from transformers 4 and 5.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_UNUSED = ("vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq")
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_ROWS_COMPARED_AT_ONCE = 2**12
_IF_FUSED = (
    " If it has such tensors fused, load it with transformers, and save_pretrained() it with "
    "save_original_format=True."
)


class _Stored(NamedTuple):
    path: Path
    key: str
    """The tensor has this name in its file."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class HfWeights:
    """Knows where a Hugging Face folder has each of our parameters, and reads parts of them."""

    places: dict[str, list[tuple[Path, str]]]
    """This gives each parameter's file and its name there, or those of each of its experts."""
    by_expert: frozenset[str] = frozenset()
    """These parameters are stored as one matrix for each expert."""
    offsets: dict[str, int] = field(default_factory=dict)
    """A parameter that is stored fused with others begins at this row of the stored tensor."""

    def read(self, name: str, part: Part) -> Tensor:
        if name in self.by_expert:
            experts = self.places[name][part[0]]
            return torch.stack([_read_part(path, key, part[1:]) for path, key in experts])
        if offset := self.offsets.get(name):
            *leading, rows, columns = part
            part = (*leading, slice(rows.start + offset, rows.stop + offset), columns)
        path, key = self.places[name][0]
        return _read_part(path, key, part)


def _read_part(path: Path, key: str, part: Part) -> Tensor:
    try:
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[part]
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"forced_load_path: cannot read {path}: {first_line(error)}. Every node needs it, "
            "so keep it, or HF_HOME, on a shared file system."
        ) from None


def read_hf_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"forced_load_path: {folder} is not a checkpoint, a job folder or a Hugging Face "
            "model: it has no state.json and no config.json."
        )
    config = read_json(path)
    try:
        return architecture_from_hf(config)
    except UserError as error:
        raise UserError(f"forced_load_path: cannot use {path}: {error}") from None


def is_multimodal(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("text_config"))


def locate_hf_weights(folder: Path, model: Architecture, is_tied: bool) -> HfWeights:
    """Checks from the files' headers that they hold this model's weights, and no others.

    `is_tied` is true if either the folder's config or the job's ties the embeddings.
    """
    unclaimed = _stored_tensors(folder)
    if is_tied:  # Files hold the one tensor under either name, or under both.
        if _HEAD in unclaimed:
            unclaimed.setdefault(_EMBEDDING, unclaimed[_HEAD])
        if _EMBEDDING in unclaimed:
            unclaimed.setdefault(_HEAD, unclaimed[_EMBEDDING])
    embedding = unclaimed.get(_EMBEDDING)

    decoder = ModelSpec(model).build()
    buffers = buffer_specs(decoder)
    specs = parameter_specs(decoder) | buffers
    by_expert = frozenset(name for name, spec in specs.items() if "{}" in spec.hf_name)
    places: dict[str, list[tuple[Path, str]]] = {}
    offsets: dict[str, int] = {}
    for names in hf_groups(specs):
        first = names[0]
        shape = specs[first].shape[1:] if first in by_expert else specs[first].shape
        if len(names) > 1:  # They are stored fused, with their rows one after another.
            *starts, rows = accumulate((specs[name].shape[-2] for name in names), initial=0)
            offsets |= zip(names, starts, strict=True)
            shape = (*shape[:-2], rows, shape[-1])
        for hf_name in hf_tensor_names(specs[first]):
            stored = unclaimed.pop(hf_name, None)
            if stored is None:
                if first in buffers and hf_name.endswith(".bias"):
                    continue  # A setting has added it.
                advice = _IF_FUSED if first in by_expert else ""
                if hf_name == _HEAD:
                    advice += " If it is tied, set model.tie_embeddings = true."
                raise UserError(f"forced_load_path: {folder} has no tensor {hf_name}.{advice}")
            if stored.shape != tuple(shape):
                raise UserError(
                    f"forced_load_path: {stored.key} in {stored.path} has the shape "
                    f"{stored.shape}, not {tuple(shape)}."
                )
            for name in names:
                places.setdefault(name, []).append((stored.path, stored.key))

    head = unclaimed.pop(_HEAD, None)
    if head and embedding and not _are_equal(head, embedding):
        raise UserError(
            f"forced_load_path: {folder} has an lm_head that differs from its embedding, and "
            "tying them would lose it. Set model.tie_embeddings = false."
        )
    if unexpected := [key for key in unclaimed if not _is_unused(key, model)]:
        raise UserError(
            f"forced_load_path: the model has no place for {unexpected[0]} in {folder}."
        )
    return HfWeights(places, by_expert, offsets)


def _is_unused(key: str, model: Architecture) -> bool:
    """Says whether a stored tensor is one that the text model is known to do without."""
    hf = family_of(model.model_name).hf
    return any(part in key for part in _UNUSED) or bool(hf and hf.is_unused(key, model))


def _are_equal(first: _Stored, second: _Stored) -> bool:
    """Compares all rows, as an lm_head may differ from the embedding only in new tokens' rows."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    rows = first.shape[0]
    for start in range(0, rows, _ROWS_COMPARED_AT_ONCE):
        part = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
        of_first = _read_part(first.path, first.key, part).float()
        of_second = _read_part(second.path, second.key, part).float()
        if not torch.equal(of_first, of_second):
            return False
    return True


def _stored_tensors(folder: Path) -> dict[str, _Stored]:
    """Lists the folder's tensors from its files' headers, by their names in a plain text model."""
    if (folder / "model.safetensors").is_file():
        names = ["model.safetensors"]
    elif (folder / INDEX_FILE).is_file():
        names = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
    else:
        raise UserError(
            f"forced_load_path: {folder} has no model.safetensors. Load the model with "
            "transformers, and save_pretrained() it again."
        )
    stored: dict[str, _Stored] = {}
    aliases: dict[str, str] = {}
    for path in (folder / name for name in names):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    shape = tuple(file.get_slice(key).get_shape())
                    stored[_text_name(key)] = _Stored(path, key, shape)
                aliases |= file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"forced_load_path: cannot read {path}: {first_line(error)}. Fetch it again."
            ) from None
    # safetensors' save_model() drops the other names of a shared tensor, and notes them there.
    shared = {_text_name(name): _text_name(kept) for name, kept in aliases.items()}
    return {name: stored[kept] for name, kept in shared.items() if kept in stored} | stored


def _text_name(key: str) -> str:
    """Returns the name that a stored tensor would have in a text model with an lm_head."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if key.startswith(prefix):
            key = plain + key.removeprefix(prefix)
            break
    # A model that was saved without its head lacks the prefix.
    return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
