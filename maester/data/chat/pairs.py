"""A record of a preference, in any of the usual spellings, as two conversations."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from maester.data.chat.conversations import is_turn
from maester.data.chat.records import (
    Conversation,
    Turn,
    as_prompt,
    conversation_with,
    history_turns,
    keys_in_use,
    turns_or_text,
)
from maester.data.chat.tokens import common_length
from maester.data.formats.base import BadRecord
from maester.errors import suggest

SIDES = ("chosen", "rejected")
PAIR_COLUMNS = (*SIDES, "question")
"""Pairs have these columns beside those of conversations."""
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
"""This begins a turn in a transcript such as those of Anthropic's HH-RLHF."""
_PYTHON_TURNS = re.compile(r"\s*\[?\{'(role|content|from|value)': ")

_Side = str | list[Turn]


def pair_of(record: Any, column: str, arguments: Collection[str] = ()) -> list[Conversation]:
    """Returns the prompt with the chosen answer and with the rejected one, or raises `BadRecord`.

    The turns that both sides begin with are part of the prompt, whose answers are not trained on.
    `column` and `arguments` are as in `conversation_of`.
    """
    if not isinstance(record, dict):
        raise BadRecord("a pair is an object with 'chosen' and 'rejected', and this is not")
    rest = keys_in_use(record)
    given = [_take_side(record, rest, name) for name in SIDES]
    if given[0] == given[1]:
        raise BadRecord("'chosen' and 'rejected' are the same")
    prompt = _take_prompt(rest, column, given)
    sides = [_as_turns(side) for side in given] if prompt else _with_implied_prompt(*given)

    shared = _shared_turns(*sides)
    prompt += sides[0][:shared]
    answers = [side[shared:] for side in sides]
    if history := rest.pop("history", None):
        opening = 1 if prompt and _role(prompt[0]) == "system" else 0
        prompt[opening:opening] = history_turns(history)
    if any(_role(answer[0]) != "assistant" for answer in answers):
        raise BadRecord("'chosen' and 'rejected' must have the same prompt, and then an answer")
    if not prompt:
        raise BadRecord("there is no 'prompt', and 'chosen' and 'rejected' do not begin with one")
    if _role(prompt[-1]) == "assistant":
        raise BadRecord("the prompt ends with an answer. Move that into 'chosen' and 'rejected'")
    prompt = list(map(as_prompt, prompt))
    return [conversation_with(prompt + answer, dict(rest), arguments) for answer in answers]


def _take_side(record: dict[str, Any], rest: dict[str, Any], name: str) -> _Side:
    """Takes that side out of `rest`, which has the keys of the record that are not blank."""
    if name not in record:
        raise BadRecord(
            f"the pair has no {name!r}.{suggest(name, record)} It has "
            f"{', '.join(list(record)[:30])}"
        )
    side = _text_or_turns(rest.pop(name), name, "assistant") if name in rest else ""
    if isinstance(side, str) and not side.strip():
        raise BadRecord(f"the pair's {name!r} is empty")
    return side


def _text_or_turns(value: Any, key: str, role: str) -> _Side:
    """Reads a text, a turn or a list of turns. Tables hold the last two as JSON."""
    if type(value) in (int, float):  # As an answer to a sum.
        return str(value)
    if isinstance(value, str):
        if _PYTHON_TURNS.match(value):
            raise BadRecord(f"{key!r} has turns as Python prints them. Write them as JSON")
        parsed = None
        with suppress(ValueError):
            parsed = json.loads(value, strict=False)
        listed = parsed if isinstance(parsed, list) else [parsed]
        if not (listed and all(is_turn(x) and x.keys() & {"content", "value"} for x in listed)):
            return value
        value = listed
    try:
        return turns_or_text(value, role)
    except BadRecord as error:
        raise BadRecord(f"in {key!r}, {error}") from None


def _take_prompt(rest: dict[str, Any], column: str, sides: list[_Side]) -> list[Turn]:
    """Takes the prompt out of `rest`. Returns no turns if there is none, or if the sides have it.

    Many sets give whole conversations as the sides, and repeat their question as a `prompt`.
    """
    keys = ("prompt", column, "messages", "instruction", "question", "input")
    key = next((each for each in keys if each in rest), None)
    if key is None:
        return []
    prompt = _text_or_turns(rest[key], key, "user")
    first = sides[0]
    if isinstance(first, list) and _role(first[0]) != "assistant":
        if isinstance(prompt, str):
            if any(turn.message["content"] == prompt for turn in first):
                del rest[key]
            return []
        if _messages(prompt) == _messages(first[: len(prompt)]):
            del rest[key]
            return []
    del rest[key]
    if key == "instruction" and isinstance(prompt, str) and "input" in rest:
        prompt += f"\n{rest.pop('input')}"
    return turns_or_text(prompt, "user") if isinstance(prompt, str) else prompt


def _as_turns(side: _Side) -> list[Turn]:
    return turns_or_text(side, "assistant") if isinstance(side, str) else side


def _with_implied_prompt(chosen: _Side, rejected: _Side) -> list[list[Turn]]:
    """Returns both sides as whole conversations. Two texts ask the words that they begin with."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return [_as_turns(chosen), _as_turns(rejected)]
    if _SPEAKER.match(chosen) and _SPEAKER.match(rejected):
        return [_transcript(chosen), _transcript(rejected)]
    shared = chosen[: common_length(chosen.rstrip(), rejected.rstrip())]
    words = re.match(r"(?s).*\S(?=\s)", shared)  # These are the words that are whole in both.
    question = words[0] if words else ""
    prompt = turns_or_text(question, "user") if question else []
    return [prompt + _as_turns(text[len(question) :]) for text in (chosen, rejected)]


def _transcript(text: str) -> list[Turn]:
    _, *parts = _SPEAKER.split(text)
    spoken = zip(parts[::2], parts[1::2], strict=True)
    return turns_or_text([{"role": speaker, "content": said} for speaker, said in spoken], "")


def _shared_turns(chosen: list[Turn], rejected: list[Turn]) -> int:
    """Counts the turns that both sides begin with. Each side keeps at least its last."""
    most = min(len(chosen), len(rejected)) - 1
    return next((n for n in range(most) if chosen[n].message != rejected[n].message), most)


def _messages(turns: list[Turn]) -> list[dict[str, Any]]:
    return [turn.message for turn in turns]


def _role(turn: Turn) -> str:
    return turn.message["role"]
