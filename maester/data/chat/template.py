"""From a conversation to its ids, and to which of them are trained on.

Every template, `chatml` too, is written by transformers' `apply_chat_template` and tokenized as one
text, as there. So a model is prompted with the ids that it was trained on.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from maester.config.tuning import SftSettings
from maester.data.chat.answers import Dialogue
from maester.data.chat.chatml import chatml
from maester.data.chat.loss_mask import LossMask, Sample
from maester.data.chat.omissions import is_in
from maester.data.chat.records import (
    REASONING,
    RESULT_KEY,
    ROLES,
    Conversation,
    Message,
    Turn,
    conversation_of,
    is_call,
)
from maester.data.chat.spellings import Spellings
from maester.data.chat.template_probing import OTHERWISE, Ends, Templates, markers_of
from maester.data.chat.tokens import (
    CUT,
    Encoded,
    EncodedSpan,
    Encoder,
    defused,
    ids_of,
    trained_tokens,
)
from maester.data.chat.turn_tokens import with_template_decided
from maester.data.formats.base import BadRecord
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import chat_templates, named_tokens
from maester.errors import UserError

_ACTED_ON = re.compile(
    r"chosen|rejected.*|labels?|kto_tag|reward|history|input_ids|.*(mask|weight|loss).*|train.*"
    r"|tool(s|_calls|_responses)|function.*|documents|system.*|.*(reason|think).*|instructions?"
    r"|input|context",
    re.IGNORECASE,
)
"""These keys change what other trainers do. Any other unused key only gets a mention."""
_OWN = {"role", "content", "tool_calls", *REASONING}
_SPELLED = "spell out a special token or a turn marker, which is trained on as plain text"


class Rendered(NamedTuple):
    """Holds a conversation as the template has written it."""

    samples: list[Sample]
    losses: set[str]
    """The user must be told these things of the conversation."""
    unused: set[str]


def own_templates(tokenizer: Tokenizer) -> dict[str, str]:
    if "default" not in (texts := chat_templates(tokenizer.files)):
        raise UserError(
            'sft.template is "tokenizer", but the tokenizer has no chat template. Name an instruct '
            f"model's as tokenizer_name, or {OTHERWISE}."
        )
    return texts


class ChatTemplate:
    """Writes records out as text, and tokenizes that with a mask of what is trained on."""

    def __init__(self, tokenizer: Tokenizer, settings: SftSettings):
        settings = with_template_decided(settings, tokenizer)
        self._settings = settings
        self._encoder = Encoder(tokenizer.files)
        is_chatml = settings.template == "chatml"
        self.texts = (
            {"default": chatml(tokenizer, settings)} if is_chatml else own_templates(tokenizer)
        )
        self._templates = Templates(self.texts, named_tokens(tokenizer.files))
        self._spellings = Spellings(self._templates)
        self._ends = Ends(self._templates, self._encoder, self._spellings.call)
        self._markers, self._markers_in_answers = markers_of(
            self._templates, self._encoder, self._ends, self._spellings.call
        )
        self._mask = LossMask(settings.mask_strategy, self._ends)
        self.arguments = self._templates.arguments
        """The template reads these keys of a record."""
        self.stop_token = self.id_of(self._ends.stop)
        """This id ends an answer."""
        self.call_stop_token = self.id_of(self._ends.of_call or self._ends.stop)
        """This id ends a tool call."""

    def id_of(self, token: str) -> int:
        return self._encoder.backend.token_to_id(token)

    def render(self, record: Any) -> Rendered:
        """Writes a record out with the template, or raises `BadRecord`."""
        column = self._settings.conversation_column
        return self.render_conversation(conversation_of(record, column, self.arguments))

    def render_conversation(self, conversation: Conversation) -> Rendered:
        turns = conversation.turns
        messages = list(map(self._message, turns))
        options = _defused(self._spellings.of_options(conversation.options), self._markers)
        dialogue = Dialogue(self._templates, self._encoder, self._ends, messages, options)
        unused = {*conversation.unused, *self._unused(messages, options, dialogue.whole)}
        if "tools" in options and not self._spellings.writes_tools:
            if not self._spellings.call:  # DeepSeek's writes only the calls.
                raise BadRecord(f"the chat template has no place for tools: {OTHERWISE}")
            unused.add("tools")
        samples, losses = self._mask.samples(turns, dialogue)
        if CUT in dialogue.whole or any(CUT in each.rest for each in samples):
            losses.add(_SPELLED)
        for role in {each["role"] for each in messages} - ROLES.keys():
            if not self._spellings.names_role(role):
                losses.add("have a turn of an unknown role, which does not count as an answer")
        told = set(filter(_ACTED_ON.fullmatch, unused))
        losses |= {f"have {key!r}, which is not used" for key in told}
        return Rendered(samples, losses, unused - told)

    def encode(self, samples: list[Sample]) -> list[Encoded | BadRecord]:
        texts = [each.text for each in samples]
        return list(map(self._encoded, samples, texts, self._encoder.encode(texts)))

    def _encoded(self, sample: Sample, text: str, spans: list[EncodedSpan]) -> Encoded | BadRecord:
        ids = ids_of(spans)
        for stop in sorted({self._ends.stop, *sample.ends}):
            surplus = np.count_nonzero(ids == self.id_of(stop)) - text.count(stop)
            if surplus > 0:
                return BadRecord(f"the tokenizer makes {stop} of a message's text")
            if surplus:
                return BadRecord(
                    f"the tokenizer spells out the {stop} that the chat template writes. Set "
                    '"normalized": false for that token, in tokenizer.json and '
                    "tokenizer_config.json"
                )
        trained = trained_tokens(text, sample.wanted(), spans)
        trained[0] = False  # Nothing predicts it.
        return Encoded(ids, trained)

    def _message(self, turn: Turn) -> Message:
        """Returns a message as the template takes it, with any markers in its text defused."""
        spelled = self._spellings.of(turn)
        own = self._markers_in_answers if spelled["role"] == "assistant" else self._markers
        return {
            key: _defused(value, own if key == "content" else self._markers)
            for key, value in spelled.items()
        }

    def _unused(self, messages: list[Message], options: dict[str, Any], text: str) -> Iterator[str]:
        """Yields the keys of the options and of the messages that the template does not write."""
        source = self._templates.text_for(options)
        yield from (key for key in options if key not in source)
        for message in messages:
            for key in message.keys() - _OWN:
                is_text = isinstance(message[key], str)
                is_read = re.search(rf"""(\.|\[['"]|get\(['"]){re.escape(key)}\b""", source)
                is_of_call = key == "function_calls" or RESULT_KEY.fullmatch(key)
                if is_of_call and is_call(message) and not is_read:
                    raise BadRecord(f"the chat template has no place for {key}: {OTHERWISE}")
                if not (is_read and (not is_text or is_in(message[key], text))):
                    yield key


def _defused(value: Any, markers: re.Pattern[str]) -> Any:
    """Returns a value in all of whose strings the markers are cut, so that they stay text."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRecord("the text has half of a surrogate pair") from None
        return defused(value, markers)
    if isinstance(value, dict):
        return {_defused(key, markers): _defused(each, markers) for key, each in value.items()}
    return [_defused(each, markers) for each in value] if isinstance(value, list) else value
