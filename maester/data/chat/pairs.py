"""A record of a preference, in any of the usual spellings, as two conversations."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from maester.data.chat.conversations import is_turn
from maester.data.chat.records import (
    ROLES,
    Conversation,
    Turn,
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
_PROMPT_KEYS = ("messages", "prompt", "instruction", "question", "input")
_OTHER_PROMPT_KEYS = ("prompts", "query", "context", "problem", "task", "user", "human")
"""These are not read, but a record that has one is not taken to imply its prompt."""
_SPEAKER = re.compile(r"(?:\A\s*|(?:\r?\n){2})(Human|Assistant): ?")
"""This begins a turn in a transcript such as those of Anthropic's HH-RLHF."""
_ENDS_OPEN = re.compile(r"\n\r?\nAssistant:\s*\Z")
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
    given = _with_transcripts_read(given, rest, column)
    prompt = _take_prompt(rest, column, given)
    sides = list(map(_as_turns, given if prompt else _with_implied_prompt(given, record, column)))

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
    # An earlier answer is no part of what was judged, whatever its own switch says.
    prompt = [replace(x, train=False, spans=[]) if _role(x) == "assistant" else x for x in prompt]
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
        parsed: Any = None
        with suppress(ValueError):
            parsed = json.loads(value, strict=False)
        listed = parsed if isinstance(parsed, list) else [parsed]
        if not (listed and all(is_turn(x) and x.keys() & {"content", "value"} for x in listed)):
            return value
        if not any(str(x.get("role") or x["from"]).lower() in ROLES for x in listed):
            return value  # It is an answer in JSON that happens to have those keys.
        value = listed
    try:
        return turns_or_text(value, role)
    except BadRecord as error:
        raise BadRecord(f"in {key!r}, {error}") from None


def _take_prompt(rest: dict[str, Any], column: str, sides: list[_Side]) -> list[Turn]:
    """Takes the prompt out of `rest`, and returns those of its turns that the sides lack.

    Many sets give whole conversations as the sides, and repeat their question as a `prompt`.
    After a transcript that ends in "Assistant:", the `sides` lose the space that they begin with.
    """
    prompts = (
        (key, _text_or_turns(rest[key], key, "user"))
        for key in (column, *_PROMPT_KEYS)
        if key in rest
    )
    key, prompt = next(prompts, ("", ""))
    if not key:
        return []
    if isinstance(prompt, list) and _role(prompt[-1]) == "assistant":
        key, prompt = next(prompts, (key, prompt))  # Such a key often repeats the chosen side.
    if isinstance(prompt, str) and _is_transcript(prompt) and _ENDS_OPEN.search(prompt):
        prompt = _transcript(prompt)[:-1]
        sides[:] = [x.removeprefix(" ") if isinstance(x, str) else x for x in sides]

    own = sides[0] if isinstance(sides[0], list) and _role(sides[0][0]) != "assistant" else []
    if isinstance(prompt, list):
        del rest[key]
        theirs, ours = _messages(own), _messages(prompt)
        if own and _role(prompt[-1]) == "assistant" and ours[:-1] == theirs[:-1]:
            return []  # It is the same conversation, with any answer.
        repeated = next((n for n in range(len(ours), 0, -1) if ours[-n:] == theirs[:n]), 0)
        return prompt[: len(prompt) - repeated]
    if own:
        if not any(_role(turn) == "user" for turn in own):
            raise BadRecord(f"the sides begin before the answer, but lack the question in {key!r}")
        if any(turn.message["content"] == prompt for turn in own):
            del rest[key]
        return []
    del rest[key]
    if key == "instruction" and "input" in rest:
        prompt += f"\n{rest.pop('input')}"
    return turns_or_text(prompt, "user")


def _as_turns(side: _Side) -> list[Turn]:
    return turns_or_text(side, "assistant") if isinstance(side, str) else side


def _with_implied_prompt(sides: list[_Side], record: dict[str, Any], column: str) -> list[_Side]:
    """Returns both sides as whole conversations. Two texts ask the words that they begin with."""
    chosen, rejected = sides
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return sides
    # Answers often begin alike, and those words must not stand in for a prompt that was missed.
    for key in record:
        if key in (column, *_PROMPT_KEYS):
            raise BadRecord(f"there is no {key!r}, or an empty one")
        if key.strip().lower() in (*_PROMPT_KEYS, *_OTHER_PROMPT_KEYS):
            raise BadRecord(
                f"there is no 'prompt'. If {key!r} is that, rename it, or set "
                "sft.conversation_column to it"
            )
    shared = chosen[: common_length(chosen.rstrip(), rejected.rstrip())]
    words = re.match(r"(?s).*\S(?=\s)", shared)  # These are the words that are whole in both.
    question = words[0] if words else ""
    prompt = turns_or_text(question, "user") if question else []
    return [prompt + _as_turns(text[len(question) :]) for text in (chosen, rejected)]


def _with_transcripts_read(sides: list[_Side], rest: dict[str, Any], column: str) -> list[_Side]:
    """Reads two transcripts as turns, unless they are the answers to some other prompt."""
    texts = [side for side in sides if isinstance(side, str) and _is_transcript(side)]
    prompt = next((rest[key] for key in (column, *_PROMPT_KEYS) if key in rest), "")
    if len(texts) == 2 and isinstance(prompt, str) and all(prompt.strip() in x for x in texts):
        return [_transcript(text) for text in texts]
    return sides


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:")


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
