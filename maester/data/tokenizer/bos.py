"""Which token begins a document unless the config says so, and whether an export adds that token.

A job follows its tokenizer in both. llama.cpp's converter knows a tokenizer by the ids that it
gives a fixed text, so an export that added or dropped a BOS would be unknown to it.
"""

from typing import Any

from maester.data.tokenizer.files import (
    PLAIN_CLASS,
    Files,
    chat_templates,
    named_tokens,
    table_of,
)

_PLAIN_CLASSES = (PLAIN_CLASS, "TokenizersBackend")
_CLASSES_WITH_BOS = ("Llama", "CodeLlama", "Gemma")
"""In transformers 4, these classes add a BOS unless the config says otherwise."""


def opening_of(backend: Any) -> list[int]:
    """Returns the ids that the tokenizer itself puts before a text."""
    marked = backend.encode("a")
    own = [index for index, each in enumerate(marked.special_tokens_mask) if not each]
    return marked.ids[: own[0]] if own else []


def named_bos(files: Files, backend: Any) -> int | None:
    text = named_tokens(files).get("bos_token")
    return None if text is None else backend.token_to_id(text)


def default_bos(files: Files, backend: Any, eos: int | None) -> int | None:
    """Returns the token with which the tokenizer's model has seen its texts begin.

    A BOS that is named and never used is none, unless nothing else would part the documents.
    """
    opening, named = opening_of(backend), named_bos(files, backend)
    if len(opening) == 1:
        return opening[0]
    return named if opening or eos in (None, named) or _expects_bos(files) else None


def leaves_bos_to_the_caller(files: Files, backend: Any) -> bool:
    """Tells whether the model expects a BOS that no version of transformers adds to a text.

    Version 4 follows `add_bos_token` in a model's own class, and version 5 never does.
    """
    is_added = _asks_for_bos(files) and table_of(files).get("tokenizer_class") not in _PLAIN_CLASSES
    return _expects_bos(files) and not is_added and not opening_of(backend)


def _expects_bos(files: Files) -> bool:
    """Tells whether the config asks for the BOS, or the chat template writes it."""
    if (text := named_tokens(files).get("bos_token")) is None:
        return False
    template = chat_templates(files).get("default", "")
    return _asks_for_bos(files) or "bos_token" in template or text in template


def _asks_for_bos(files: Files) -> bool:
    config = table_of(files)
    by_default = str(config.get("tokenizer_class")).startswith(_CLASSES_WITH_BOS)
    return bool(config.get("add_bos_token", by_default))
