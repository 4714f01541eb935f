"""Scheduled interleaving (Futami et al., 2025): an answer's words are text at first, and turn into
audio as the run goes on."""

import math
import random
from collections.abc import Callable
from itertools import groupby

import numpy as np

from maester.config.speech import SpeechSettings
from maester.speech.records import Answer
from maester.speech.sizes import Codes, Layout

_MEAN_FURTHER_WORDS = 1.0


def text_ratio(settings: SpeechSettings, step: int, last_step: int) -> float:
    """Returns the share of an answer's words that are text at that step, counted from 1."""
    tenths = round(10 * settings.initial_text_ratio, 9)
    if _fits_the_run(settings, tenths, last_step):
        with_text = max(1, round(last_step * (1 - settings.final_audio_portion)))
        drops = (step - 1) * math.ceil(tenths) // with_text
    else:
        drops = 0 if settings.no_decay else step // settings.decay_steps
    return max(0, tenths - drops) / 10


def _fits_the_run(settings: SpeechSettings, tenths: float, last_step: int) -> bool:
    """Tells whether the schedule is stretched over the run.

    A run that has no schedule of its own must not end with answers that are partly text.
    """
    if settings.dynamic_decay is not None or settings.no_decay:
        return bool(settings.dynamic_decay)
    has_default_steps = settings.decay_steps == SpeechSettings().decay_steps
    return has_default_steps and last_step // settings.decay_steps < tenths


def choose_words(count: int, ratio: float, seed: int) -> list[bool]:
    """Returns whether each of `count` words is text.

    Their number is rounded at random, so that short answers too have the ratio on average. Only
    `random()` is drawn from, which Python keeps the same in all versions.
    """
    draw = random.Random(seed).random
    is_text = [False] * count
    left = min(count, math.floor(ratio * count + draw()))
    while left:
        spoken = [n for n in range(count) if not is_text[n]]
        first = spoken[int(draw() * len(spoken))]
        for word in range(first, min(count, first + 1 + _poisson(draw))):
            if left and not is_text[word]:
                is_text[word] = True
                left -= 1
    return is_text


def _poisson(draw: Callable[[], float]) -> int:
    count = 0
    product = draw()
    while product > math.exp(-_MEAN_FURTHER_WORDS):
        count += 1
        product *= draw()
    return count


def interleaved(
    answer: Answer,
    is_text: list[bool],
    layout: Layout,
    offset: int,
    encode: Callable[[str], list[int]],
) -> Codes:
    """Returns the answer's tokens. Words meet at the frame edge nearest the middle of a pause."""
    middles = (answer.times[:-1, 1] + answer.times[1:, 0]) / 2
    edges = np.r_[0, np.rint(middles * layout.frame_rate).astype(np.int64), len(answer.frames)]
    audio_ids = layout.ids(answer.frames, offset)
    tokens: list[int] = []
    first = 0
    for as_text, span in groupby(is_text):
        stop = first + len(list(span))
        if as_text:
            text = " ".join(answer.words[first:stop])
            tokens += encode(f" {text}" if first else text)
        else:
            tokens += audio_ids[edges[first] : edges[stop]].ravel().tolist()
        first = stop
    return np.array(tokens, np.int64)
