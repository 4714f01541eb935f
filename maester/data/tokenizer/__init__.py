"""A tokenizer as its files, so that it can go to other ranks, workers, checkpoints and exports."""

import hashlib
import json
import re
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maester.config.settings import DatasetSettings
from maester.data.formats.base import Document, Ids, Rules, inside
from maester.data.tokenizer.auto import MODEL_CONFIG, with_what_transformers_adds
from maester.data.tokenizer.export import exported_files, opening_of
from maester.data.tokenizer.files import (
    CONFIG_FILE,
    MAIN_FILE,
    PATTERNS,
    PLAIN_CLASS,
    Files,
    as_file,
    backend_of,
    named_tokens,
    read_files,
    with_templates,
    write_files,
)
from maester.data.tokenizer.long_texts import PIECE, in_pieces
from maester.errors import UserError
from maester.hub import fetch


@dataclass(frozen=True)
class Tokenizer:
    """Turns documents into ids. It holds its files, and builds the backend from them."""

    files: Files
    bos: int | None
    eos: int | None
    """BOS and EOS are the ids around each document."""
    dropped: tuple[int, ...] = ()
    """These ids are stripped from a document's ends."""
    stop: int | None = None
    """This id ends an answer, if the job trains with a chat template."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    other_stops: tuple[int, ...] = ()
    """These ids end some of the trained answers in place of `stop`, as after a tool call."""

    @cached_property
    def backend(self) -> Any:
        backend = backend_of(self.files)
        backend.encode_special_tokens = True  # A document that mentions "<eos>" does not end there.
        return backend

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without the backend, which would lose its options."""
        return Tokenizer, tuple(getattr(self, each.name) for each in fields(self))

    def rules(self, settings: DatasetSettings, vocab_size: int) -> Rules:
        """Returns the rules by which to read data for this tokenizer."""
        return Rules(settings, vocab_size, self.bos, self.eos)

    def encode(self, documents: list[Document]) -> list[Ids]:
        """Returns each document's ids between its delimiters, or no ids for an empty document."""
        found = iter(self._ids_of([each for each in documents if isinstance(each, str)]))
        texts_as_ids = (
            self._as_text(x, next(found)) if isinstance(x, str) else x for x in documents
        )
        return list(map(self._delimited, texts_as_ids))

    @property
    def delimiter_count(self) -> int:
        return sum(map(len, self._ends[:2]))

    def text_of(self, ids: Ids) -> str:
        """Returns a document's text, without its delimiters."""
        return self.decode(ids[inside(ids, self._ends[2])].tolist())

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def size_in_use(self) -> int:
        """Returns the size without trailing special tokens, such as Gemma 3's image token."""
        ordinary = self.backend.get_vocab(with_added_tokens=False).values()
        added = [i for i, t in self.backend.get_added_tokens_decoder().items() if not t.special]
        return max([*ordinary, *added, self.bos or 0, self.eos or 0]) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of all that decides a document's ids."""
        content = json.dumps(
            [json.loads(self.files[MAIN_FILE]), self.bos, self.eos, self.dropped], sort_keys=True
        )
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @cached_property
    def vocabulary_digest(self) -> str:
        """Returns a digest of what the ids mean, without the added tokens."""
        return _digest(self.backend.get_vocab(with_added_tokens=False))

    @cached_property
    def meaning_digest(self) -> str:
        """Returns a digest of what the ids mean, with the added tokens."""
        return _digest(self.backend.get_vocab())

    def for_chat(self, templates: dict[str, str], stop: int) -> "Tokenizer":
        """Returns a copy with those chat templates in its files, for checkpoints and exports."""
        return replace(self, files=with_templates(self.files, templates), stop=stop)

    @cached_property
    def _ends(self) -> tuple[Ids, Ids, set[int | None]]:
        """Returns the ids before a document, those after it, and those to strip from its ends."""
        ends = delimiters(self.backend, self.bos, self.eos)
        before, after = (np.array(each, np.int32) for each in ends)
        return before, after, {self.bos, self.eos, *self.dropped}

    @cached_property
    def _special(self) -> tuple[NDArray[np.bool_], re.Pattern[str]]:
        """Returns whether each id is special, and a pattern that splits their spellings."""
        added = self.backend.get_added_tokens_decoder().items()
        names = {i: token.content for i, token in added if token.special and token.content[1:]}
        is_special = np.zeros(self.size, dtype=bool)
        is_special[list(names)] = True
        inside = (f"(?<={re.escape(x[0])})(?={re.escape(x[1:])})" for x in names.values())
        return is_special, re.compile("|".join(inside))

    def _ids_of(self, texts: list[str]) -> list[Ids]:
        is_long = [len(text) > 2 * PIECE for text in texts]
        short = iter(self._at_once([x for x, long in zip(texts, is_long, strict=True) if not long]))
        return [
            in_pieces(text, lambda piece: self._at_once([piece])[0]) if long else next(short)
            for text, long in zip(texts, is_long, strict=True)
        ]

    def _at_once(self, texts: list[str]) -> list[Ids]:
        found = self.backend.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return [np.array(encoding.ids, np.int32) for encoding in found]

    def _as_text(self, text: str, ids: Ids) -> Ids:
        """Returns a text's ids without special tokens, which some vocabularies can spell."""
        is_special, inside = self._special
        if is_special[ids].any() and len(parts := inside.split(text)) > 1:
            return np.concatenate(self._ids_of(parts))
        return ids

    def _delimited(self, ids: Ids) -> Ids:
        before, after, unwanted = self._ends
        start, stop, _ = inside(ids, unwanted).indices(len(ids))
        if start == stop:
            return ids[:0]
        ends = start, ids.item(0), len(ids) - stop, ids.item(-1)
        if ends == (len(before), self.bos, len(after), self.eos):
            return ids  # As in most files of tokens, and much quicker.
        return np.concatenate((before, ids[start:stop], after), dtype=np.int32, casting="unsafe")

    def exported(self) -> Files:
        """Returns its files as an export has them."""
        return exported_files(self.files, self._ends[0].tolist() if self.stop is None else None)

    def save(self, folder: Path) -> None:
        write_files(self.files, folder)


def delimiters(backend: Any, bos: int | None, eos: int | None) -> list[list[int]]:
    """Returns the ids that stand before a document, and those after it.

    A token that is both BOS and EOS stands once: before the document if the tokenizer puts it
    there, as the model will then be prompted with it.
    """
    before, after = ([] if each is None else [each] for each in (bos, eos))
    if before != after:
        return [before, after]
    return [before, []] if opening_of(backend) == before else [[], after]


def _digest(vocabulary: dict[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]


def load_tokenizer(name: str, settings: DatasetSettings, as_stored: bool = False) -> Tokenizer:
    """Loads a hub name, a folder, a `tokenizer.json` or a SentencePiece model.

    A checkpoint's copy is taken `as_stored`, so that no upgrade of transformers changes it.
    """
    path = fetch(name, [*PATTERNS, MODEL_CONFIG], "tokenizer_name")
    files, named = read_files(path, name, as_stored)
    warnings: list[str] = []
    if MAIN_FILE not in files or not (as_stored or named):
        files, warnings = with_what_transformers_adds(files, path, name)
    backend = backend_of(files)
    named |= named_tokens(files)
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
        files[CONFIG_FILE] = as_file(config | {"tokenizer_class": PLAIN_CLASS})
    dropped = tuple(sorted(set(settings.drop_tokens)))
    return Tokenizer(files, bos, eos, dropped, warnings=tuple(warnings))


def _delimiter(
    key: str, given: int | None, named: dict[str, Any], backend: Any, name: str
) -> int | None:
    if given is None:
        return backend.token_to_id(named[key]) if key in named else None
    if given >= 2**32 or (given >= 0 and backend.id_to_token(given) is None):
        raise UserError(
            f"dataset.{key} is {given}, but the tokenizer {name} has no such id. "
            "Remove the setting to use the tokenizer's own."
        )
    return None if given < 0 else given
