"""Generating with a key-value cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maester.data.formats.base import Ids
from maester.evaluation.logit_processors import LogitProcessors
from maester.evaluation.packing import pack
from maester.evaluation.prompting import Prompter
from maester.evaluation.runner import Runner
from maester.kernels.inference import KeyValueCache

_MOST_PROMPTS_IN_A_BATCH = 256
_WARPERS = {
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}
"""These classes of transformers apply the rarer settings of sampling, in this order."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    max_new_tokens: int
    sampling: Sampling = Sampling()
    until: tuple[str, ...] = ()
    """These texts end the generation, as the model's stop tokens do."""
    seed: int = 0
    """Each prompt has its own draws, so that neither the layout nor other prompts change them."""
    stops: frozenset[int] | None = None
    """These take the place of the model's stop tokens, and stay in the result, as for lm-eval."""
    processors: Mapping[str, Any] = field(default_factory=dict)
    """These are the settings for `LogitProcessors`, such as `repetition_penalty`."""


def generate(
    prompts: Mapping[int, Prompt], runner: Runner, prompter: Prompter
) -> dict[int, list[int]]:
    """Returns each prompt's new tokens by its number, without the model's stop token."""
    generated: dict[int, list[int]] = {}
    for numbers in _batches(prompts, runner):
        batch = _Batch([prompts[n] for n in numbers], runner, prompter)
        generated |= dict(zip(numbers, batch.run(), strict=True))
    return generated


def _cache_length(prompts: Sequence[Prompt]) -> int:
    return max(len(x.ids) for x in prompts) + max(x.max_new_tokens for x in prompts)


def _batches(prompts: Mapping[int, Prompt], runner: Runner) -> Iterator[list[int]]:
    """Yields the numbers of prompts that sample alike, have like lengths, and fit the cache."""
    for sampling in dict.fromkeys(prompt.sampling for prompt in prompts.values()):
        waiting = [n for n, prompt in prompts.items() if prompt.sampling == sampling]
        waiting.sort(key=lambda n: -len(prompts[n].ids))
        while waiting:
            length = _cache_length([prompts[n] for n in waiting[:_MOST_PROMPTS_IN_A_BATCH]])
            fitting = runner.cache_tokens // (length + runner.state_tokens)
            count = max(1, min(_MOST_PROMPTS_IN_A_BATCH, fitting))
            yield waiting[:count]
            del waiting[:count]


class _Batch:
    """Generates for prompts that share a cache. A prompt's number is its index in the batch."""

    def __init__(self, prompts: list[Prompt], runner: Runner, prompter: Prompter):
        self._prompts = prompts
        self._runner = runner
        self._prompter = prompter
        self._cache = KeyValueCache(len(prompts), _cache_length(prompts))
        self._generators = [np.random.default_rng(prompt.seed) for prompt in prompts]
        self._generated: list[list[int]] = [[] for _ in prompts]
        self._unfinished = set(range(len(prompts)))
        self._processors = {
            n: LogitProcessors(x.processors, x.ids, x.max_new_tokens, x.stops or (), runner.device)
            for n, x in enumerate(prompts)
            if x.processors
        }

    def run(self) -> list[list[int]]:
        self._prefill()
        cached = list(range(len(self._prompts)))  # This is the prompt in each row of the cache.
        while self._unfinished:
            # Dropping rows copies the cache, so finished prompts run along until they are half.
            if len(self._unfinished) <= len(cached) // 2:
                self._cache.keep([row for row, n in enumerate(cached) if n in self._unfinished])
                cached = [n for n in cached if n in self._unfinished]
            self._decode(cached)
        return self._generated

    def _prefill(self) -> None:
        """Runs the prompts into the cache, and chooses the first new token of each."""
        prompts = [prompt.ids for prompt in self._prompts]
        lengths, shares = list(map(len, prompts)), self._runner.model.shares_prefixes
        for row in pack(prompts, lengths, self._runner.row_tokens, shares_prefixes=shares):
            last_tokens = np.array([tail[-1] for tail in row.tails])
            self._runner.run_row(row, last_tokens, partial(self._extend, row.members), self._cache)

    def _decode(self, cached: list[int]) -> None:
        """Runs each cached prompt's newest token, and chooses the next."""
        generated = self._generated
        ids = np.array([generated[n][-1] if generated[n] else 0 for n in cached])
        positions = np.array([len(self._prompts[n].ids) + len(generated[n]) - 1 for n in cached])
        self._runner.run_next_tokens(ids, positions, self._cache, partial(self._extend, cached))

    def _extend(self, numbers: list[int], part: slice, logits: Tensor) -> None:
        """Chooses a token for each prompt of `numbers[part]`, from (prompts, vocabulary) logits."""
        for row, number in enumerate(numbers[part]):
            if number in self._processors and number in self._unfinished:
                logits[row] = self._processors[number].apply(logits[row], self._generated[number])
        draws = [self._generators[n].random(dtype=np.float32) for n in numbers[part]]
        sampling = self._prompts[0].sampling
        tokens = choose(logits, sampling, self._runner.sent(np.array(draws, np.float32)))
        for number, token in zip(numbers[part], tokens.tolist(), strict=True):
            if number not in self._unfinished:
                continue
            if self._prompts[number].stops is None and token in self._prompter.stops:
                self._unfinished.remove(number)
                continue
            self._generated[number].append(token)
            if self._is_complete(number):
                self._unfinished.remove(number)

    def _is_complete(self, number: int) -> bool:
        prompt, generated = self._prompts[number], self._generated[number]
        if generated[-1] in (prompt.stops or ()):
            return True
        # A token has at least one byte, so a text that has just appeared is in this many tokens.
        reach = max((len(text.encode()) + 2 for text in prompt.until), default=0)
        end = self._prompter.decode(generated[-reach:], with_special=True) if reach else ""
        return len(generated) == prompt.max_new_tokens or any(text in end for text in prompt.until)


def choose(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """Picks a token for each row of (rows, vocabulary) logits, by its uniform draw in (rows,)."""
    if not sampling.temperature:
        return logits.argmax(1)
    vocab = logits.size(1)
    logits = logits - logits.amax(1, keepdim=True)
    logits = logits / max(sampling.temperature, torch.finfo(logits.dtype).tiny)
    if 0 < sampling.top_k < vocab:
        least_kept = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least_kept, -math.inf)
    if sampling.top_p < 1:
        probabilities = logits.softmax(1)
        ranked = probabilities.sort(descending=True).values
        last_rank = (ranked.cumsum(1) < sampling.top_p).sum(1, keepdim=True).clamp(max=vocab - 1)
        logits = logits.masked_fill(probabilities < ranked.gather(1, last_rank), -math.inf)
    for name, class_name in _WARPERS.items():
        if (value := getattr(sampling, name)) is not None:
            import transformers

            logits = getattr(transformers, class_name)(value)(None, logits)
    cumulative = logits.softmax(1).cumsum(1)
    return (cumulative <= draws[:, None] * cumulative[:, -1:]).sum(1).clamp(max=vocab - 1)
