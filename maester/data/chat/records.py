"""A record in any of the usual spellings, as the messages and options that a template takes."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from maester.data.chat.conversations import MEDIA, is_turn
from maester.data.formats.base import BadRecord
from maester.errors import suggest

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(["gpt", "model", "function_call", "tool_call"], "assistant")
_ROLES |= dict.fromkeys(["function", "ipython", "observation", "tool_response"], "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SWITCHES = dict.fromkeys(
    ["train", "training", "weight", "loss", "loss_mask", "step_loss_mask"], True
)
_SWITCHES |= {"loss_scale": True, "masked": False, "mask": False}
"""A switch says whether a turn or a part of it is trained on. These are its names in other
trainers, each with the value that turns it on."""
_ARGUMENTS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Turn:
    message: Message
    train: bool | None = None
    """This is the turn's switch. None leaves it to the mask strategy."""
    spans: list[tuple[int, int, bool]] = field(default_factory=list)
    """These parts of its content have a switch of their own. A later one wins."""
    unused: list[str] = field(default_factory=list)
    """No template gets these keys."""


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    options: dict[str, Any] = field(default_factory=dict)
    """These are arguments of the template, such as `tools`."""
    unused: list[str] = field(default_factory=list)
    """These are the record's other keys."""


def conversation_of(record: Any, column: str) -> Conversation:
    """Reads a record in any of the usual spellings, or raises `BadRecord`."""
    given = record if isinstance(record, dict) else {column: record}
    rest = {key: value for key, value in given.items() if not _is_blank(value)}
    _refuse_media(rest, "the record")
    is_pair = given.keys() >= {"prompt", "completion"}
    if keys := [each for each in (column, "messages") if each in rest]:
        turns = _turns(rest.pop(keys[0]))
    elif given.keys() & {column, "messages"} and not is_pair:
        turns = _turns(None)
    elif is_pair:
        asked, answered = (rest.pop(each, "") for each in ("prompt", "completion"))
        turns = [_as_prompt(turn) for turn in _turns_or_text(asked, "user")]
        turns += _turns_or_text(answered, "assistant")
    else:
        raise BadRecord(
            f"there is no {column!r} and no 'messages', nor 'prompt' with 'completion'."
            f"{suggest(column, given)} Set sft.conversation_column to one of "
            f"{', '.join(list(given)[:30])}"
        )
    answers = [turn.message for turn in turns[1:] if turn.message["role"] == "assistant"]
    if not (answers and all("tool_calls" in x or x["content"].strip() for x in answers)):
        raise BadRecord("the conversation has no answer, or an empty one")
    if system := rest.pop("system", None):
        opening = _turn({"role": "system", "content": system})
        if turns[0].message != opening.message:
            turns = [opening, *turns]
    options = _take_options(rest)
    return Conversation(turns, options, unused=[*rest, *(x for turn in turns for x in turn.unused)])


def _is_blank(value: Any) -> bool:
    """Tells whether that is how some program writes a missing value. pandas writes NaN."""
    return value in (None, "", "[]", "null", [], {}) or value != value


def _take_options(rest: dict[str, Any]) -> dict[str, Any]:
    """Takes the template's arguments out of `rest`."""
    options = _parsed(rest.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRecord("chat_template_kwargs is not an object")
    options = options | {x: rest.pop(x) for x in ("tools", "enable_thinking") if x in rest}
    if "tools" not in options and "functions" in rest:
        functions = _objects(rest.pop("functions"), "functions")
        options["tools"] = [{"type": "function", "function": each} for each in functions]
    if tools := _objects(options.pop("tools", None) or [], "tools"):
        options["tools"] = tools
    documents = rest.get("documents")
    if isinstance(documents, list) and all(isinstance(each, dict) for each in documents):
        options["documents"] = rest.pop("documents")
    return options


def _turns_or_text(value: Any, role: str) -> list[Turn]:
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
        return [_turn(each) for each in value]
    raise BadRecord("this is not a list of turns with role and content, or from and value")


def _turn(turn: dict[str, Any]) -> Turn:
    keys = ("role", "content") if turn.get("role") else ("from", "value")
    name, content = str(turn[keys[0]]), turn.get(keys[1])
    rest = {key: value for key, value in turn.items() if key not in keys and not _is_blank(value)}
    if (role := _ROLES.get(name.lower())) is None:
        raise BadRecord(f"the role {name!r} is unknown. The roles are {', '.join(_ROLES)}")
    _refuse_media(rest, "a turn")
    calls = [rest.pop(key, None) for key in ("tool_calls", "function_call")]
    if name.lower().endswith("_call"):
        calls, content = [content], ""
    calls = [_call(each) for given in calls if given for each in _objects(given, "tool_calls")]
    if calls and role != "assistant":
        raise BadRecord(f"a turn of {name!r} has tool_calls, which only an answer may have")
    thoughts = [rest.pop(key, None) for key in _REASONING]
    # Many files give every turn a weight of 1, and mean only the answers.
    is_meant = role == "assistant" or rest.keys() & {"train", "training"}
    switches = sorted(rest.keys() & _SWITCHES)
    train = _take_switch(rest)
    unused = []
    if train and not is_meant:
        train = None
        unused = [f"{key} on a turn that is no answer" for key in switches]

    spans: list[tuple[int, int, bool]] = []
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        content, spans, said, others = _joined(content)
        thoughts.append(said)
        unused += others
    if not (isinstance(content, str) or (calls and content is None) or role == "tool"):
        raise BadRecord(f"a turn of {name!r} has no text as its {keys[1]!r}")
    if detail := rest.pop("train_detail", None):
        spans += _detailed(_objects(detail, "train_detail"), content)
    message = {"role": role, "content": content, **rest}
    if not all(isinstance(each, str) for each in filter(None, thoughts)):
        raise BadRecord("a turn's reasoning is not text")
    if reasoning := "\n\n".join(dict.fromkeys(filter(None, thoughts))):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # Templates read either.
    if calls:
        message["tool_calls"] = calls
    return Turn(message, train, spans, unused)


def _are_parts(result: list[Any]) -> bool:
    """Tells whether a tool's result is a list of content parts, as it may be any list."""
    kinds = ("text", *MEDIA)
    return bool(result) and all(isinstance(x, dict) and x.get("type") in kinds for x in result)


def _joined(parts: list[Any]) -> tuple[str, list[tuple[int, int, bool]], str, list[str]]:
    """Returns the parts' text, its spans with a switch, their reasoning, and their other keys."""
    text = reasoning = ""
    spans = []
    others = []
    for part in parts:
        own = dict(part) if isinstance(part, dict) else {"text": part}
        kind = own.get("type") or "text"
        train = _take_switch(own)
        _refuse_media(own, "a turn")
        said = next(
            (own[x] for x in ("text", "content", kind) if isinstance(own.get(x), str)), None
        )
        if said is None or kind not in ("text", "input_text", "output_text", *_REASONING):
            raise BadRecord(f"a turn has a part of the type {kind!r}, which is not text")
        others += sorted(
            x for x in own.keys() - {"type", "text", "content", kind} if own[x] is not None
        )
        if kind not in _REASONING:
            if train is not None:
                spans.append((len(text), len(text) + len(said), train))
            text += said
        elif train is False:
            raise BadRecord("a part of reasoning is not to be trained on. Give it as text")
        else:
            reasoning += said
    return text, spans, reasoning, others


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
