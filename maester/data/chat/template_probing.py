"""Applying a chat template, and finding its turn markers by filling it with small conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jinja2
import tokenizers
from jinja2 import nodes

from maester.data.chat.records import Message
from maester.data.chat.tokens import Encoder, any_of
from maester.data.formats.base import BadRecord
from maester.errors import UserError, first_line

OTHERWISE = 'set sft.template = "chatml"'
QUESTION = {"role": "user", "content": "What is it?"}
ANSWER = {"role": "assistant", "content": "It is that."}
_SYSTEM = {"role": "system", "content": "Be brief."}
ARGUMENTS = {"which_one": "this very one"}
_CALL_ID = "a1b2c3d4e"  # Mistral's template wants nine characters.
RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": "It is found."}
_PARAMETERS = {"which_one": {"type": "string", "description": "Its name."}}
FUNCTION: dict[str, Any] = {
    "name": "look_up",
    "description": "Looks it up.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["which_one"]},
}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
_NOT_FROM_RECORDS = {"messages", "add_generation_prompt", "raise_exception", "strftime_now", "loop"}
_NOT_FROM_RECORDS |= {"namespace", "range", "dict", "tools", "documents"}
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)


def calling(arguments: Any, content: str | None) -> Message:
    """Returns an answer that calls `FUNCTION`."""
    function = {"name": FUNCTION["name"], "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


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

    @cached_property
    def arguments(self) -> frozenset[str]:
        """Returns the variables that the templates take from their caller, such as a date."""
        parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        found: set[str] = set()
        for text in self.texts.values():
            with suppress(jinja2.TemplateError):  # Applying the template reports that.
                tree = parser.parse(re.sub(r"\{%\W*(end)?generation\W*?%\}", "", text))
                names = list(tree.find_all(nodes.Name))
                found |= {x.name for x in names} - {x.name for x in names if x.ctx != "load"}
                for use in tree.find_all((nodes.Test, nodes.Filter)):
                    assert isinstance(use, nodes.Test | nodes.Filter)
                    is_optional = use.name in ("defined", "undefined", "default")
                    if is_optional and isinstance(use.node, nodes.Name):
                        found.add(use.node.name)
        return frozenset(x for x in found - _NOT_FROM_RECORDS if not x.endswith("_token"))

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
    """Finds out at which tokens a server takes the turn back from the model.

    `call` is a tool call that the template takes, if there is one.
    """

    def __init__(self, templates: Templates, encoder: Encoder, call: Message | None):
        try:
            self.probe = templates.fill([QUESTION, ANSWER], {})
        except BadRecord as error:
            raise UserError(
                f"The tokenizer's chat template does not work ({first_line(error)}): {OTHERWISE}."
            ) from None
        self._encoder = encoder
        find = encoder.any_end.findall
        prompt = templates.tried([QUESTION], {}, as_prompt=True)
        self.after_question = prompt.rpartition(QUESTION["content"])[2]
        """A prompt has this after its question."""
        unasked = encoder.shared(prompt, templates.tried([QUESTION], {}))
        self.header = prompt[unasked : encoder.shared(prompt, self.probe)].strip()
        """The generation prompt and an answer's turn both begin with this."""

        last = self.probe.rpartition(ANSWER["content"])[2]
        longer = templates.tried([QUESTION, ANSWER, QUESTION], {}, as_prompt=True)
        earlier = longer.partition(ANSWER["content"])[2]
        self._next_markers: dict[bool, str] = {}
        """Only the next turn's marker may end an answer (False) or a call (True), as in GLM."""
        if tokens := find(last):
            # A tag may close the answer's text before the token that closes any turn.
            closers = {templates.named_tokens.get("eos_token"), *find(self.after_question)[:1]}
            always = find(last[: encoder.shared(last, earlier)])
            self.stop: str = next((each for each in always if each in closers), tokens[0])
            """This token ends an answer."""
        elif not last.strip() and (marker := encoder.next_end(earlier)):
            self.stop = marker[1]
            self._next_markers[False] = marker[0]
        else:
            raise UserError(
                f"The tokenizer's chat template ends an answer with no token: {OTHERWISE}."
            )
        self.closing = last.partition(self.stop)[2]
        """The template writes this after the last turn."""
        self.of_turns = any_of({self.stop, *find(earlier)[:1]})
        """Some templates end an earlier turn with another token than the last one."""
        self.of_call: str | None = None
        """This token ends a call."""
        if call:
            self._find_end_of_call(templates, call)

    def _find_end_of_call(self, templates: Templates, call: Message) -> None:
        def written(*messages: Message) -> str:
            """Returns the text after the first call's argument."""
            text = templates.tried([QUESTION, *messages], TOOLS)
            return text.partition(ARGUMENTS["which_one"])[2].removesuffix(self.closing).rstrip()

        once = written(call)
        twice = written(call | {"tool_calls": call["tool_calls"] * 2})
        end = self.stop if self.stop in once else self._last_token(once)
        closes_each_call = end and end != self.stop and twice.count(end) > once.count(end)
        if self._next_markers or closes_each_call or not end:
            answered = written(call, RESULT)
            marker = answered.startswith(once) and self._encoder.next_end(answered, len(once))
            if marker:
                self._next_markers[True], end = marker[0], marker[1]
        self.of_call = end

    def _last_token(self, text: str) -> str | None:
        tokens = self._encoder.any_end.findall(text)
        return tokens[-1] if tokens and text.endswith(tokens[-1]) else None

    def ended(self, added: str, is_call: bool) -> tuple[str, str]:
        """Returns the model's text and its last token, given what the template adds for a turn."""
        own, stop, _ = added.partition(self.stop)
        if stop:
            return own + stop, stop
        own = added.removesuffix(self.closing).rstrip()
        if is_call and (marker := self._next_markers.get(True)):
            return own + marker, marker.lstrip()
        if marker := self._next_markers.get(False):
            kept = marker.removesuffix(self.stop)  # The last turn may have that whitespace too.
            return added.removesuffix(kept) + marker, self.stop
        if end := self._last_token(own):
            return own, end
        raise BadRecord(f"the chat template ends an answer without {self.stop}")


def markers_of(
    templates: Templates, encoder: Encoder, ends: Ends, call: Message | None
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
    stops = {ends.stop, ends.of_call or ends.stop}
    special = {name for name, token in encoder.added.items() if token.special}
    markers = ((special | written) - tags) | set(templates.named_tokens.values()) | stops
    markers = {name for name in markers if name[1:].strip() and name in encoder.added}

    prompt = templates.tried([QUESTION], TOOLS, as_prompt=True)
    asked = find(prompt.rpartition(QUESTION["content"])[2])
    called = templates.tried([QUESTION, call], TOOLS) if call else ""
    of_calls = set(find(called.rpartition(QUESTION["content"])[2].removesuffix(ends.closing)))
    of_calls -= {*asked, *written, *stops, *templates.named_tokens.values()}
    return any_of(markers), any_of(markers - of_calls)
