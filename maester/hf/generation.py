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
    """Reads a Hugging Face model's settings. `eos_token_id` lists those of both its files."""
    config = read_json(folder / "config.json")
    if (folder / GENERATION_FILE).is_file():
        settings = read_json(folder / GENERATION_FILE)
    else:
        settings = {key: config.get(key) for key in _IN_OLD_CONFIGS}
    tables = settings, config, config.get("text_config") or {}
    stops = [token for table in tables for token in _id_list(table.get("eos_token_id"))]
    kept = {k: v for k, v in settings.items() if v is not None and k not in _ABOUT_THE_FILE}
    return kept | {"eos_token_id": list(dict.fromkeys(stops))}


def for_tokenizer(settings: Settings, source: Path, tokenizer: Tokenizer) -> Settings:
    """Drops the ids that mean something else to the job's tokenizer than to the `source`'s."""
    if not (settings and (source / MAIN_FILE).is_file()):
        return settings
    source_files, _ = read_files(source, str(source))
    source_backend = backend_of(source_files)

    def is_same(token: int) -> bool:
        if token < 0:
            return False
        return source_backend.id_to_token(token) == tokenizer.backend.id_to_token(token)

    def still_holds(key: str) -> bool:
        has_ids = key.endswith(("_token_id", "suppress_tokens"))
        return not has_ids or all(map(is_same, _id_list(settings[key])))

    kept = {key: value for key, value in settings.items() if still_holds(key)}
    return kept | {"eos_token_id": list(filter(is_same, settings["eos_token_id"]))}


def with_trained_stops(settings: Settings, tokenizer: Tokenizer) -> Settings:
    """Adds the tokens besides `tokenizer.stop` that end a trained answer, as after a tool call."""
    if not tokenizer.other_stops:
        return settings
    stops = [*_id_list(settings.get("eos_token_id")), *tokenizer.other_stops]
    return settings | {"eos_token_id": list(dict.fromkeys(stops))}


def stop_tokens(settings: Settings, stop: int | None, eos: int | None, vocab: int) -> list[int]:
    """Lists the starting weights' stop tokens, with the job's ends of an answer and of a text.

    An end of an answer that is new comes first, as some tools take only the first.
    """
    tokens = [token for token in _id_list(settings.get("eos_token_id")) if 0 <= token < vocab]
    if stop is not None and stop not in tokens:
        tokens.insert(0, stop)
    if eos is not None:
        tokens.append(eos)
    return list(dict.fromkeys(tokens))


def token_ids(state: State) -> Settings:
    """Returns the special ids that both of an export's config files have."""
    vocab = state.architecture.vocab_size
    stops = stop_tokens(state.generation, state.stop_token, state.eos_token, vocab)
    return {
        "bos_token_id": state.bos_token,
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
    }


def version_stamp() -> Settings:
    """Returns the installed version of transformers, as a config file has it.

    Without that, transformers 4.57 takes a large tokenizer for a faulty one of Mistral's.
    """
    installed = next(iter(metadata.distributions(name="transformers")), None)
    return {"transformers_version": installed.version} if installed else {}


def _id_list(ids: Any) -> list[int]:
    """A setting may have one id, a list of them, or anything else, which counts as none."""
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]
