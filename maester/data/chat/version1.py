"""Conversations as a job reads them that began under version 1 of the data. Do not change this.

It refuses tools, reasoning and switches, ignores those of parts, and keeps every special token of
a message as text. A job must skip and pack the same records as it did.
"""

import json
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from maester.config.tuning import SftSettings
from maester.data.chat.chatml import chatml_tokens
from maester.data.chat.conversations import is_turn
from maester.data.chat.template import own_templates
from maester.data.chat.template_probing import Ends, Templates
from maester.data.chat.tokens import CUT, Encoded, Encoder, Piece, any_of, defused, ids_of
from maester.data.formats.base import BadRecord
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import named_tokens

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


class Rendered1(NamedTuple):
    text: str
    answers: list[int]
    """Where each answer that is trained on begins, in the text without its cuts."""
    losses: frozenset[str] = frozenset()
    unused: frozenset[str] = frozenset()


def chatml1(tokenizer: Tokenizer, settings: SftSettings) -> str:
    first, start, end = chatml_tokens(tokenizer, settings)
    return (
        f"{{{{ {first} }}}}{{% for message in messages %}}"
        f"{{{{ {start} + message['role'] + '\\n' + message['content'] + {end} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {start} + 'assistant\\n' }}}}{{% endif %}}"
    )


class ChatTemplate1:
    def __init__(self, tokenizer: Tokenizer, settings: SftSettings):
        self._settings, self._encoder = settings, Encoder(tokenizer.files)
        is_chatml = settings.template == "chatml"
        text = chatml1(tokenizer, settings) if is_chatml else own_templates(tokenizer)["default"]
        self.texts = {"default": text}
        self._templates = Templates(self.texts, named_tokens(tokenizer.files))
        ends = Ends(self._templates, self._encoder)
        self._stop, self.stop_token = ends.stop, self._encoder.backend.token_to_id(ends.stop)
        markers = {name for name, token in self._encoder.added.items() if token.special}
        markers |= {x for x in self._encoder.any_added.findall(ends.probe) if "think" not in x}
        self._markers = any_of(name for name in markers if name[1:].strip())

    def render(self, record: Any) -> Rendered1:
        turns = _in_record(record, self._settings.conversation_column)
        turns = [turn | {"content": defused(turn["content"], self._markers)} for turn in turns]
        text = self._templates.fill(turns, {})
        for turn in turns:
            said = turn["content"].rpartition("</think>")[2].strip()
            if said not in text and json.dumps(said, ensure_ascii=False)[1:-1] not in text:
                raise _refusal(f"the chat template leaves out a turn of {turn['role']!r}")
        numbers = [n for n, turn in enumerate(turns) if n and turn["role"] == "assistant"]
        chosen = {"all": [], "last_assistant": numbers[-1:], "assistant_only": numbers}
        numbers = chosen[self._settings.mask_strategy]
        prompts = [self._templates.fill(turns[:number], {}, True) for number in numbers]
        if not all(map(text.startswith, prompts)):
            raise _refusal("the chat template writes a prompt otherwise than the text")
        return Rendered1(text, [len(prompt) - prompt.count(CUT) for prompt in prompts])

    def encode(self, conversations: list[Rendered1]) -> list[Encoded | BadRecord]:
        found = self._encoder.encode([each.text for each in conversations])
        return list(map(self._encoded, conversations, found))

    def _encoded(self, rendered: Rendered1, pieces: list[Piece]) -> Encoded | BadRecord:
        ids = ids_of(pieces)
        stops = np.flatnonzero(ids == self.stop_token)
        if len(stops) != rendered.text.count(self._stop):
            return _refusal(f"the tokenizer and the chat template disagree on {self._stop}")
        trained = np.full(len(ids), self._settings.mask_strategy == "all")
        starts = [_token_at(pieces, character) for character in rendered.answers]
        for start, limit in pairwise([*starts, len(ids)]):
            if not len(own := stops[(start <= stops) & (stops < limit)]):
                return _refusal(f"the chat template ends an answer without {self._stop}")
            trained[start : own[0] + 1] = True
        trained[0] = False
        return Encoded(ids, trained)


def _token_at(pieces: list[Piece], character: int) -> int:
    before = 0
    for _, length, encoding in pieces:
        for place in range(character, length):
            if (token := encoding.char_to_token(place)) is not None:
                return before + token
        before, character = before + len(encoding), max(0, character - length)
    return before


def _refusal(problem: str) -> BadRecord:
    return BadRecord(f"{problem}. The job began with an older Maester, and a new job may take it")


def _in_record(record: Any, column: str) -> list[dict[str, str]]:
    if not isinstance(record, dict):
        return _turns(record)
    turns = _turns(record.get(column, record.get("messages")))
    if record.get("tools") not in (None, "", "[]", []):
        raise _refusal("the record has tools")
    if (system := record.get("system")) and turns[0] != {"role": "system", "content": system}:
        turns.insert(0, _turn({"role": "system", "content": system}))
    return turns


def _turns(value: Any) -> list[dict[str, str]]:
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not (isinstance(value, list) and all(map(is_turn, value))):
        raise _refusal("this is not a list of turns")
    turns = list(map(_turn, value))
    answers = [turn["content"].strip() for turn in turns[1:] if turn["role"] == "assistant"]
    if not (answers and all(answers)):
        raise _refusal("the conversation has no answer, or an empty one")
    return turns


def _turn(turn: dict[str, Any]) -> dict[str, str]:
    keys = ("role", "content") if turn.get("role") else ("from", "value")
    role, content = _ROLES.get(str(turn[keys[0]]).lower()), turn.get(keys[1])
    if role is None:
        raise _refusal(f"the role {turn[keys[0]]!r} is unknown")
    for key in ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"):
        if turn.get(key):
            raise _refusal(f"a turn has {key}")
    for key in ("weight", "loss", "train"):
        if role == "assistant" and turn.get(key) not in (None, 1):
            raise _refusal(f"an answer has a {key!r}")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or content != content.encode(errors="replace").decode():
        raise _refusal(f"a turn of {role!r} has no valid text")
    return {"role": role, "content": content}
