"""A record in any of the usual spellings, as the messages and options that a template takes."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from maester.data.chat.conversations import MEDIA, is_turn
from maester.data.formats.base import BadRecord
from maester.errors import suggest

Message = dict[str, Any]

ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "human": "user"}
ROLES |= dict.fromkeys(["gpt", "model", "function_call", "tool_call"], "assistant")
ROLES |= dict.fromkeys(["function", "ipython", "observation", "tool_response"], "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
RESULT_KEY = re.compile(r"(tool|function)_(response|result|output)s?|observations?")
"""Under such a key, an answer holds what its tools gave back."""
_CALL_KEYS = {"tool_calls", "function_calls"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response")
_SWITCHES = dict.fromkeys(
    ["train", "training", "weight", "loss", "loss_mask", "loss_weight", "step_loss_mask"], True
)
_SWITCHES |= {"loss_scale": True, "masked": False, "mask": False}
"""A switch says whether a turn or a part of it is trained on. These are its names in other
trainers, each with the value that turns it on."""
_ARGUMENTS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Turn:
    message: Message
    """This has one of the usual roles if the record's stands for one, and its parts joined."""
    role: str
    """This is the role by the name that a template may know."""
    train: bool | None = None
    """This is the turn's switch. None leaves it to the mask strategy."""
    spans: list[tuple[int, int, bool]] = field(default_factory=list)
    """These parts of its content have a switch of their own. A later one wins."""
    unused: list[str] = field(default_factory=list)
    """No template gets these keys."""
    parts: list[dict[str, Any]] = field(default_factory=list)
    """These are its typed parts as transformers spells them, if it came in parts."""


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    options: dict[str, Any] = field(default_factory=dict)
    """These are arguments of the template, such as `tools`."""
    unused: list[str] = field(default_factory=list)
    """These are the record's other keys."""


def is_call(message: Message) -> bool:
    return not _CALL_KEYS.isdisjoint(message)


def conversation_of(record: Any, column: str, arguments: Collection[str] = ()) -> Conversation:
    """Reads a record in any of the usual spellings, or raises `BadRecord`.

    The template reads the `arguments`, so such keys of the record are among its options.
    """
    given = record if isinstance(record, dict) else {column: record}
    rest = keys_in_use(given)
    turns = _take_turns(given, rest, column)
    if history := rest.pop("history", None):
        opening = 1 if turns and turns[0].message["role"] == "system" else 0
        turns[opening:opening] = history_turns(history)
    return conversation_with(turns, rest, arguments)


def keys_in_use(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record without its blank values, or raises `BadRecord` if it has more than text."""
    rest = {key: value for key, value in record.items() if not _is_blank(value)}
    _refuse_media(rest, "the record")
    return rest


def conversation_with(
    turns: list[Turn], rest: dict[str, Any], arguments: Collection[str]
) -> Conversation:
    """Completes a record's turns with the system turn and the options in the `rest` of its keys."""
    answers = [turn.message for turn in turns[1:] if turn.message["role"] == "assistant"]
    if not (answers and all(is_call(x) or x["content"].strip() for x in answers)):
        unknown = sorted({turn.role for turn in turns} - ROLES.keys())
        advice = (
            f". The role {unknown[0]!r} is unknown: call an answer's 'assistant'" if unknown else ""
        )
        raise BadRecord(f"the conversation has no answer, or an empty one{advice}")
    if system := rest.pop("system", None):
        first = _turn({"role": "system", "content": system})
        if turns[0].message != first.message:
            turns = [first, *turns]
    options = _take_options(rest, arguments)
    return Conversation(turns, options, unused=[*rest, *(x for turn in turns for x in turn.unused)])


def _take_turns(given: dict[str, Any], rest: dict[str, Any], column: str) -> list[Turn]:
    """Takes the turns out of `rest`, which has the keys of the record that are not blank."""

    def take(key: str) -> Any:
        rest.pop(key, None)
        value = given.get(key)
        if value is None or value != value:
            return ""
        return str(value) if type(value) in (int, float) else value  # As an answer to a sum.

    if keys := [each for each in (column, "messages") if each in rest]:
        return _turns(rest.pop(keys[0]))
    if given.keys() >= {"prompt", "completion"}:
        prompt = [_as_prompt(turn) for turn in turns_or_text(take("prompt"), "user")]
        return prompt + turns_or_text(take("completion"), "assistant")
    if given.keys() >= {"instruction", "output"}:
        asked, more, answered = map(take, ("instruction", "input", "output"))
        if not all(isinstance(each, str) for each in (asked, more, answered)):
            raise BadRecord("'instruction', 'input' or 'output' is not text")
        return _exchange("\n".join(filter(None, (asked, more))), answered)
    if given.keys() & {column, "messages"}:
        return _turns(None)
    if given.keys() >= {"chosen", "rejected"}:
        raise BadRecord(
            'this is a pair of a chosen and a rejected answer. Set objective = "dpo" to train on it'
        )
    raise BadRecord(
        f"there is no {column!r} and no 'messages', nor 'prompt' with 'completion', nor "
        f"'instruction' with 'output'.{suggest(column, given)} Rename its keys, or set "
        "sft.conversation_column to the one with a list of turns. It has "
        f"{', '.join(list(given)[:30])}"
    )


def _exchange(question: Any, answer: Any) -> list[Turn]:
    return [
        _turn({"role": "user", "content": question}),
        _turn({"role": "assistant", "content": answer}),
    ]


def history_turns(value: Any) -> list[Turn]:
    """Reads a record's earlier turns, which may be pairs of a question and its answer."""
    value = _parsed(value, "history")
    if isinstance(value, list) and all(isinstance(x, list) and len(x) == 2 for x in value):
        return [turn for pair in value for turn in _exchange(*pair)]
    if isinstance(value, list) and all(map(is_turn, value)):
        return _turns(value)
    raise BadRecord("history is not a list of turns, or of pairs of a question and its answer")


def _is_blank(value: Any) -> bool:
    """Tells whether that is how some program writes a missing value. pandas writes NaN."""
    return value in (None, "", "[]", "null", [], {}) or value != value


def _take_options(rest: dict[str, Any], arguments: Collection[str]) -> dict[str, Any]:
    """Takes the template's arguments out of `rest`."""
    options = _parsed(rest.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRecord("chat_template_kwargs is not an object")
    keys = [key for key in rest if key in ("tools", "enable_thinking") or key in arguments]
    options = options | {key: rest.pop(key) for key in keys}
    if "tools" not in options and "functions" in rest:
        functions = _objects(rest.pop("functions"), "functions")
        options["tools"] = [{"type": "function", "function": each} for each in functions]
    if tools := _objects(options.pop("tools", None) or [], "tools"):
        options["tools"] = tools
    documents = rest.get("documents")
    if isinstance(documents, list) and all(isinstance(each, dict) for each in documents):
        options["documents"] = rest.pop("documents")
    return options


def turns_or_text(value: Any, role: str) -> list[Turn]:
    if isinstance(value, str):
        return [_turn({"role": role, "content": value})]
    return _turns([value] if isinstance(value, dict) else value)


def _as_prompt(turn: Turn) -> Turn:
    """Switches off an answer within a prompt, which is an example or an earlier one."""
    is_answer = turn.message["role"] == "assistant"
    return replace(turn, train=False) if is_answer and turn.train is None else turn


def _turns(value: Any) -> list[Turn]:
    with suppress(BadRecord):
        value = _objects(value, "the conversation")
    if isinstance(value, list) and all(map(is_turn, value)):
        return [_turn(each) for given in value for each in _results_apart(given)]
    raise BadRecord("this is not a list of turns with role and content, or from and value")


def _results_apart(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Makes a turn of each part that is a tool's result, as in Anthropic's form, in their order."""
    parts = turn.get("content")
    if not (isinstance(parts, list) and any(map(_is_result, parts))):
        return [turn]
    turns = []
    for are_results, run in groupby(parts, _is_result):
        if not are_results:
            turns.append(turn | {"content": list(run)})
            continue
        for part in run:
            result = next((part[x] for x in ("content", "value", "text") if x in part), "")
            call = part.get("tool_use_id") or part.get("tool_call_id")
            turns.append({"role": "tool", "content": result, "tool_call_id": call})
    return turns


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _RESULT_PARTS


def _turn(turn: dict[str, Any]) -> Turn:
    keys = ("role", "content") if turn.get("role") else ("from", "value")
    if "parts" in turn and keys[1] not in turn:
        keys = keys[0], "parts"
    name, content = str(turn[keys[0]]), turn.get(keys[1])
    rest = {key: value for key, value in turn.items() if key not in keys and not _is_blank(value)}
    role = ROLES.get(name.lower(), name)
    own_role = name.lower() if name.lower() in ROLES and role != "assistant" else role
    if not rest and isinstance(content, str) and not name.lower().endswith("_call"):
        return Turn({"role": role, "content": content}, own_role)
    _refuse_media(rest, "a turn")
    calls = [rest.pop(key, None) for key in ("tool_calls", "function_call")]
    if name.lower().endswith("_call"):
        calls, content = [content], ""
    if isinstance(content, list) and role != "tool":
        calls += [_call_in(part) for part in content if _is_call_part(part)]
        content = [part for part in content if not _is_call_part(part)]
    calls = [_call(each) for given in calls if given for each in _objects(given, "tool_calls")]
    if calls and role != "assistant":
        raise BadRecord(f"a turn of {name!r} has tool_calls, which only an answer may have")
    thoughts = [rest.pop(key, None) for key in REASONING]
    # Many files give every turn a weight of 1, and mean only the answers.
    is_meant = role == "assistant" or rest.keys() & {"train", "training"}
    switches = sorted(rest.keys() & _SWITCHES)
    train = _take_switch(rest)
    unused = []
    if train and not is_meant:
        train = None
        unused = [f"{key} on a turn that is no answer" for key in switches]

    spans: list[tuple[int, int, bool]] = []
    parts: list[dict[str, Any]] = []
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        parts, spans, others = _parts(content)
        content = "".join(part["text"] for part in parts if part["type"] == "text")
        thoughts.append("".join(part["thinking"] for part in parts if part["type"] == "thinking"))
        unused += others
    is_blank_call = content is None and (calls or is_call(rest))
    if not (isinstance(content, str) or is_blank_call or role == "tool"):
        raise BadRecord(f"a turn of {name!r} has no text as its {keys[1]!r}")
    if detail := rest.pop("train_detail", None):
        spans += _detailed(_objects(detail, "train_detail"), content)
    message = {"role": role, "content": content, **rest}
    if not all(isinstance(each, str) for each in filter(None, thoughts)):
        raise BadRecord("a turn's reasoning is not text")
    if reasoning := "\n\n".join(dict.fromkeys(filter(None, thoughts))):
        message |= dict.fromkeys(REASONING, reasoning)  # Templates read any of them.
    if calls:
        message["tool_calls"] = calls
    return Turn(message, own_role, train, spans, unused, parts)


def _is_call_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _CALL_PARTS


def _call_in(part: dict[str, Any]) -> Any:
    """Returns the call that a part holds or is."""
    inner = part.get("value") or part.get(part["type"])
    if inner is None:
        return {key: value for key, value in part.items() if key != "type"}
    switches = {key: part[key] for key in part.keys() & _SWITCHES}
    return [call | switches for call in _objects(inner, "a tool call")]


def _are_parts(result: list[Any]) -> bool:
    """Tells whether a tool's result is a list of content parts, as it may be any list."""
    kinds = (*_TEXT_PARTS, *MEDIA)
    return bool(result) and all(isinstance(x, dict) and x.get("type") in kinds for x in result)


def _parts(given: list[Any]) -> tuple[list[dict[str, Any]], list[tuple[int, int, bool]], list[str]]:
    """Returns the parts as transformers spells them, the spans of their joined text that have a
    switch, and their other keys. A part of an unknown type stays as it is, for the template."""
    parts = []
    spans = []
    others = []
    length = 0
    for part in given:
        own = dict(part) if isinstance(part, dict) else {"text": part}
        kind = str(own.get("type") or "text")
        train = _take_switch(own)
        _refuse_media(own, "a turn")
        keys = ("text", "content", "value", kind)
        said = next((own[x] for x in keys if isinstance(own.get(x), str)), None)
        is_known = kind in (*_TEXT_PARTS, *REASONING)
        if any(medium in kind for medium in MEDIA) or (is_known and said is None):
            raise BadRecord(f"a turn has a part of the type {kind!r}, which is not text")
        if not is_known or said is None:
            if train is not None:
                raise BadRecord(f"a part of the type {kind!r} has a switch. Switch its turn")
            parts.append(own)
            continue
        if kind in REASONING and train is False:
            raise BadRecord("a part of reasoning is not to be trained on. Give it as text")
        others += sorted(x for x in own.keys() - {"type", *keys} if own[x] is not None)
        if kind in REASONING or own.get("thought") is True:
            parts.append({"type": "thinking", "thinking": said})
            continue
        if train is not None:
            spans.append((length, length + len(said), train))
        length += len(said)
        parts.append({"type": "text", "text": said})
    return parts, spans, others


def _detailed(detail: list[dict[str, Any]], content: Any) -> list[tuple[int, int, bool]]:
    """Reads Axolotl's spans, which include their `end_offset`. If one is on, the rest is off."""
    spans = []
    for each in map(dict, detail):
        first, last = each.get("begin_offset"), each.get("end_offset")
        train = _take_switch(each)
        if not (type(first) is type(last) is int and 0 <= first <= last) or train is None:
            raise BadRecord("a span of train_detail needs a begin_offset, an end_offset and train")
        if not isinstance(content, str) or first >= len(content):
            raise BadRecord("a span of train_detail begins after the end of its turn's text")
        spans.append((first, last + 1, train))
    if any(train for *_, train in spans):
        return [(0, len(content), False), *spans]
    return spans


def _take_switch(table: dict[str, Any]) -> bool | None:
    """Takes a table's switch out of it, and returns whether it is on, or None if there is none."""
    given = {key: value for key in _SWITCHES if (value := table.pop(key, None)) is not None}
    for key, value in given.items():
        if value not in (0, 1):
            raise BadRecord(f"a turn's {key!r} is {value!r}. It can be true or 1, or false or 0")
    return all(value == _SWITCHES[key] for key, value in given.items()) if given else None


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call as transformers and OpenAI spell it."""
    call = dict(call)
    if _take_switch(call) is False:
        raise BadRecord("a single tool call is switched off. Switch off its turn")
    if not isinstance(call.get("function"), dict):
        outer = {key: call[key] for key in call.keys() & {"id"}}
        call = outer | {"function": {k: v for k, v in call.items() if k not in ("id", "type")}}
    function = call["function"]
    if not isinstance(function.get("name"), str):
        raise BadRecord("a tool call has no name")
    if function.get("arguments") in (None, ""):
        if others := sorted(function.keys() - {"name", *_ARGUMENTS}):
            raise BadRecord(f"a tool call has {others[0]!r}, but no 'arguments'")
        given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
        function = {"name": function["name"], "arguments": given}
    return call | {"type": call.get("type") or "function", "function": function}


def _refuse_media(table: dict[str, Any], where: str) -> None:
    for key in MEDIA:
        if value := table.get(key):
            shown = f" ({text[:80]})" if (text := _name_in(value)) else ""
            raise BadRecord(f"{where} has {key!r}{shown}, and Maester trains on text alone")


def _name_in(value: Any) -> str:
    first = value[0] if isinstance(value, list) else value
    name = (first.get("path") or first.get("url")) if isinstance(first, dict) else first
    return name if isinstance(name, str) else ""


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads a list of objects or a single one. The list, or each object, may be JSON text."""
    value = _parsed(value, what)
    listed = value if isinstance(value, list) else [value]
    objects = [_parsed(each, what) for each in listed]
    if not all(isinstance(each, dict) for each in objects):
        raise BadRecord(f"{what} is not a list of objects")
    return objects


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecord(f"{what} is text, but not JSON") from None
