"""A turn in a form that its template takes, which is the record's own wherever that works."""

import json
import re
from functools import cache
from itertools import product
from typing import Any

from maester.data.chat.records import Message, Turn
from maester.data.chat.template_probing import (
    ANSWER,
    ARGUMENTS,
    FUNCTION,
    OTHERWISE,
    QUESTION,
    RESULT,
    TOOLS,
    Templates,
    calling,
)
from maester.data.formats.base import BadRecord

_TEXTS = ("This is first.", "That is second.")
_THOUGHT = "Let me see."


class Spellings:
    """Finds out in which forms a template takes roles, parts, reasoning, calls and results.

    A call's arguments may be an object or JSON, the content beside it null or empty, and a tool's
    result an object or only text.
    """

    def __init__(self, templates: Templates):
        self._templates = templates
        self._source = "".join(templates.texts.values())
        self._forms: list[tuple[bool, str | None]] = []
        self.call: Message | None = None
        """The template takes this call."""
        self._takes_objects = False
        self.writes_tools = FUNCTION["name"] in templates.tried([QUESTION], TOOLS, as_prompt=True)
        bare = templates.tried([QUESTION], {"tools": [FUNCTION]}, as_prompt=True)
        self._wraps_tools = self.writes_tools and FUNCTION["name"] not in bare
        for as_json, blank in product([False, True], ["", None]):
            call = calling(json.dumps(ARGUMENTS) if as_json else ARGUMENTS, blank)
            after = templates.tried([QUESTION, call], TOOLS).partition(QUESTION["content"])[2]
            if "this very one" in after and not re.search(r'\\"which|\'which|None', after):
                self._forms.append((as_json, blank))
                result = RESULT | {"content": {"it": "is found"}}
                self._takes_objects = "is found" in templates.tried([QUESTION, call, result], TOOLS)
                self.call = call
        as_key = ANSWER | {"reasoning_content": _THOUGHT, "reasoning": _THOUGHT}
        as_part = ANSWER | {"content": [_thinking(_THOUGHT), _text(ANSWER["content"])]}
        self._thinks_in_parts = not self._writes([QUESTION, as_key], _THOUGHT) and self._writes(
            [QUESTION, as_part], _THOUGHT, ANSWER["content"]
        )
        self._takes_parts = cache(self._writes_parts)
        self.names_role = cache(self._names_role)

    def of(self, turn: Turn) -> Message:
        """Returns a turn's message in a form that the template takes."""
        message = turn.message | {"content": self._content(turn)}
        if turn.role != message["role"] and self.names_role(turn.role):
            message["role"] = turn.role
        if "tool_calls" not in message:
            return message
        if not self._forms:
            raise BadRecord(f"the chat template has no place for tool_calls: {OTHERWISE}")
        content = message["content"]
        blanks = [blank for _, blank in self._forms]
        if not content and content not in blanks:
            content = blanks[0]
        calls = [x | {"function": self._function(x["function"])} for x in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

    def of_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the options with each tool as OpenAI spells it, if the template needs that."""
        if not (self._wraps_tools and "tools" in options):
            return options
        tools = [
            {"type": "function", "function": each} if "name" in each else each
            for each in options["tools"]
        ]
        return options | {"tools": tools}

    def _content(self, turn: Turn) -> Any:
        """Returns a turn's parts if the template reads those, and else their joined text."""
        message = turn.message
        role, content = message["role"], message["content"]
        if role == "tool" and not (isinstance(content, str) or self._takes_objects):
            return json.dumps(content, ensure_ascii=False, default=str)
        kinds = {part["type"] for part in turn.parts}
        for kind in sorted(kinds - {"text", "thinking"}):
            if not re.search(rf"""['"]{re.escape(kind)}['"]""", self._source) or turn.spans:
                raise BadRecord(f"a turn has a part of the type {kind!r}, which is not text")
        if self._thinks_in_parts and "reasoning_content" in message and not turn.spans:
            said = turn.parts or ([_text(content)] if content else [])
            return said if "thinking" in kinds else [_thinking(message["reasoning_content"]), *said]
        parts = [part for part in turn.parts if part["type"] != "thinking"]
        if kinds - {"text", "thinking"}:
            return parts
        is_joined = not parts or turn.spans or "tool_calls" in message
        return content if is_joined or not self._takes_parts(role) else parts

    def _writes_parts(self, role: str) -> bool:
        message: Message = {"role": role, "content": list(map(_text, _TEXTS))}
        around: dict[str, list[Message]] = {
            "system": [message, QUESTION, ANSWER],
            "user": [message, ANSWER],
            "assistant": [QUESTION, message],
            "tool": [QUESTION, self.call or ANSWER, RESULT | message, ANSWER],
        }
        return self._writes(around.get(role, [QUESTION, message, ANSWER]), *_TEXTS)

    def _writes(self, messages: list[Message], *texts: str) -> bool:
        """Tells whether the template writes those texts, and not the objects that hold them."""
        written = self._templates.tried(messages, {})
        is_dumped = re.search(r"""['"](text|thinking)\\?['"]""", written)
        return all(text in written for text in texts) and not is_dumped

    def _names_role(self, name: str) -> bool:
        """Tells whether the template compares a role with that name."""
        quoted = rf"""(?<!\w\[)['"]{re.escape(name)}['"]"""
        return bool(re.search(rf"role\W*(==|in\b)[^%}}]*?{quoted}", self._source))

    def _function(self, function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        if isinstance(given, str) in (as_json for as_json, _ in self._forms):
            return function
        try:
            if isinstance(given, str):
                return function | {"arguments": json.loads(given, strict=False)}
            return function | {"arguments": json.dumps(given, ensure_ascii=False)}
        except (ValueError, TypeError, RecursionError):
            raise BadRecord(f"the arguments of a call of {function['name']} are not JSON") from None


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _thinking(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}
