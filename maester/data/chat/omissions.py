"""What a template leaves out of a conversation.

A template may edit a text. The text is left out only if another in its place changes nothing.
"""

import json
from collections.abc import Iterator
from typing import Any

from maester.data.chat.answers import MARK, Answer, Dialogue
from maester.data.chat.records import REASONING, Message, is_call
from maester.data.chat.template_probing import OTHERWISE
from maester.data.chat.tokens import CUT
from maester.data.formats.base import BadRecord

_REASONING = 'have reasoning that the chat template leaves out. sft.template = "chatml" keeps all'
_BESIDE = "have text beside a tool call or before <think> that the chat template leaves out"
_UNPROMPTED = (
    "have reasoning for which the chat template's prompt leaves no room. If the template has a "
    'switch for that, set it in each record, as in "enable_thinking": true'
)


class Omissions:
    """Checks the conversations of one template."""

    def __init__(self) -> None:
        self._written: set[tuple[Any, ...]] = set()
        """The template has written turns in these places. In any other, a turn's text may be in
        the prompt by chance."""

    def require_turns(self, dialogue: Dialogue, first: int, answer: int, prompt: str) -> None:
        """Refuses a conversation if an answer's prompt lacks a turn from the `first` on."""
        messages = dialogue.messages
        for number in range(first, answer):
            role, content = messages[number]["role"], messages[number]["content"]
            if (number and role == "assistant") or not content:
                continue
            before = messages[number - 1] if number else {"role": None}
            place = role, type(content), before["role"], is_call(before), number + 1 == answer
            if place in self._written and all(is_in(x, prompt) for x in texts_of(content)):
                continue
            others = dialogue.with_contents({number: MARK})[:answer]
            if dialogue.fill(others, as_prompt=True) == prompt:
                raise BadRecord(
                    f"the chat template leaves out a turn of {role!r}. Give it a role that the "
                    "template has, or write its text into the user's turn"
                )
            self._written.add(place)

    def of_answer(self, dialogue: Dialogue, number: int, answer: Answer) -> Iterator[str]:
        """Yields what an answer has lost, or raises `BadRecord` if that spoils it."""
        message = dialogue.messages[number]
        content = "".join(texts_of(message["content"]))
        reasoning = message.get("reasoning_content", "")
        own = CUT.join(answer.text[start:stop] for start, stop in answer.spans)
        if len(message) == 2 and content in own and not answer.unmet:
            return
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if not all(own.count(name) >= names.count(name) for name in names):
            raise BadRecord(f"the chat template leaves out a tool call: {OTHERWISE}")
        given = CUT.join([content, reasoning, *names])

        def is_lost(part: str, changed: Message) -> bool:
            """Goes by the count, as another part may say the same."""
            part = part.strip()
            if not part or own.count(part) >= given.count(part):
                return False
            prompt = answer.context + answer.unmet
            return dialogue.answer_with(number, prompt, message | changed).text == answer.text

        thinking, closing, said = content.rpartition("</think>")
        before, opening, thought = thinking.rpartition("<think>")
        if is_lost(said, {"content": thinking + closing + MARK}):
            if not is_call(message):
                raise BadRecord(
                    f"the chat template leaves out an answer, or ends it early: {OTHERWISE}"
                )
            yield _BESIDE
        if is_lost(before, {"content": MARK + content[len(before) :]}):
            yield _BESIDE
        if is_lost(thought, {"content": before + opening + MARK + closing + said}) or is_lost(
            reasoning, dict.fromkeys(REASONING, MARK)
        ):
            yield _REASONING
        elif answer.unmet and reasoning:
            yield _UNPROMPTED


def texts_of(content: Any) -> list[str]:
    """Returns the text of a content, or that of each of its parts."""
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return [each for each in texts if isinstance(each, str)]
    return [content] if isinstance(content, str) else []


def is_in(part: str, text: str) -> bool:
    return part.strip() in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text
