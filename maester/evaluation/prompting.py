"""From a prompt to ids and from ids to text, as transformers does it with the model's export."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from maester.config.evaluation import EvaluationSettings
from maester.data.chat.template_probing import Templates
from maester.data.formats.base import BadRecord, Ids
from maester.data.tokenizer.files import Files, backend_of, chat_templates, named_tokens
from maester.errors import UserError

_CHAT = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Quite so."}]


@dataclass(frozen=True)
class Prompter:
    files: Files
    stops: frozenset[int]
    """The tokens that end what the model writes."""
    is_chat_model: bool
    vocab_size: int
    max_length: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Prompter, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def _backend(self) -> Any:
        return backend_of(self.files)

    @cached_property
    def named(self) -> dict[str, str]:
        return named_tokens(self.files)

    @cached_property
    def opening(self) -> tuple[str, int]:
        """The token from which lm-eval predicts a text that has no context, and its id."""
        spelled = (self.named.get(role, "") for role in ("bos_token", "eos_token"))
        for token in (each for each in spelled if self._backend.token_to_id(each) is not None):
            return token, self._backend.token_to_id(token)
        for number in sorted(self.stops):
            return self._backend.id_to_token(number), number
        raise UserError("The tokenizer has no token to begin a text with. Set dataset.eos_token.")

    def templates(self, settings: EvaluationSettings) -> Templates | None:
        """The chat template, if prompts are to have it."""
        wish, texts = settings.apply_chat_template, chat_templates(self.files)
        if wish and "default" not in texts:
            raise UserError(
                "evaluation.apply_chat_template is true, but the tokenizer has no chat template. "
                "Remove the setting."
            )
        is_wanted = self.is_chat_model if wish is None else wish
        return Templates(texts, self.named) if is_wanted and "default" in texts else None

    def stops_at_its_templates_end(self) -> bool:
        """As a chat model does. A base model may have a template too, but does not."""
        texts = chat_templates(self.files)
        chat = Templates(texts, self.named).tried(_CHAT, {}) if "default" in texts else ""
        end = chat.partition(_CHAT[-1]["content"])[2]
        return bool(self.stops & set(self._backend.encode(end, add_special_tokens=False).ids))

    def encode(self, texts: Sequence[str], with_opening: bool = True) -> list[Ids]:
        """A text that spells out the opening token does not get another."""
        found: dict[str, Ids] = {}
        adds = {x: with_opening and not x.startswith(self.opening[0]) for x in texts}
        for is_added in (False, True):
            own = [text for text in adds if adds[text] == is_added]
            for text, each in zip(own, self._encode_all(own, is_added), strict=True):
                found[text] = np.array(each.ids, np.int32)
                if (highest := max(each.ids, default=0)) >= self.vocab_size:
                    token = self._backend.id_to_token(highest)
                    raise UserError(f"the model's vocabulary lacks its token {token}.")
        return [found[text] for text in texts]

    def prompt(self, text: str, templates: Templates | None) -> Ids:
        try:
            turns = [{"role": "user", "content": text}]
            text = templates.fill(turns, {}, as_prompt=True) if templates else text
        except BadRecord as error:
            raise UserError(f"{error}.") from None
        (ids,) = self.encode([text], with_opening=not templates)
        return ids if len(ids) else np.array([self.opening[1]], np.int32)

    def decode(self, ids: list[int], with_special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not with_special)

    def continuation(self, prompt: Ids, new: list[int]) -> str:
        """With the space that some tokenizers drop from the start of a text."""
        before, both = (self.decode([*prompt[-8:].tolist(), *each]) for each in ([], new))
        return both.removeprefix(before) if both.startswith(before) else self.decode(new)

    def _encode_all(self, texts: list[str], is_added: bool) -> Any:
        try:
            return self._backend.encode_batch_fast(texts, add_special_tokens=is_added)
        except TypeError:
            raise UserError("its text is not valid Unicode.") from None
