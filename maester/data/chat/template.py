"""From a conversation to its ids, and to which of them are trained on.

Every template, `chatml` too, is written by transformers' `apply_chat_template` and tokenized as one
text, as there. So a model is prompted with the ids that it was trained on.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.config.tuning import SftSettings
from maester.data.chat.chatml import chatml
from maester.data.chat.loss_mask import TemplatedText
from maester.data.chat.records import Conversation, Message, Turn, conversation_of
from maester.data.chat.template_probing import OTHERWISE, Ends, Spellings, Templates, markers_of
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
)
"""These keys change what other trainers do. Any other unused key only gets a mention."""
_OWN = {"role", "content", "tool_calls", "reasoning_content", "thinking"}
_REASONING = (
    "have reasoning that the chat template leaves out. Some keep it only after the last "
    'question. sft.template = "chatml" keeps all'
)
_BESIDE = "have text beside a tool call or before <think> that the chat template leaves out"
_SPELLED = "spell out a special token or a turn marker, which is trained on as plain text"


class Rendered(NamedTuple):
    """Holds a conversation as the template has written it."""

    text: str
    wanted: NDArray[np.bool_]
    """This says of each character whether it is to be trained on."""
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
        self._ends = Ends(self._templates, self._encoder)
        self._spellings = Spellings(self._templates)
        self._markers, self._markers_in_answers = markers_of(
            self._templates, self._encoder, self._ends, self._spellings
        )
        self.stop_token: int = self._encoder.backend.token_to_id(self._ends.stop)
        """This id ends an answer."""

    def render(self, record: Any) -> Rendered:
        """Writes a record out with the template, or raises `BadRecord`."""
        conversation = conversation_of(record, self._settings.conversation_column)
        messages = [self._message(turn.message) for turn in conversation.turns]
        options = _defused(conversation.options, self._markers)
        text = TemplatedText(
            self._templates, self._encoder, self._ends, self._markers, messages, options
        )
        losses = set(_losses(messages, text.whole, self._spellings.left_out))
        if CUT in text.whole:
            losses.add(_SPELLED)
        unused = {*conversation.unused, *self._unused(messages, options, text.whole)}
        if "tools" in options and not self._spellings.writes_tools:
            if not self._spellings.call:  # DeepSeek's writes only the calls.
                raise BadRecord(f"the chat template has no place for tools: {OTHERWISE}")
            unused.add("tools")
        told = set(filter(_ACTED_ON.fullmatch, unused))
        losses |= {f"have {key!r}, which is not used" for key in told}
        return Rendered(text.whole, self._wanted(conversation, text), losses, unused - told)

    def encode(self, conversations: list[Rendered]) -> list[Encoded | BadRecord]:
        found = self._encoder.encode([each.text for each in conversations])
        return list(map(self._encoded, conversations, found))

    def _encoded(self, rendered: Rendered, spans: list[EncodedSpan]) -> Encoded | BadRecord:
        ids = ids_of(spans)
        stop = self._ends.stop
        surplus = np.count_nonzero(ids == self.stop_token) - rendered.text.count(stop)
        if surplus > 0:
            return BadRecord(f"the tokenizer makes {stop} of a message's text")
        if surplus:
            return BadRecord(
                f"the tokenizer spells out the {stop} that the chat template writes. Set "
                '"normalized": false for that token, in tokenizer.json and tokenizer_config.json'
            )
        trained = trained_tokens(rendered.text, rendered.wanted, spans)
        trained[0] = False  # Nothing predicts it.
        return Encoded(ids, trained)

    def _message(self, message: Message) -> Message:
        """Returns a message as the template takes it, with any markers in its text defused."""
        spelled = self._spellings.of(message)
        markers = self._markers_in_answers if message["role"] == "assistant" else self._markers
        content = _defused(spelled["content"], markers)
        return _defused(spelled | {"content": None}, self._markers) | {"content": content}

    def _wanted(self, conversation: Conversation, text: TemplatedText) -> NDArray[np.bool_]:
        """Returns whether each character of the text is to be trained on.

        The mask strategy chooses answers. The turns' switches take from those, or add other turns.
        """
        strategy = self._settings.mask_strategy
        turns = conversation.turns
        wanted = np.full(len(text.whole), strategy == "all")
        # An opening turn answers nothing, and few templates can write a prompt for it.
        answers = [n for n, turn in enumerate(turns) if n and turn.message["role"] == "assistant"]
        chosen = {"all": [], "last_assistant": answers[-1:]}.get(strategy, answers)
        reached = 0
        for number, turn in enumerate(turns):
            changes = _switches(turn) - {strategy == "all"}
            if number not in answers:
                if changes:
                    _switch(wanted, turn, text, number, None)
            elif number in chosen or (strategy == "all" and changes):
                start, stop = text.answer(number)
                if start < reached:
                    raise BadRecord(f"the chat template ends an answer without {self._ends.stop}")
                reached = stop
                wanted[start:stop] = turn.train is not False
                if turn.spans:
                    _switch(wanted, turn, text, number, (start, stop))
        return wanted

    def _unused(self, messages: list[Message], options: dict[str, Any], text: str) -> Iterator[str]:
        """Yields the keys of the options and of the messages that the template does not write."""
        source = self._templates.text_for(options)
        yield from (key for key in options if key not in source)
        for message in messages:
            for key in message.keys() - _OWN:
                is_text = isinstance(message[key], str)
                is_read = re.search(rf"""(\.|\[['"]|get\(['"]){re.escape(key)}\b""", source)
                if not (is_read and (not is_text or _is_in(message[key], text))):
                    yield key


def _switches(turn: Turn) -> set[bool]:
    return {train for *_, train in turn.spans} | ({turn.train} if turn.train is not None else set())


def _switch(
    wanted: NDArray[np.bool_],
    turn: Turn,
    text: TemplatedText,
    number: int,
    answer: tuple[int, int] | None,
) -> None:
    """Applies the switches of a turn's text. Its end token is trained on if any of that is.

    `answer` has the turn's bounds in the text, if it is an answer.
    """
    content = turn.message["content"]
    if not isinstance(content, str):
        raise BadRecord("a turn whose content is not text has a switch")
    if not content.strip():
        return
    offsets, end = text.content(number, content)
    found = offsets >= (answer[0] if answer else 0)
    if not (answer or found[len(content) - len(content.lstrip())]):
        raise BadRecord("the chat template rewrites a turn that has a switch")
    default = wanted[offsets[found][-1]] if turn.train is None else turn.train
    own = np.full(len(content), default)
    for start, stop, train in turn.spans:
        own[start:stop] = train
    if answer and not own[: found.argmax()].all():  # The template has rewritten that start.
        wanted[answer[0] : offsets[found][0]] = False
    wanted[offsets[found]] = own[found]
    if not answer:
        wanted[end] = own.any()
    elif "tool_calls" not in turn.message:
        wanted[offsets[found][-1] + 1 : answer[1]] = own.any()
        wanted[answer[0] : answer[1]] &= own.any() or "reasoning_content" in turn.message


def _losses(messages: list[Message], text: str, left_out: set[str]) -> Iterator[str]:
    """Yields what the template has left out. Raises `BadRecord` if that spoils the conversation."""
    contents = [x["content"] if isinstance(x["content"], str) else "" for x in messages]
    given = CUT.join([*contents, *(each.get("reasoning_content", "") for each in messages)])

    def is_lost(part: str) -> bool:
        """Goes by the count, as another turn may say the same."""
        part = part.strip()
        return bool(part) and text.count(part) < given.count(part)

    for message, content in zip(messages, contents, strict=True):
        thought, _, said = content.rpartition("</think>")
        if "tool_calls" in message:
            if is_lost(said):
                yield _BESIDE
        elif not _is_in(said, text) or (said and message["role"] in left_out):
            raise BadRecord(
                f"the chat template leaves out a turn of {message['role']!r}. Write its text into "
                "the user's turn"
            )
        before, _, thought = thought.rpartition("<think>")
        if is_lost(before):
            yield _BESIDE
        if is_lost(thought) or is_lost(message.get("reasoning_content", "")):
            yield _REASONING


def _is_in(part: str, text: str) -> bool:
    return part.strip() in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text


def _defused(value: Any, markers: re.Pattern[str]) -> Any:
    """Returns a value in all of whose strings the markers are cut, so that they stay text."""
    if isinstance(value, dict):
        return {_defused(key, markers): _defused(each, markers) for key, each in value.items()}
    if isinstance(value, list):
        return [_defused(each, markers) for each in value]
    if not isinstance(value, str):
        return value
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRecord("the text has half of a surrogate pair") from None
    return defused(value, markers)
