"""Starting weights from a Hugging Face folder."""

import glob
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.files import read_json
from maester.hf.conversions import RenamedGroup, groups_of, is_ignored, is_wrapped
from maester.hf.files import INDEX_FILE, SINGLE_FILE, Stored, weight_files
from maester.hf.layout import EMBEDDING, HEAD, Group, Naming
from maester.hf.quantized import PLAIN_TYPES, plain_tensors, quantization_of
from maester.hf.source import Remainder, Source, patterns_of_files
from maester.hf.speech import WEIGHTS_FILE
from maester.hub import fetch
from maester.models.backend.decoder import BackendDecoder
from maester.models.backend.family import architecture_from_config
from maester.models.family import Table
from maester.models.hf_format import architecture_from_hf
from maester.models.layers.base import buffer_specs, parameter_specs
from maester.models.registry import family_of
from maester.models.spec import ModelSpec
from maester.parallel.shards import Part

_UNUSED = ("vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq")
_ROWS_COMPARED_AT_ONCE = 2**12


@dataclass(frozen=True)
class HfWeights:
    """Knows where a Hugging Face folder has each of our parameters, and reads parts of them."""

    places: dict[str, tuple[Group, list[Stored]]]
    """This gives each parameter's group, and the group's tensor or those of each of its experts."""
    remainder: Remainder

    @property
    def paths(self) -> set[Path]:
        """Returns the files that the parameters are read from."""
        return {path for _, stored in self.places.values() for x in stored for path in x.paths}

    def read(self, name: str, part: Part) -> Tensor:
        group, stored = self.places[name]
        return group.read(name, part, stored)


def fetch_hf_weights(name: str, setting: str) -> Path:
    """Returns a folder with the model's weights, and the files that its export takes over."""
    folder = fetch(name, ["config.json", SINGLE_FILE, INDEX_FILE, WEIGHTS_FILE], setting)
    others = patterns_of_files(read_json(folder / "config.json"))
    return fetch(name, [*map(glob.escape, weight_files(folder)), *others], setting)


def read_hf_architecture(folder: Path, wants_backend: bool = False) -> Architecture:
    """Reads the folder's config.json, for transformers' own module if that is wanted or needed."""
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(
            f"forced_load_path: {folder} is not a checkpoint, a job folder or a Hugging Face "
            "model: it has no state.json and no config.json."
        )
    config = read_json(path)
    try:
        quantization_of(config)
        return architecture_from_config(config) if wants_backend else architecture_from_hf(config)
    except UserError as error:
        raise UserError(f"forced_load_path: cannot use {path}: {error}") from None


def is_multimodal(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("text_config"))


def locate_hf_weights(folder: Path, model: Architecture, is_tied: bool) -> HfWeights:
    """Checks from the files' headers that their text model has this one's weights, and no others.

    `is_tied` is true if either the folder's config or the job's ties the embeddings.
    """
    config = read_json(folder / "config.json")
    unclaimed = plain_tensors(folder)
    decoder = ModelSpec(model).build()
    if isinstance(decoder, BackendDecoder):
        return _locate_for_backend(folder, config, unclaimed, decoder)
    naming = Naming.of(unclaimed)
    tables = embedding_key, head_key = naming.key(EMBEDDING), naming.key(HEAD)
    real = {key: each for key, each in unclaimed.items() if not each.is_alias}
    tied_keys = tuple(key for key in tables if key in real and is_tied)
    if is_tied:  # Files hold the one tensor under either name, or under both.
        if head_key in unclaimed:
            unclaimed.setdefault(embedding_key, unclaimed[head_key])
        if embedding_key in unclaimed:
            unclaimed.setdefault(head_key, unclaimed[embedding_key])
    embedding = unclaimed.get(embedding_key)

    buffers = buffer_specs(decoder)
    places: dict[str, tuple[Group, list[Stored]]] = {}
    for group in naming.groups(parameter_specs(decoder) | buffers):
        is_optional = group.specs.keys() <= buffers.keys() and group.key.endswith(".bias")
        if is_optional and group.key not in unclaimed:
            continue  # A setting has added it.
        stored = [_claim(unclaimed, key, group.shape, folder) for key in group.keys]
        places |= dict.fromkeys(group.specs, (group, stored))

    head = unclaimed.pop(head_key, None)
    if head and embedding and not _are_equal(head, embedding):
        raise UserError(
            f"forced_load_path: {folder} has an lm_head that differs from its embedding, and "
            "tying them would lose it. Set model.tie_embeddings = false."
        )
    for key in unclaimed:
        if not _is_unused(naming.text_name(key), model):
            raise UserError(f"forced_load_path: the model has no place for {key} in {folder}.")
    wide = _float32_keys(places)
    source = Source(config=config, naming=naming, tied_keys=tied_keys, float32_keys=wide)
    spare = {key: each for key, each in unclaimed.items() if key in real}
    return HfWeights(places, Remainder.of(folder, source, spare))


def _locate_for_backend(
    folder: Path, config: Table, unclaimed: dict[str, Stored], model: BackendDecoder
) -> HfWeights:
    """Does the work of `locate_hf_weights` for transformers' own module."""
    naming = Naming.of(unclaimed)
    text_naming = naming if is_wrapped(model, config) else None
    unclaimed = {key: each for key, each in unclaimed.items() if not each.is_alias}
    groups = groups_of(model, unclaimed, text_naming)
    counters = {name for name, each in model.named_buffers() if not each.is_floating_point()}
    places: dict[str, tuple[Group, list[Stored]]] = {}
    for group in groups:
        stored = [unclaimed.pop(key) for key in group.keys]
        if counters.isdisjoint(group.specs):
            for each in stored:
                _require_plain(each)
        group.require_fit(stored)
        if type(group) is RenamedGroup and not all(_are_equal(stored[0], x) for x in stored[1:]):
            raise UserError(
                f"forced_load_path: {' and '.join(group.keys[:2])} differ in {folder}, and the "
                "model ties them. Set tie_word_embeddings to false in its config.json."
            )
        places |= dict.fromkeys(group.specs, (group, stored))
    for name, own in model.own_names().items():
        if own not in places:
            raise UserError(f"forced_load_path: {folder} has no tensor for {name}.")
    for key in unclaimed:
        if not is_ignored(model, (text_naming.text_name(key) if text_naming else key) or ""):
            raise UserError(f"forced_load_path: the model has no place for {key} in {folder}.")
    keys = tuple(key for group in groups for key in group.keys)
    source = Source(config=config, naming=naming, float32_keys=_float32_keys(places), keys=keys)
    return HfWeights(places, Remainder.of(folder, source, unclaimed))


def _float32_keys(places: dict[str, tuple[Group, list[Stored]]]) -> tuple[str, ...]:
    """Names the tensors that are in float32 beside narrower ones."""
    claimed = [each for _, stored in places.values() for each in stored]
    is_mixed = any(each.dtype in PLAIN_TYPES and each.dtype != "F32" for each in claimed)
    return tuple({x.key: 0 for x in claimed if is_mixed and x.dtype == "F32"})


def _require_plain(stored: Stored) -> None:
    if stored.dtype not in PLAIN_TYPES:
        raise UserError(
            f"forced_load_path: {stored.key} in {stored.path} is {stored.dtype}, and has no scales "
            "that Maester knows. Use the unquantized weights."
        )


def _claim(unclaimed: dict[str, Stored], key: str, shape: tuple[int, ...], folder: Path) -> Stored:
    """Takes a tensor out of those that have no parameter yet, and checks that it fits."""
    stored = unclaimed.pop(key, None)
    if stored is None:
        advice = " If it is tied, set model.tie_embeddings = true." if key.endswith(HEAD) else ""
        raise UserError(f"forced_load_path: {folder} has no tensor {key}.{advice}")
    _require_plain(stored)
    if stored.shape != shape:
        raise UserError(
            f"forced_load_path: {stored.key} in {stored.path} has the shape {stored.shape}, not "
            f"{shape}."
        )
    return stored


def _is_unused(name: str | None, model: Architecture) -> bool:
    """Says whether the text model can do without a tensor, given its `Naming.text_name`."""
    if name is None:
        return True
    hf = family_of(model.model_name).hf
    return any(part in name for part in _UNUSED) or bool(hf and hf.is_unused(name, model))


def _are_equal(first: Stored, second: Stored) -> bool:
    """Compares all rows, as an lm_head may differ from the embedding only in new tokens' rows."""
    if first.key == second.key:
        return True
    if first.shape != second.shape:
        return False
    rows = first.shape[0]
    for start in range(0, rows, _ROWS_COMPARED_AT_ONCE):
        part = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
        if not torch.equal(first.read(part).float(), second.read(part).float()):
            return False
    return True
