"""What a chat template writes and takes, found by filling it with small conversations."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import jinja2
import tokenizers

from maester.data.chat.records import Message
from maester.data.chat.tokens import Encoder, any_of
from maester.data.formats.base import BadRecord
from maester.errors import UserError, first_line

OTHERWISE = 'set sft.template = "chatml"'
QUESTION = {"role": "user", "content": "What is it?"}
ANSWER = {"role": "assistant", "content": "It is that."}
_SYSTEM = {"role": "system", "content": "Be brief."}
_ARGUMENTS = {"which_one": "this very one"}
_CALL_ID = "a1b2c3d4e"  # Mistral's template wants nine characters.
_PARAMETERS = {"which_one": {"type": "string", "description": "Its name."}}
_FUNCTION: dict[str, Any] = {
    "name": "look_up",
    "description": "Looks it up.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["which_one"]},
}
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}]}
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)


@cache
def _renderer() -> Any:
    """Returns a tokenizer that only applies templates, and so needs no vocabulary."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


@dataclass(frozen=True)
class Templates:
    """Holds a tokenizer's chat templates by name, and the special tokens that they may write."""

    texts: dict[str, str]
    named_tokens: dict[str, str]

    def text_for(self, options: dict[str, Any]) -> str:
        return ("tools" in options and self.texts.get("tool_use")) or self.texts["default"]

    def fill(
        self,
        messages: list[Message],
        options: dict[str, Any],
        as_prompt: bool = False,
        is_unfinished: bool = False,
    ) -> str:
        """Applies the template as transformers does, or raises `BadRecord`."""
        try:
            return _renderer().apply_chat_template(
                messages,
                chat_template=self.text_for(options),
                add_generation_prompt=as_prompt,
                continue_final_message=is_unfinished,
                tokenize=False,
                **self.named_tokens,
                **options,
            )
        except (jinja2.TemplateError, TypeError, LookupError, ValueError) as error:
            raise BadRecord(f"the chat template refuses it: {first_line(error)}") from None

    def tried(
        self, messages: list[Message], options: dict[str, Any], as_prompt: bool = False
    ) -> str:
        """Applies the template, or returns "" if it refuses those messages."""
        with suppress(BadRecord):
            return self.fill(messages, options, as_prompt)
        return ""


class Ends:
    """Finds out how a template ends an answer."""

    def __init__(self, templates: Templates, encoder: Encoder):
        try:
            self.probe = templates.fill([QUESTION, ANSWER], {})
        except BadRecord as error:
            raise UserError(
                f"The tokenizer's chat template does not work ({first_line(error)}): {OTHERWISE}."
            ) from None
        after = self.probe.rpartition(ANSWER["content"])[2]
        if not (last := encoder.any_added.search(after)):
            raise UserError(
                f"The tokenizer's chat template ends an answer with no token: {OTHERWISE}."
            )
        self.stop: str = last[0]
        self.closing = after[last.end() :]
        """The template writes this after the last turn."""
        longer = templates.tried([QUESTION, ANSWER, QUESTION, ANSWER], {})
        earlier = encoder.any_added.match(longer.partition(ANSWER["content"])[2].lstrip())
        self.stops = any_of({self.stop, earlier[0] if earlier else self.stop})
        """Some templates end an earlier answer with another token than the last one."""


class Spellings:
    """Finds out in which form a template takes tool calls and their results.

    A call's arguments may be an object or JSON, the content beside it null or empty, and a tool's
    result an object or only text.
    """

    def __init__(self, templates: Templates):
        self._forms: list[tuple[bool, str | None]] = []
        self.call = ""
        """This is a conversation that ends in a call, as the template writes it."""
        self._takes_objects = False
        self.writes_tools = _FUNCTION["name"] in templates.tried([QUESTION], _TOOLS, as_prompt=True)
        probes = {"system": [_SYSTEM, QUESTION, ANSWER]}
        probes["tool"] = [QUESTION, ANSWER, _SYSTEM | {"role": "tool"}, ANSWER]
        texts = {role: templates.tried(messages, {}) for role, messages in probes.items()}
        self.left_out = {k for k, text in texts.items() if text and _SYSTEM["content"] not in text}
        """The template does not write the turns of these roles."""
        for as_json, blank in product([False, True], ["", None]):
            arguments = json.dumps(_ARGUMENTS) if as_json else _ARGUMENTS
            function = {"name": _FUNCTION["name"], "arguments": arguments}
            calls = [{"id": _CALL_ID, "type": "function", "function": function}]
            asked: list[Message] = [
                QUESTION,
                {"role": "assistant", "content": blank, "tool_calls": calls},
            ]
            text = templates.tried(asked, _TOOLS)
            after = text.partition(QUESTION["content"])[2]
            if "this very one" in after and not re.search(r'\\"which|\'which|None', after):
                self._forms.append((as_json, blank))
                result = {"role": "tool", "tool_call_id": _CALL_ID, "content": {"it": "is found"}}
                self._takes_objects = "is found" in templates.tried([*asked, result], _TOOLS)
                self.call = text
                self.left_out.discard("tool")  # It may write a result only after a call.

    def of(self, message: Message) -> Message:
        """Returns a message in a form that the template takes, unchanged if possible."""
        content = message["content"]
        if message["role"] == "tool" and not (isinstance(content, str) or self._takes_objects):
            return message | {"content": json.dumps(content, ensure_ascii=False, default=str)}
        if "tool_calls" not in message:
            return message
        if not self._forms:
            raise BadRecord(f"the chat template has no place for tool_calls: {OTHERWISE}")
        blanks = [blank for _, blank in self._forms]
        if not content and content not in blanks:
            content = blanks[0]
        calls = [x | {"function": self._function(x["function"])} for x in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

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


def markers_of(
    templates: Templates, encoder: Encoder, ends: Ends, spellings: Spellings
) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns patterns of the tokens that stay text in any message, and of those in an answer.

    These are the special tokens and the turn markers, which some tokenizers do not call special.
    But tags that belong inside a message keep their ids, and in an answer so do those of a call.
    """
    find = encoder.any_added.findall
    written = {*find(ends.probe), *find(templates.tried([_SYSTEM, QUESTION, ANSWER], {}))}
    known = {*find("".join(templates.texts.values())), *written}
    pairs = {name for name in encoder.added if re.fullmatch(r"</[\w-]+>", name)}
    tags = {x for name in pairs for x in (name, f"<{name[2:]}") if f"<{name[2:]}" in encoder.added}
    tags = (tags - known) | set(filter(_REASONING_TAG.search, encoder.added))
    special = {name for name, token in encoder.added.items() if token.special}
    markers = ((special | written) - tags) | set(templates.named_tokens.values()) | {ends.stop}
    markers = {name for name in markers if name[1:].strip() and name in encoder.added}

    prompt = templates.tried([QUESTION], _TOOLS, as_prompt=True)
    asked = find(prompt.rpartition(QUESTION["content"])[2])
    call = spellings.call.rpartition(QUESTION["content"])[2].removesuffix(ends.closing)
    of_calls = set(find(call)[:-1]) - {*asked, *written, *templates.named_tokens.values()}
    return any_of(markers), any_of(markers - of_calls)
