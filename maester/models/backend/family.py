"""`model_name = "transformers"`: from settings and config.json files to a decoder, and back."""

import json
from pathlib import Path
from typing import Any

from maester.config.architecture import BACKEND, Architecture
from maester.config.settings import ModelSettings
from maester.errors import UserError, suggest
from maester.files import read_json
from maester.hub import fetch
from maester.models.backend.decoder import BackendDecoder
from maester.models.backend.forms import findings_of
from maester.models.backend.modules import parsed, text_config_of
from maester.models.backend.sizes import architecture_of, config_of
from maester.models.family import Table

_NOT_IN_THE_FORWARD_PASS = {
    *("architectures", "transformers_version", "dtype", "torch_dtype", "_name_or_path"),
    *("bos_token_id", "eos_token_id"),
}


def build(model: Architecture, masks_documents: bool) -> BackendDecoder:
    findings = findings_of(json.loads(model.config))
    return BackendDecoder(model, config_of(model), findings.anatomy, findings.form, masks_documents)


def architecture_from_config(config: Table) -> Architecture:
    """Reads and checks a config.json. Of a multimodal model, it takes the text model."""
    text = {k: v for k, v in text_config_of(config).items() if k != "quantization_config"}
    return architecture_of(text, findings_of(text).anatomy)


def resolve(settings: ModelSettings, source: Architecture | None) -> Architecture:
    """Returns the architecture of `model.config`, or else of the starting weights."""
    given = settings.model.model_dump(exclude_none=True)
    _refuse_other_settings(settings)
    if name := given.pop("config", None):
        where, config = "model.config", _read(name)
    elif source and source.model_name == BACKEND:
        where, config = "forced_load_path", json.loads(source.config)
        given.setdefault("vocab_size", source.vocab_size)
    else:
        raise UserError(
            f'model_name = "{BACKEND}" needs a config.json. Set model.config to one, or '
            "forced_load_path to a Hugging Face model."
        )
    try:
        text = text_config_of(config)
        model = architecture_from_config(text | _options(text, given.pop("options", {})))
    except UserError as error:
        raise UserError(f"{where}: cannot use that model: {error}") from None
    model = model.changed(vocab_size=given.pop("vocab_size", model.vocab_size))
    sizes = model.model_dump()
    # A job's stored config has all sizes, as they were read.
    if changed := [key for key, value in given.items() if value != sizes[key]]:
        raise UserError(
            f'model.{changed[0]} does not apply to model_name = "{BACKEND}". Change the keys of '
            "its config.json in model.options, by transformers' names."
        )
    return model


def _refuse_other_settings(settings: ModelSettings) -> None:
    is_set = {
        "flavor": "flavor" in settings.model_fields_set and settings.flavor != "custom",
        "norm_type": settings.norm_type != ModelSettings().norm_type,
        "enable_mup": settings.enable_mup,
    }
    if names := [name for name, value in is_set.items() if value]:
        raise UserError(f'{names[0]} does not apply to model_name = "{BACKEND}". Remove it.')


def _read(name: str) -> Table:
    """Reads a config.json from a file, a folder, the hub, or its own text."""
    if name.lstrip().startswith("{"):
        try:
            return json.loads(name)
        except ValueError as error:
            raise UserError(f"model.config is no valid JSON: {error}.") from None
    if Path(name).is_file():
        return read_json(Path(name))
    return read_json(fetch(name, ["config.json"], "model.config") / "config.json")


def _options(config: Table, options: Table) -> Table:
    """Refuses a key that transformers would accept and ignore."""
    known = parsed(config).to_dict()
    for key in options.keys() - known.keys():
        raise UserError(f"model.options.{key} is no key of its config.json.{suggest(key, known)}")
    return options


def changed_keys(ours: Architecture, theirs: Architecture) -> dict[str, tuple[Any, Any]]:
    """Returns the keys in which two models' configs compute different things, with both values."""
    our_keys, their_keys = (parsed(config_of(x)).to_dict() for x in (ours, theirs))
    keys = sorted((our_keys.keys() | their_keys.keys()) - _NOT_IN_THE_FORWARD_PASS)
    pairs = {key: (our_keys.get(key), their_keys.get(key)) for key in keys}
    return {key: pair for key, pair in pairs.items() if json.dumps(pair[0]) != json.dumps(pair[1])}
