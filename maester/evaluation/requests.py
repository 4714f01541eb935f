"""lm-eval's requests as tokens, cut as its transformers back end cuts them, and their answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from maester.data.formats.base import Ids
from maester.errors import UserError
from maester.evaluation.decoding import Decoding, decoding_of
from maester.evaluation.generation import Prompt
from maester.evaluation.harness import Request
from maester.evaluation.likelihood import Continuation, Likelihood
from maester.evaluation.prompting import Prompter
from maester.seeds import derive_seed


class Results(NamedTuple):
    """Holds what the model has computed, by the numbers of the continuations and the prompts."""

    likelihoods: dict[int, Likelihood]
    generated: dict[int, list[int]]

    def merged(self, other: "Results") -> "Results":
        return Results(self.likelihoods | other.likelihoods, self.generated | other.generated)


Answer = Callable[[Results], Any]
"""This picks one request's answer from the results, in the form that lm-eval expects."""


@dataclass
class Requests:
    """Collects the requests of several tasks, so that they can share forward passes."""

    prompter: Prompter
    generation: Mapping[str, Any] = field(default_factory=dict)
    """These are the settings of the model's `generation_config.json`."""
    continuations: list[Continuation] = field(default_factory=list)
    prompts: list[Prompt] = field(default_factory=list)
    answers: dict[str, list[Answer]] = field(default_factory=dict)
    """Each task has an entry here for each of its requests."""
    _decodings: dict[str, Decoding] = field(default_factory=dict)

    def add(self, task: str, requests: list[Request]) -> None:
        """Adds a task's requests. If one cannot be run, it raises `UserError` and adds none."""
        texts = [text for request in requests for text in _texts_to_encode(request)]
        encoded = dict(zip(texts, self.prompter.encode(texts), strict=True))
        old_continuations, old_prompts = len(self.continuations), len(self.prompts)
        answers = []
        try:
            for number, (kind, arguments) in enumerate(requests):
                text = arguments[0]
                if kind == "generate_until":
                    seed = derive_seed(task, number)
                    answers.append(self._add_generation(encoded[text], arguments[1], seed))
                elif kind == "loglikelihood_rolling":
                    answers.append(self._add_rolling(encoded[text]))
                else:
                    answers.append(self._add_loglikelihood(text, arguments[1], encoded))
        except UserError:
            del self.continuations[old_continuations:]
            del self.prompts[old_prompts:]
            raise
        self.answers[task] = answers

    def _add_loglikelihood(self, context: str, text: str, encoded: dict[str, Ids]) -> Answer:
        opening = self.prompter.opening.id
        if context:
            context_ids = encoded[context.rstrip()]
            text_ids = encoded[context + text][len(context_ids) :]
        else:
            context_ids = np.zeros(0, np.int32)
            (text_ids,) = self.prompter.encode([text], with_opening=False)
            if text_ids[:1].tolist() == [opening]:
                text_ids = text_ids[1:]
        if not 0 < len(text_ids) <= self.prompter.max_length:
            fix = "Raise evaluation.max_length." if len(text_ids) else "Mend that document."
            raise UserError(f"the continuation {text[:60]!r} has {len(text_ids):,} tokens. {fix}")
        before = context_ids if len(context_ids) else [opening]
        ids = np.concatenate([before, text_ids], dtype=np.int32)
        number = self._add_continuation(ids, len(text_ids))
        return lambda results: tuple(results.likelihoods[number])

    def _add_rolling(self, text_ids: Ids) -> Answer:
        """Predicts each of a text's tokens once. The last window reaches back, to be a full one."""
        ids = np.insert(text_ids, 0, self.prompter.opening.id)
        window = self.prompter.max_length
        numbers = []
        for start in range(0, len(text_ids), window):
            stop = min(start + window, len(text_ids))
            numbers.append(self._add_continuation(ids[: stop + 1], stop - start))
        return lambda results: sum(results.likelihoods[n].log_probability for n in numbers)

    def _add_continuation(self, ids: Ids, length: int) -> int:
        """Cuts off the context that the model cannot see, and returns the continuation's number."""
        self.continuations.append(Continuation(ids[-self.prompter.max_length - 1 :], length))
        return len(self.continuations) - 1

    def _add_generation(self, ids: Ids, options: dict[str, Any], seed: int) -> Answer:
        prompter = self.prompter
        ends = [*options["until"], prompter.special_tokens.get("eos_token")]
        until = tuple(str(end) for end in ends if end)
        ids = ids if len(ids) else prompter.prompt("", None)
        number = len(self.prompts)
        self.prompts.append(self._decoding(options).prompt(ids, until, seed))

        def answer(results: Results) -> str:
            text = prompter.decode(results.generated[number])
            for end in until:
                text = text.partition(end)[0]
            return text

        return answer

    def _decoding(self, options: dict[str, Any]) -> Decoding:
        """Checks each set of options only once, as a task's requests all have the same."""
        prompter, key = self.prompter, repr(options)
        if key not in self._decodings:
            model = {**self.generation, "eos_token_id": sorted(prompter.stops)}
            decoding = decoding_of(options, model, prompter.max_length, prompter.vocab_size)
            self._decodings[key] = decoding
        return self._decodings[key]


def _texts_to_encode(request: Request) -> list[str]:
    kind, arguments = request
    texts = arguments if kind == "loglikelihood" else arguments[:1]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"it has a prompt or a choice that is no text, in {[*arguments]!r:.200}.")
    if kind != "loglikelihood":
        return [arguments[0]]
    context, continuation = arguments[:2]
    # Spaces at the end of a context count towards the continuation.
    return [context.rstrip(), context + continuation] if context else []
