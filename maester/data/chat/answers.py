"""What a model has to write for an answer, and after which text.

A server applies the template to the turns before the answer, with the generation prompt. That is
the answer's context. The model's own text is what the template adds when the answer is the last
turn, up to the token that ends it. Neither depends on later turns, so it does not matter how a
template rewrites the history.
"""

import json
import re
from typing import Any, NamedTuple

from maester.data.chat.records import RESULT_KEY, Message, is_call
from maester.data.chat.template_probing import OTHERWISE, Ends, Templates
from maester.data.chat.tokens import CUT, Encoder, common_length
from maester.data.formats.base import BadRecord

MARK = "73509182640571938246"
"""This is put into a turn to find it in the text. Digits outlast a template's edits and escapes."""
_ESCAPED_CUT = ascii(CUT).strip("'")
_CLOSING_TAG = re.compile(r"</|\[/|\|>")
"""A template may write a content with such a tag in another way, as it may hold reasoning."""

Span = tuple[int, int]


class Answer(NamedTuple):
    """Holds an answer as a server sees it."""

    context: str
    """This is the prompt, less its `unmet` end."""
    unmet: str
    """The prompt ends with this, such as an empty thought, but the template does not write it
    before this answer."""
    text: str
    """This goes from the context to the end of the model's last token."""
    spans: list[Span]
    """The model writes these parts of `text`. Between two of them stand a tool's results."""
    ends: list[str]
    """The server takes the turn back at these tokens."""


class Dialogue:
    """Applies a template to the turns of one conversation."""

    def __init__(
        self,
        templates: Templates,
        encoder: Encoder,
        ends: Ends,
        messages: list[Message],
        options: dict[str, Any],
    ):
        self._templates = templates
        self._encoder = encoder
        self._ends = ends
        self._options = options
        self.messages = messages
        self.whole = self.fill(messages)
        self._frame: tuple[str, str, Answer] | None = None
        """An answer of text alone was written between these two texts."""

    def fill(self, messages: list[Message], as_prompt: bool = False) -> str:
        text = self._templates.fill(messages, self._options, as_prompt)
        if _ESCAPED_CUT in text:  # By the template, unless a message has those very characters.
            given = json.dumps([messages, self._options], ensure_ascii=False, default=str)
            return text if _ESCAPED_CUT in given else text.replace(_ESCAPED_CUT, CUT)
        return text

    def with_contents(self, contents: dict[int, Any]) -> list[Message]:
        """Returns the messages with other contents for the turns of those numbers."""
        return [
            message | {"content": contents[number]} if number in contents else message
            for number, message in enumerate(self.messages)
        ]

    def prompt(self, number: int) -> str:
        """Returns the text with which a server hands the model that turn."""
        return self.fill(self.messages[:number], as_prompt=True)

    def answer(self, number: int, prompt: str) -> Answer:
        """Returns the answer that is the turn of that number, given its `prompt`."""
        message = self.messages[number]
        content = message["content"]
        is_plain = len(message) == 2 and isinstance(content, str)
        is_plain = is_plain and not _CLOSING_TAG.search(content)
        if is_plain and (framed := self._framed(content, prompt)):
            return framed
        answer = self.answer_with(number, prompt, message)
        if is_plain and not self._frame and answer.text.count(content) == 1:
            before, _, after = answer.text.partition(content)
            self._frame = before, after, answer
        return answer

    def _framed(self, content: str, prompt: str) -> Answer | None:
        """Finds a plain answer in the whole text, if it stands there just as a last one would.

        That spares applying the template once more for most answers.
        """
        if self._frame is None:
            return None
        before, after, other = self._frame
        context, text = prompt.removesuffix(other.unmet), before + content + after
        if not (self.whole.startswith(context) and self.whole.startswith(text, len(context))):
            return None
        if self._encoder.shared(prompt, self.whole) != len(context):
            return None
        return Answer(context, prompt[len(context) :], text, [(0, len(text))], other.ends)

    def answer_with(self, number: int, prompt: str, message: Message) -> Answer:
        """Returns the answer that the turn would be with that message."""
        unmet, added = self._added(number, prompt, message)
        context = prompt.removesuffix(unmet)
        if len(message) > 2 and (keys := list(filter(RESULT_KEY.fullmatch, message))):
            asking = {key: value for key, value in message.items() if key not in keys}
            _, without_results = self._added(number, prompt, asking)
            if without_results != added:
                _, without_text = self._added(number, prompt, message | {"content": ""})
                asked, _ = self._ends.ended(without_results, is_call=True)
                return Answer(context, unmet, *self._around_results(added, asked, without_text))
        text, end = self._ends.ended(added, is_call(message))
        return Answer(context, unmet, text, [(0, len(text))], [end])

    def _added(self, number: int, prompt: str, message: Message) -> tuple[str, str]:
        """Returns the prompt's unmet end, and what the template writes from there for a message."""
        earlier = self.messages[:number]
        is_whole = message is self.messages[-1] and number == len(self.messages) - 1
        finished = self.whole if is_whole else self.fill([*earlier, message])
        at = self._encoder.shared(prompt, finished)
        unmet, added = prompt[at:], finished[at:]
        if not self._ends.after_question.endswith(unmet):
            # The two differ in the earlier turns already, so they are compared after the last.
            earlier[-1] = earlier[-1] | {"content": marked(earlier[-1]["content"])}
            _, mark, asked = self.fill(earlier, as_prompt=True).rpartition(MARK)
            _, same_mark, answered = self.fill([*earlier, message]).partition(MARK)
            at = self._encoder.shared(asked, answered)
            unmet, added = asked[at:], answered[at:]
            if not (mark and same_mark and prompt.endswith(unmet) and finished.endswith(added)):
                raise BadRecord(
                    "the chat template writes the turn before an answer in one way as a prompt and "
                    f"in another with the answer, so that the answer cannot be found: {OTHERWISE}"
                )
        if self._ends.header and self._ends.header in unmet:
            raise BadRecord(
                f"the chat template writes an answer without the {self._ends.header!r} that ends "
                f"its prompt: {OTHERWISE}"
            )
        return unmet, added

    def _around_results(
        self, added: str, asked: str, without_text: str
    ) -> tuple[str, list[Span], list[str]]:
        """Returns the text, spans and ends of a turn that has its tools' results in it.

        `asked` is the turn without the results, and `without_text` is the turn without its content.
        The model writes the token that opens the results, as the server takes over there.
        """
        pause = self._encoder.shared(asked, added)
        if pause == len(asked):
            ends = self._encoder.any_end.findall(asked)[-1:]
        elif opening := self._encoder.next_end(added, pause):
            pause, ends = opening.end(), [opening[1]]
        else:
            ends = []
        resume = self._encoder.shared(without_text, added)
        if not pause <= resume < len(added):  # It has no text after the results.
            return added[:pause], [(0, pause)], ends
        rest, end = self._ends.ended(added[resume:], is_call=False)
        text = added[:resume] + rest
        return text, [(0, pause), (resume, len(text))], [*ends, end]

    def extent(self, number: int) -> Span:
        """Returns the part of the whole text between the contents of that turn's neighbours."""
        contents = {number - 1: marked(self.messages[number - 1]["content"])}
        is_last = number == len(self.messages) - 1
        if not is_last:
            after = self.messages[number + 1]["content"]
            contents[number + 1] = MARK + after.lstrip() if isinstance(after, str) else MARK
        other = self.fill(self.with_contents(contents))
        kept = 0 if is_last else common_length(self.whole[::-1], other[::-1])
        return common_length(self.whole, other), len(self.whole) - kept


def marked(content: Any) -> str:
    """Returns a content with the mark after its last visible character."""
    if not isinstance(content, str):
        return MARK
    size = len(content.rstrip())
    return content[:size] + MARK + content[size:]
