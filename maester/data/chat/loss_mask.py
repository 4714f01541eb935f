"""The samples of a conversation, and which of their characters are trained on.

Each answer is trained on once, in a text that begins with its context and its own text. That is the
whole conversation if the template leaves the history as it was, and else a sample of its own.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from maester.data.chat.answers import MARK, Answer, Dialogue, marked
from maester.data.chat.omissions import Omissions
from maester.data.chat.records import Turn, is_call
from maester.data.chat.template_probing import Ends
from maester.data.chat.tokens import CUT, common_length
from maester.data.formats.base import BadRecord, Ids

Mask = NDArray[np.bool_]


@dataclass
class Sample:
    """Holds a text to train on. The samples of a conversation share the memory of its start."""

    whole: str
    shared: int
    """The text begins with so many characters of the `whole` conversation."""
    rest: str = ""
    switches: list[tuple[int, int, bool | Mask]] = field(default_factory=list)
    """Each says which characters from a start to a stop are trained on. A later one wins."""
    ends: set[str] = field(default_factory=set)
    """These tokens end the answers that are trained on."""
    is_rejected: bool = False
    """It is of the rejected side of a pair."""

    def __len__(self) -> int:
        return self.shared + len(self.rest)

    @property
    def text(self) -> str:
        return self.whole[: self.shared] + self.rest

    def wanted(self) -> Mask:
        """Returns whether each character is trained on."""
        wanted = np.zeros(len(self), np.bool_)
        for start, stop, values in self.switches:
            wanted[start:stop] = values
        return wanted


class LossMask:
    """Applies a mask strategy and the turns' switches to conversations."""

    def __init__(self, strategy: str, ends: Ends):
        self._strategy = strategy
        self._ends = ends
        self._omissions = Omissions()

    def samples(self, turns: list[Turn], dialogue: Dialogue) -> tuple[list[Sample], set[str]]:
        """Returns a conversation's samples, and what the template has left out of them.

        The mask strategy chooses answers. The turns' switches take from those, or add other turns.
        """
        is_all = self._strategy == "all"
        whole = dialogue.whole
        main = Sample(whole, len(whole), switches=[(0, len(whole), is_all)])
        # An opening turn answers nothing, and few templates can write a prompt for it.
        answers = [n for n, turn in enumerate(turns) if n and turn.message["role"] == "assistant"]
        chosen = answers[-1:] if self._strategy == "last_assistant" else answers
        others: list[Sample] = []
        losses: set[str] = set()
        for before, number in reversed(list(zip([0, *chosen], chosen, strict=False))):
            turn = turns[number]
            prompt = dialogue.prompt(number)
            self._omissions.require_turns(dialogue, before, number, prompt)
            answer = dialogue.answer(number, prompt)
            wanted = _wanted(turn, dialogue, number, answer)
            seen = answer.context + answer.text
            if number == len(turns) - 1 and seen.startswith(whole):  # With the next turn's marker.
                main.rest = seen[len(whole) :]
            sample = next((x for x in (main, *others[-1:]) if x.text.startswith(seen)), None)
            if is_all and sample is not main:
                main.switches.append((*dialogue.extent(number), False))
            is_trained = bool(wanted.any())
            if sample is None and is_trained:
                shared = common_length(whole, seen)
                others.append(sample := Sample(whole, shared, seen[shared:] + self._ends.closing))
            if sample is not None:
                if is_all and sample is main and not (turn.spans or turn.train is False):
                    wanted[:] = True
                sample.switches.append((len(answer.context), len(seen), wanted))
            if sample is not None and is_trained:
                sample.ends.update(answer.ends)
                losses.update(self._omissions.of_answer(dialogue, number, answer))
        for number, turn in enumerate(turns):
            if (turn.spans or turn.train is not None) and number not in answers:
                self._switch_other_turn(main, turn, dialogue, number)
        is_needed = not others or main.ends or main.wanted().any()
        return [*reversed(others), *([main] if is_needed else [])], losses

    def _switch_other_turn(self, main: Sample, turn: Turn, dialogue: Dialogue, number: int) -> None:
        """Applies the switches of a turn that is no answer. Its end token goes with any of it."""
        is_all = self._strategy == "all"
        if {turn.train, *(train for *_, train in turn.spans)} <= {None, is_all}:
            return
        content = _text_of(turn)
        if not content.strip():
            return
        contents = {number: marked(dialogue.messages[number]["content"])}
        offsets, after = _offsets(
            content, dialogue.whole, dialogue.fill(dialogue.with_contents(contents))
        )
        found = offsets >= 0
        if not found[len(content) - len(content.lstrip())]:
            raise BadRecord("the chat template rewrites a turn that has a switch")
        own = _switched(turn, is_all)
        start = int(offsets[found][0])
        end = self._ends.of_turns.match(dialogue.whole, after)
        stop = end.end() if end else after
        wanted = main.wanted()
        wanted[offsets[found]] = own[found]
        wanted[after:stop] = own.any()
        main.switches.append((start, stop, wanted[start:stop].copy()))


def _wanted(turn: Turn, dialogue: Dialogue, number: int, answer: Answer) -> Mask:
    """Returns whether each character of an answer's text is trained on."""
    wanted = np.zeros(len(answer.text), np.bool_)
    for start, stop in answer.spans:
        wanted[start:stop] = turn.train is not False
    if not (turn.spans and _text_of(turn).strip()):
        return wanted
    message = dialogue.messages[number]
    with_mark = message | {"content": marked(message["content"])}
    other = dialogue.answer_with(number, answer.context + answer.unmet, with_mark)
    offsets, _ = _offsets(_text_of(turn), answer.text, other.text)
    found = offsets >= 0
    own = _switched(turn, True)
    if not own[: found.argmax()].all():  # The template has rewritten that start.
        wanted[: offsets[found][0]] = False
    wanted[offsets[found]] = own[found]
    if not is_call(message):
        wanted[offsets[found][-1] + 1 :] = own.any()
        wanted &= own.any() or "reasoning_content" in message
    return wanted


def _text_of(turn: Turn) -> str:
    if not isinstance(content := turn.message["content"], str):
        raise BadRecord("a turn whose content is not text has a switch")
    return content


def _switched(turn: Turn, default: bool) -> Mask:
    """Returns whether each character of a turn's content is switched on."""
    own = np.full(len(_text_of(turn)), default if turn.train is None else turn.train)
    for start, stop, train in turn.spans:
        own[start:stop] = train
    return own


def _offsets(content: str, text: str, with_mark: str) -> tuple[Ids, int]:
    """Returns the offset in the text of each character of a content, or -1, and of its end.

    `with_mark` is the same text with a mark at the content's end. From there the two are matched
    backwards, as a template may trim a content, or cut off its reasoning.
    """
    before, mark, _ = with_mark.partition(MARK)
    offsets = np.full(len(content), -1)
    size = len(content.rstrip())
    if not (mark and text.startswith(before) and before.endswith(content[size - 1])):
        raise BadRecord("the chat template rewrites a turn whose parts have their own switches")
    own, at = size - 1, len(before) - 1
    while own >= 0 and at >= 0:
        if content[own] == text[at]:
            offsets[own] = at
            own -= 1
            at -= 1
        elif content[own].isspace():
            own -= 1
        elif text[at].isspace() or text[at] == CUT:
            at -= 1
        else:
            break
    kept = common_length(content[size:], text[len(before) :])
    offsets[size : size + kept] = range(len(before), len(before) + kept)
    return offsets, len(before) + kept
