"""Where a conversation's answers, and the characters of its turns, are in its templated text."""

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from maester.data.chat.records import Message
from maester.data.chat.template_probing import OTHERWISE, Ends, Templates
from maester.data.chat.tokens import CUT, Encoder, any_of
from maester.data.formats.base import BadRecord, Ids

_REASONING = ("reasoning_content", "thinking")
_MARK = "\ud801"
_ESCAPED_CUT = ascii(CUT).strip("'")


class TemplatedText:
    """Holds a conversation as the template writes it, and finds its turns in that text."""

    def __init__(
        self,
        templates: Templates,
        encoder: Encoder,
        ends: Ends,
        markers: re.Pattern[str],
        messages: list[Message],
        options: dict[str, Any],
    ):
        self._templates = templates
        self._added = encoder.any_added
        self._ends = ends
        self._markers = markers
        self._messages = messages
        self._options = options
        self.whole = self._fill(messages)

    def answer(self, number: int) -> tuple[int, int]:
        """Returns the start and stop of an answer: from its generation prompt to its end token."""
        message = self._messages[number]
        stops = self._ends.stops
        start = self._start(self.whole, number)
        if message.keys() & {"tool_calls", "reasoning_content"}:  # It may end in another token.
            last = self._fill(self._messages[: number + 1])
            own = last[self._start(last, number) :].removesuffix(self._ends.closing).rstrip()
            if (ends := self._added.findall(own)) and own.endswith(ends[-1]):
                if self.whole.startswith(own, start):
                    return self._checked(message, start, start + len(own))
                stops = re.compile(f"{any_of(ends[-1:]).pattern}|{stops.pattern}")
        if not (end := stops.search(self.whole, start)):
            raise BadRecord(f"the chat template ends an answer without {self._ends.stop}")
        return self._checked(message, start, end.end())

    def content(self, number: int, content: str) -> tuple[Ids, slice]:
        """Returns the offset in the text of each character of a turn, or -1, and of its end token.

        The template is filled once more, with a mark at the content's end. From there the two are
        matched backwards, as a template may trim a content, or cut off its reasoning.
        """
        given = self._messages[number]["content"]
        marked = self._messages[number] | {"content": _marked(given)}
        filled = self._fill([*self._messages[:number], marked, *self._messages[number + 1 :]])
        before, mark, _ = filled.partition(_MARK)
        offsets = np.full(len(content), -1)
        size = len(content.rstrip())
        if not (mark and self.whole.startswith(before) and before.endswith(content[size - 1])):
            raise BadRecord("the chat template rewrites a turn whose parts have their own switches")
        own, at = size - 1, len(before) - 1
        while own >= 0 and at >= 0:
            if content[own] == self.whole[at]:
                offsets[own] = at
                own -= 1
                at -= 1
            elif content[own].isspace():
                own -= 1
            elif self.whole[at].isspace() or self.whole[at] == CUT:
                at -= 1
            else:
                break
        kept = len(os.path.commonprefix([content[size:], self.whole[len(before) :]]))  # noqa: RUF071
        after = len(before) + kept
        offsets[size : size + kept] = range(len(before), after)
        end = self._ends.stops.match(self.whole, after)
        return offsets, slice(after, end.end() if end else after)

    def _start(self, text: str, number: int) -> int:
        """Returns the offset in the text at which that turn's generation prompt ends.

        Earlier turns may differ between the prompt and the text: templates drop old reasoning, and
        move tools to the last question. So the prompt's last marker is found by its count.
        """
        earlier = self._messages[:number]
        if any("reasoning_content" in each for each in earlier):  # Which may have markers.
            bare = [{k: v for k, v in x.items() if k not in _REASONING} for x in earlier]
            if text.startswith(prompt := self._fill(bare, as_prompt=True)):
                return len(prompt)
        for prompt in self._prompts(number):
            if text.startswith(prompt):
                return len(prompt)
            if markers := self._markers.findall(prompt):
                marker = markers[-1]
                tail = prompt.rpartition(marker)[2]
                matches = re.finditer(re.escape(marker), text)
                same = next(islice(matches, prompt.count(marker) - 1, None), None)
                if same and text.startswith(tail, same.end()):
                    return same.end() + len(tail)
        raise BadRecord(
            "the chat template writes the conversation's start in one way as a prompt and in "
            "another with its answer, so that the answer cannot be found. If it moves the system "
            f"prompt, write that into the first turn. Or {OTHERWISE}"
        )

    def _prompts(self, number: int) -> Iterator[str]:
        """Yields a turn's generation prompt, and then without each tag that opens reasoning."""
        prompt = self._fill(self._messages[:number], as_prompt=True)
        yield prompt
        before = os.path.commonprefix([prompt, self._fill(self._messages[:number])])  # noqa: RUF071
        for end in range(len(prompt) - 1, len(before), -1):
            if prompt[end] in "<[":
                yield prompt[:end]

    def _checked(self, message: Message, start: int, stop: int) -> tuple[int, int]:
        """Returns the bounds, unless the text between them lacks the answer or one of its calls."""
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        own = self.whole[start:stop]
        if not all(own.count(name) >= names.count(name) for name in names):
            raise BadRecord(f"the chat template leaves out a tool call: {OTHERWISE}")
        said = "" if names else message["content"].rpartition("</think>")[2].strip()
        if said not in own:
            raise BadRecord(f"the chat template rewrites an answer, or ends it early: {OTHERWISE}")
        return start, stop

    def _fill(self, messages: list[Message], as_prompt: bool = False) -> str:
        text = self._templates.fill(messages, self._options, as_prompt)
        if _ESCAPED_CUT in text:  # By the template, unless a message has those very characters.
            given = json.dumps([messages, self._options], ensure_ascii=False, default=str)
            return text if _ESCAPED_CUT in given else text.replace(_ESCAPED_CUT, CUT)
        return text


def _marked(content: str) -> str:
    size = len(content.rstrip())
    return content[:size] + _MARK + content[size:]
