"""Starting weights from a Hugging Face folder."""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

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

# Where the text model lies in Gemma's multimodal files, from transformers 4 and 5.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_UNUSED = ("vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_Stored = tuple[Path, str, tuple[int, ...]]
"""A tensor's file, its name there, and its shape."""
_IF_FUSED = (
    " If it has such tensors fused, load it with transformers, and save_pretrained() it with "
    "save_original_format=True."
)


@dataclass(frozen=True)
class HfWeights:
    places: dict[str, list[tuple[Path, str]]]
    """For each of our tensors, or each matrix of a stack, its file and its name there."""
    by_matrix: frozenset[str] = frozenset()
    """The stacks that are stored that way."""
    offsets: dict[str, int] = field(default_factory=dict)
    """Where the outputs begin of one that shares a stored tensor."""

    def read(self, name: str, part: Part) -> Tensor:
        if name in self.by_matrix:
            return torch.stack([self._read(*x, part[1:]) for x in self.places[name][part[0]]])
        if offset := self.offsets.get(name):
            part = (*part[:-2], slice(part[-2].start + offset, part[-2].stop + offset), part[-1])
        return self._read(*self.places[name][0], part)

    def _read(self, path: Path, key: str, part: Part) -> Tensor:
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
    """Check, from the files' headers, that they hold this model's weights and no others.
    `is_tied` is true if their config or the job's says so."""
    stored = _stored_tensors(folder)
    if is_tied:  # Files hold the one tensor under either name, or under both.
        for one, other in ((_EMBEDDING, _HEAD), (_HEAD, _EMBEDDING)):
            stored |= {one: stored[other]} if other in stored and one not in stored else {}
    embedding = stored.get(_EMBEDDING)
    places: dict[str, list[tuple[Path, str]]] = {}
    decoder, hf = ModelSpec(model).build(), family_of(model.model_name).hf
    buffers, offsets = buffer_specs(decoder), dict[str, int]()
    specs = parameter_specs(decoder) | buffers
    by_matrix = frozenset(name for name, spec in specs.items() if "{}" in spec.hf_name)
    for names in hf_groups(specs):
        shape = list(specs[names[0]].shape[names[0] in by_matrix :])
        if names[1:]:
            *starts, shape[-2] = accumulate((specs[name].shape[-2] for name in names), initial=0)
            offsets |= zip(names, starts, strict=True)
        advice = _IF_FUSED * (names[0] in by_matrix)
        for theirs in hf_tensor_names(specs[names[0]]):
            if theirs not in stored and names[0] in buffers and theirs.endswith(".bias"):
                continue  # A setting has added it.
            if theirs not in stored:
                advice += " If it is tied, set model.tie_embeddings = true." * (theirs == _HEAD)
                raise UserError(f"forced_load_path: {folder} has no tensor {theirs}.{advice}")
            path, key, found = stored.pop(theirs)
            if found != (*shape,):
                raise UserError(
                    f"forced_load_path: {key} in {path} has the shape {found}, not {(*shape,)}."
                )
            for name in names:
                places.setdefault(name, []).append((path, key))
    if (head := stored.pop(_HEAD, None)) and embedding and not _are_equal(head, embedding):
        raise UserError(
            f"forced_load_path: {folder} has an lm_head that differs from its embedding, and "
            "tying them would lose it. Set model.tie_embeddings = false."
        )
    left = [key for key in stored if not any(part in key for part in _UNUSED)]
    if left := [key for key in left if not (hf and hf.is_unused(key, model))]:
        raise UserError(f"forced_load_path: the model has no place for {left[0]} in {folder}.")
    return HfWeights(places, by_matrix, offsets)


def _are_equal(first: _Stored, second: _Stored) -> bool:
    """All rows count: a head may differ only in those of new tokens."""
    if first == second or first[2] != second[2]:
        return first == second
    both, rows = HfWeights({"first": [first[:2]], "second": [second[:2]]}), first[2][0]
    parts = ((slice(start, min(start + 2**12, rows)),) for start in range(0, rows, 2**12))
    return all(torch.equal(*(both.read(x, part).float() for x in both.places)) for part in parts)


def _stored_tensors(folder: Path) -> dict[str, _Stored]:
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
                    stored[_text_name(key)] = path, key, tuple(file.get_slice(key).get_shape())
                aliases |= file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"forced_load_path: cannot read {path}: {first_line(error)}. Fetch it again."
            ) from None
    # safetensors' save_model() drops the other names of a shared tensor, and notes them there.
    shared = {_text_name(name): _text_name(kept) for name, kept in aliases.items()}
    return {name: stored[kept] for name, kept in shared.items() if kept in stored} | stored


def _text_name(key: str) -> str:
    for prefix, plain in _TEXT_PREFIXES.items():
        if key.startswith(prefix):
            key = plain + key.removeprefix(prefix)
            break
    # A model that was saved without its head lacks the prefix.
    return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
