"""A spoken question and its answer, as files hold them and as training takes them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from maester.config.speech import SpeechSettings
from maester.data.formats.base import BadRecord
from maester.errors import UserError
from maester.speech.sizes import ENCODER_FRAME_RATE, Codes, Layout, encoder_width, vectors_of

QUESTION, ANSWER = "question_audio", "answer_audio"
FEATURES, CODES, TEXT, TIMES = "question_features", "answer_codes", "answer_text", "word_times"
PREPARED = (FEATURES, CODES, TEXT, TIMES)
_LATE_SECONDS = 0.5
"""An aligner's last word may overrun the recording by this much."""

Features = NDArray[np.float16]


class Answer(NamedTuple):
    frames: Codes
    """These are the codec's codes, as (frames, codes in a frame)."""
    words: list[str]
    times: NDArray[np.float64]
    """These are each word's start and end in seconds, as (words, 2)."""


@contextmanager
def blaming(location: str) -> Iterator[None]:
    """Reports a bad record at that location as the user's to mend."""
    try:
        yield
    except BadRecord as error:
        raise UserError(f"{location}: {error}.") from None


def row_of(table: Any, number: int) -> dict[str, Any]:
    """Returns a row of an Arrow table. Features stay an array, as Python's numbers are slow."""

    def value(name: str) -> Any:
        cell = table[name][number]
        is_nested = hasattr(getattr(cell.type, "value_type", None), "value_type")
        if name != FEATURES or not (is_nested and cell.is_valid and len(cell)):
            return cell.as_py()
        if len(set(pc.list_value_length(cell.values).to_pylist())) > 1:
            return cell.as_py()
        return cell.values.flatten().to_numpy(zero_copy_only=False).reshape(len(cell), -1)

    return {name: value(name) for name in table.schema.names}


def features_of(value: Any, settings: SpeechSettings) -> Features:
    """Checks a question's features, and returns them as (frames, encoder_dim)."""
    features = _numbers(value, FEATURES)
    width = encoder_width(settings)
    if not features.size:
        raise BadRecord(f"{FEATURES} is empty")
    if features.shape[1:] != (width,):
        raise BadRecord(
            f"{FEATURES} has the shape {features.shape}, and {settings.encoder} gives frames of "
            f"width {width}. Set speech.encoder to the one that made them"
        )
    check_question_length(len(features), settings)
    if not (np.abs(features) <= np.finfo(np.float16).max).all():
        raise BadRecord(f"{FEATURES} has values that are not finite in float16")
    return features.astype(np.float16, copy=False)


def check_question_length(frames: int, settings: SpeechSettings) -> None:
    if frames > settings.max_audio_len:
        raise BadRecord(
            f"the question has {frames / ENCODER_FRAME_RATE:.2f} s, or {frames} frames, and "
            f"speech.max_audio_len is {settings.max_audio_len}. Raise that, or cut the recording"
        )


def frames_of(value: Any, layout: Layout) -> Codes:
    """Returns (frames, codes in a frame), from codes in token order or a list for each codebook."""
    per_frame = len(layout.order)
    if isinstance(value, list) and value and all(isinstance(each, list) for each in value):
        if not (value[0] and layout.are_codebooks(list(map(len, value)))):
            raise BadRecord(
                f"the {len(value)} lists of {CODES} are not the codebooks of speech.codec"
            )
        codebooks = [_codes(each, layout) for each in value]
        return layout.flatten(codebooks)
    codes = _codes(value, layout)
    if not len(codes) or len(codes) % per_frame:
        raise BadRecord(
            f"{CODES} has {len(codes)} codes, and a frame of speech.codec has {per_frame}"
        )
    return codes.reshape(-1, per_frame)


def _codes(value: Any, layout: Layout) -> Codes:
    codes = _numbers(value, CODES)
    if codes.ndim != 1:
        raise BadRecord(f"{CODES} is not a list of codes")
    is_valid = (codes >= 0) & (codes < layout.codebook_size) & (codes % 1 == 0)
    if not is_valid.all():
        code = codes[~is_valid][0]
        raise BadRecord(
            f"{CODES} has {code}, and speech.codec has the codes 0 to {layout.codebook_size - 1}. "
            "Give the codec's own codes, with no offset"
        )
    return codes.astype(np.int64)


def words_of(record: Mapping[str, Any]) -> list[str]:
    if not (isinstance(text := record.get(TEXT), str) and text.split()):
        raise BadRecord(f"there is no {TEXT!r}, or it is empty or no text")
    try:
        text.encode()
    except UnicodeError:
        raise BadRecord(f"{TEXT} is not valid Unicode") from None
    return text.split()


def times_of(value: Any, words: int, seconds: float) -> NDArray[np.float64]:
    """Checks the words' times, and returns them as (words, 2).

    Each is given as a pair, an object with `start` and `end`, or an object with a `timestamp`.
    """
    try:
        value = json.loads(value) if isinstance(value, str) else value
        pairs = [
            x.get("timestamp") or (x["start"], x["end"]) if isinstance(x, dict) else x
            for x in value
        ]
        times = np.array([(start, end) for start, end in pairs], np.float64).reshape(-1, 2)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRecord(f"{TIMES} is not a list of each word's start and end") from None
    if len(times) != words:
        raise BadRecord(
            f"{TIMES} has {len(times)} entries, and {TEXT} has {words} words between its spaces. "
            "Give one for each, or none"
        )
    in_order = (np.diff(times, axis=0) >= 0).all() and (times[:, 0] <= times[:, 1]).all()
    if not (in_order and times.min() >= 0 and times.max() <= seconds + _LATE_SECONDS):
        raise BadRecord(f"{TIMES} must be seconds in rising order, within the {seconds:.2f} s")
    if words > 1 and times.min() == times.max():
        raise BadRecord(f"{TIMES} are all {times.min():g}. Give the real ones, or none")
    return times


def answer_of(record: Mapping[str, Any], layout: Layout) -> Answer:
    frames = frames_of(record.get(CODES), layout)
    words = words_of(record)
    seconds = len(frames) / layout.frame_rate
    return Answer(frames, words, times_of(record.get(TIMES), len(words), seconds))


def check_sample_length(frames: int, tokens: int, settings: SpeechSettings, seq_len: int) -> None:
    """Checks that a question of that many encoder frames and an all-audio answer fit a sequence."""
    if (needed := vectors_of(frames, settings) + tokens) > seq_len:
        raise BadRecord(
            f"the question and the answer take {needed} places, and seq_len is {seq_len}. Raise "
            "that, or shorten the answer"
        )


def stacked(features: Features, settings: SpeechSettings, vectors: int) -> Features:
    """Returns the adapter's input of (vectors, downsample x encoder_dim), padded with zeros."""
    missing = vectors * settings.downsample - len(features)
    return np.pad(features, ((0, missing), (0, 0))).reshape(vectors, -1)


def _numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadRecord(f"the lists of {name} differ in length") from None
    if array.dtype.kind not in "fiu" or not array.ndim:
        raise BadRecord(f"there is no {name!r}, or it has more than numbers")
    return array
