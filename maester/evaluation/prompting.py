"""From a prompt to ids and from ids to text, as transformers does it with the model's export."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from maester.config.evaluation import EvaluationSettings
from maester.data.chat.template_probing import Templates
from maester.data.formats.base import BadRecord, Ids
from maester.data.tokenizer.files import Files, backend_of, chat_templates, named_tokens
from maester.errors import UserError

_PROBE_CHAT = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Quite so."}]


class Token(NamedTuple):
    text: str
    id: int


@dataclass(frozen=True)
class Prompter:
    """Encodes prompts and decodes answers, with the tokenizer's files as an export has them."""

    files: Files
    stops: frozenset[int]
    """These tokens end what the model writes."""
    is_chat_model: bool
    vocab_size: int
    max_length: int

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the fields, and not the cached tokenizer."""
        return Prompter, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _backend(self) -> Any:
        return backend_of(self.files)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Gives the text of each special token by its role, such as `eos_token`."""
        return named_tokens(self.files)

    @cached_property
    def opening(self) -> Token:
        """Gives the token from which lm-eval predicts a text that has no context."""
        for role in ("bos_token", "eos_token"):
            text = self.special_tokens.get(role, "")
            if (token_id := self._backend.token_to_id(text)) is not None:
                return Token(text, token_id)
        if not self.stops:
            raise UserError(
                "The tokenizer has no token to begin a text with. Set dataset.eos_token."
            )
        return Token(self._backend.id_to_token(min(self.stops)), min(self.stops))

    def templates(self, settings: EvaluationSettings) -> Templates | None:
        """Returns the chat template, if prompts are to have it."""
        texts = chat_templates(self.files)
        setting = settings.apply_chat_template
        if setting and "default" not in texts:
            raise UserError(
                "evaluation.apply_chat_template is true, but the tokenizer has no chat template. "
                "Remove the setting."
            )
        is_wanted = self.is_chat_model if setting is None else setting
        return Templates(texts, self.special_tokens) if is_wanted and "default" in texts else None

    def stops_at_its_templates_end(self) -> bool:
        """Says whether the chat template ends an answer with one of the model's stop tokens.

        That tells a chat model from a base model, which may have a template too.
        """
        texts = chat_templates(self.files)
        chat = (
            Templates(texts, self.special_tokens).tried(_PROBE_CHAT, {})
            if "default" in texts
            else ""
        )
        end = chat.partition(_PROBE_CHAT[-1]["content"])[2]
        return bool(self.stops & set(self._backend.encode(end, add_special_tokens=False).ids))

    def encode(self, texts: Sequence[str], with_opening: bool = True) -> list[Ids]:
        """Returns each text's ids. One that spells out the opening token does not get another."""
        needs_opening = {x: with_opening and not x.startswith(self.opening.text) for x in texts}
        ids_of: dict[str, Ids] = {}
        for adds_opening in (False, True):
            group = [text for text, needs in needs_opening.items() if needs == adds_opening]
            for text, encoding in zip(group, self._encode_all(group, adds_opening), strict=True):
                ids_of[text] = np.array(encoding.ids, np.int32)
                if (highest := max(encoding.ids, default=0)) >= self.vocab_size:
                    token = self._backend.id_to_token(highest)
                    raise UserError(f"the model's vocabulary lacks its token {token}.")
        return [ids_of[text] for text in texts]

    def prompt(self, text: str, templates: Templates | None) -> Ids:
        """Encodes a text, as a user's turn if there is a template. The result is never empty."""
        if templates:
            try:
                text = templates.fill([{"role": "user", "content": text}], {}, as_prompt=True)
            except BadRecord as error:
                raise UserError(f"{error}.") from None
        (ids,) = self.encode([text], with_opening=not templates)
        return ids if len(ids) else np.array([self.opening.id], np.int32)

    def decode(self, ids: list[int], with_special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not with_special)

    def continuation(self, prompt: Ids, new: list[int]) -> str:
        """Decodes new tokens, with the space that some tokenizers drop from the start of a text."""
        context = prompt[-8:].tolist()
        before, both = self.decode(context), self.decode(context + new)
        return both.removeprefix(before) if both.startswith(before) else self.decode(new)

    def _encode_all(self, texts: list[str], adds_special_tokens: bool) -> Any:
        try:
            return self._backend.encode_batch_fast(texts, add_special_tokens=adds_special_tokens)
        except TypeError:
            raise UserError("its text is not valid Unicode.") from None
