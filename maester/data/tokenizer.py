"""A tokenizer as its files, so that it can go to other ranks, workers, checkpoints and exports."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from maester.config.settings import DatasetSettings
from maester.errors import UserError, first_line
from maester.files import read_json, read_text
from maester.hub import fetch

MAIN_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_FILES = [
    MAIN_FILE,
    CONFIG_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
]


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, bytes]
    bos: int | None
    eos: int | None
    """The ids around each document."""

    @cached_property
    def backend(self) -> Any:
        return _backend(self.files[MAIN_FILE].decode())

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.bos, self.eos)  # The backend would lose its options.

    def document(self, text: str) -> list[int]:
        """The ids of a document between its delimiters, or nothing for an empty one."""
        ids = self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        before, after = ([] if each is None else [each] for each in (self.bos, self.eos))
        return [*before, *ids, *after] if ids else []

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def size_in_use(self) -> int:
        """Without the special tokens at the end that no text yields, such as Gemma 3's image."""
        ordinary = self.backend.get_vocab(with_added_tokens=False).values()
        added = [i for i, t in self.backend.get_added_tokens_decoder().items() if not t.special]
        return max([*ordinary, *added, self.bos or 0, self.eos or 0]) + 1

    @cached_property
    def fingerprint(self) -> str:
        content = json.dumps(
            [json.loads(self.files[MAIN_FILE]), self.bos, self.eos], sort_keys=True
        )
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (MAIN_FILE, "tokenizer.model", "vocab.json"))


def load_tokenizer(name: str, settings: DatasetSettings) -> Tokenizer:
    """`name` is a hub name, a folder or a `tokenizer.json`."""
    path = fetch(name, _FILES, "tokenizer_name")
    folder, main = (path, path / MAIN_FILE) if path.is_dir() else (path.parent, path)
    if main.suffix != ".json" or not (main.is_file() or has_tokenizer(folder)):
        raise UserError(f"tokenizer_name: {name} is not a {MAIN_FILE}, or a folder with one.")
    beside = [each for each in _FILES if main.name == MAIN_FILE and (folder / each).is_file()]
    files = {each: (folder / each).read_bytes() for each in beside}
    files[MAIN_FILE] = read_text(main).encode() if main.is_file() else _convert(folder)
    try:
        backend = _backend(files[MAIN_FILE].decode())
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"tokenizer_name: cannot read {main}: {first_line(error)}") from None

    named: dict[str, Any] = {}
    for each in ("special_tokens_map.json", CONFIG_FILE):
        if each in files:
            named |= {key: value for key, value in read_json(folder / each).items() if value}
    bos = _delimiter("bos_token", settings.bos_token, named, backend, name)
    eos = _delimiter("eos_token", settings.eos_token, named, backend, name)
    if eos is None and settings.eos_token is None:
        raise UserError(
            f"The tokenizer {name} names no end-of-text token. Set dataset.eos_token to its id, "
            "or to -1 for none."
        )
    if CONFIG_FILE not in files:  # Without one, transformers would guess from the model's type.
        ids = {"bos_token": bos, "eos_token": eos}
        config = {key: backend.id_to_token(i) for key, i in ids.items() if i is not None}
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        files[CONFIG_FILE] = json.dumps(config, indent=2).encode()
    return Tokenizer(files, bos, eos)


def _backend(text: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(text)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # A document that mentions "<eos>" does not end there.
    return backend


def _delimiter(
    key: str, given: int | None, named: dict[str, Any], backend: Any, name: str
) -> int | None:
    if given is None:
        token = named.get(key)
        token = token.get("content") if isinstance(token, dict) else token
        return backend.token_to_id(token) if isinstance(token, str) else None
    if given >= 2**32 or (given >= 0 and backend.id_to_token(given) is None):
        raise UserError(
            f"dataset.{key} is {given}, but the tokenizer {name} has no such id. "
            "Remove the setting to use the tokenizer's own."
        )
    return None if given < 0 else given


def _convert(folder: Path) -> bytes:
    """Older repositories have only a vocabulary, from which transformers builds the rest."""
    from transformers import AutoTokenizer

    try:
        with tempfile.TemporaryDirectory() as scratch:
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(scratch)
            return Path(scratch, MAIN_FILE).read_bytes()
    except Exception as error:
        raise UserError(
            f"tokenizer_name: {folder} has no {MAIN_FILE}, and transformers could not make one: "
            f"{first_line(error)}"
        ) from None
