"""The stop tokens and sampling settings that a model comes with, and that its export keeps."""

from importlib import metadata
from pathlib import Path
from typing import Any

from maester.checkpoint.state import State
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import MAIN_FILE, backend_of, read_files
from maester.files import read_json

GENERATION_FILE = "generation_config.json"
Settings = dict[str, Any]

_IN_OLD_CONFIGS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_ABOUT_THE_FILE = ("transformers_version", "_from_model_config", "_commit_hash")


def read_generation(folder: Path) -> Settings:
    """Of a Hugging Face model. Its `eos_token_id` lists those of both its files."""
    config, path = read_json(folder / "config.json"), folder / GENERATION_FILE
    own = read_json(path) if path.is_file() else {x: config.get(x) for x in _IN_OLD_CONFIGS}
    tables = own, config, config.get("text_config") or {}
    stops = [each for table in tables for each in _listed(table.get("eos_token_id"))]
    kept = {k: v for k, v in own.items() if v is not None and k not in _ABOUT_THE_FILE}
    return kept | {"eos_token_id": list(dict.fromkeys(stops))}


def for_tokenizer(settings: Settings, source: Path, tokenizer: Tokenizer) -> Settings:
    """Without the ids that mean something else to the job's tokenizer than to that folder's."""
    if not (settings and (source / MAIN_FILE).is_file()):
        return settings
    theirs = backend_of(read_files(source, str(source))[0])

    def is_same(id: int) -> bool:
        return id >= 0 and theirs.id_to_token(id) == tokenizer.backend.id_to_token(id)

    of_ids = (key for key in settings if key.endswith(("_token_id", "suppress_tokens")))
    changed = {key for key in of_ids if not all(map(is_same, _listed(settings[key])))}
    kept = {key: value for key, value in settings.items() if key not in changed}
    return kept | {"eos_token_id": list(filter(is_same, settings["eos_token_id"]))}


def stop_tokens(settings: Settings, stop: int | None, eos: int | None, vocab: int) -> list[int]:
    """The source's and the job's. A new end of an answer leads, as some tools take only the
    first."""
    given = [each for each in _listed(settings.get("eos_token_id")) if 0 <= each < vocab]
    return list(dict.fromkeys(_listed([*[stop] * (stop not in given), *given, eos])))


def token_ids(state: State) -> Settings:
    vocab = state.architecture.vocab_size
    stops = stop_tokens(state.generation, state.stop_token, state.eos_token, vocab)
    return {
        "bos_token_id": state.bos_token,
        "eos_token_id": stops if stops[1:] else next(iter(stops), None),
    }


def version_stamp() -> Settings:
    """Without it, transformers 4.57 takes a large tokenizer for a faulty one of Mistral's."""
    installed = next(iter(metadata.distributions(name="transformers")), None)
    return {"transformers_version": installed.version} if installed else {}


def _listed(ids: Any) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]
