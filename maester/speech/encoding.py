"""From one record with recordings to its features, codes and word times."""

import math
from collections.abc import Mapping
from copy import copy
from functools import cache, partial
from typing import Any, Self

from maester.config import Config
from maester.data.formats.base import BadRecord
from maester.hardware.device import select_device
from maester.speech import prepared, records
from maester.speech.audio import Recording, read_recording
from maester.speech.codecs import Codec
from maester.speech.model import pinned
from maester.speech.records import ANSWER, CODES, FEATURES, QUESTION, TIMES, Answer, Features
from maester.speech.sizes import ENCODER_FRAME_RATE, layout_of
from maester.speech.whisper import Whisper, frames_in
from maester.storage.paths import AnyPath


def read_question(value: Any, folder: AnyPath, most_frames: int) -> Recording:
    longest = most_frames / ENCODER_FRAME_RATE
    limit = f"speech.max_audio_len ({most_frames}) allows {longest:g} s. Raise that, or cut it"
    return read_recording(value, folder, longest, limit)


class Encoding:
    """Encodes records. It loads Whisper or the codec only when a record needs it."""

    def __init__(self, config: Config):
        assert config.speech
        self.settings = pinned(config.speech)
        self.seq_len = config.seq_len
        self._layout = layout_of(self.settings)
        self.made_with = prepared.made_with(self.settings)
        device = select_device(0, config.device)
        self._whisper = cache(partial(Whisper, self.settings, device))
        self._codec = cache(partial(Codec, self.settings, device))

    def for_stages(self, stages: list[Config]) -> Self:
        """Returns a copy with the same models, and the tightest limits of those stages."""
        own = copy(self)
        frames = min(each.speech.max_audio_len for each in stages if each.speech)
        own.settings = self.settings.changed(max_audio_len=frames)
        own.seq_len = min(each.seq_len for each in stages)
        return own

    def fits(self, frames: int, tokens: int) -> bool:
        """Tells whether a question of that many encoder frames and its answer are short enough."""
        try:
            records.check_question_length(frames, self.settings)
            records.check_sample_length(frames, tokens, self.settings, self.seq_len)
        except BadRecord:
            return False
        return True

    def check(self, record: Any, folder: AnyPath) -> None:
        """Checks all of a record that needs no model, and raises `BadRecord`."""
        if not isinstance(record, dict):
            raise BadRecord("this is not an object")
        words = records.words_of(record)
        if _has(record, FEATURES):
            frames = len(records.features_of(record[FEATURES], self.settings))
        else:
            frames = frames_in(self._question(record, folder))
        if _has(record, CODES):
            codes = records.frames_of(record[CODES], self._layout)
            seconds = len(codes) / self._layout.frame_rate
        else:
            seconds = self._answer(record, folder).seconds
        if _has(record, TIMES):
            records.times_of(record[TIMES], len(words), seconds)
        tokens = math.ceil(round(seconds * self._layout.frame_rate, 6)) * len(self._layout.order)
        records.check_sample_length(frames, tokens, self.settings, self.seq_len)

    def encode(self, record: Any, folder: AnyPath) -> tuple[Features, Answer]:
        """Returns a record's features and answer, working out whatever it does not bring."""
        self.check(record, folder)
        record = dict(record)
        if not _has(record, FEATURES):
            record[FEATURES] = self._whisper().features(self._question(record, folder))
        if not _has(record, CODES):
            record[CODES] = self._codec().encode(self._answer(record, folder)).ravel()
        if not _has(record, TIMES):
            frames = records.frames_of(record[CODES], self._layout)
            heard = (
                self._answer(record, folder)
                if _has(record, ANSWER)
                else self._codec().decode(frames)
            )
            record[TIMES] = self._whisper().word_times(heard, records.words_of(record))
        features = records.features_of(record[FEATURES], self.settings)
        answer = records.answer_of(record, self._layout)
        records.check_sample_length(len(features), answer.frames.size, self.settings, self.seq_len)
        return features, answer

    def _question(self, record: Mapping[str, Any], folder: AnyPath) -> Recording:
        try:
            return read_question(record.get(QUESTION), folder, self.settings.max_audio_len)
        except BadRecord as error:
            raise BadRecord(f"{QUESTION} {error}") from None

    def _answer(self, record: Mapping[str, Any], folder: AnyPath) -> Recording:
        longest = self.seq_len / len(self._layout.order) / self._layout.frame_rate
        limit = f"seq_len ({self.seq_len}) holds {longest:.2f} s. Raise that, or cut it"
        try:
            return read_recording(record.get(ANSWER), folder, longest, limit)
        except BadRecord as error:
            raise BadRecord(f"{ANSWER} {error}") from None


def recording_files(record: Any) -> list[str]:
    """Lists the paths, as the record gives them, of the files that encoding it reads."""
    if not isinstance(record, dict):
        return []
    is_read = {
        QUESTION: not _has(record, FEATURES),
        ANSWER: not (_has(record, CODES) and _has(record, TIMES)),
    }
    values = (record.get(key) for key in is_read if is_read[key])
    sources = (x.get("bytes") or x.get("path") if isinstance(x, dict) else x for x in values)
    return [each for each in sources if isinstance(each, str) and each]


def _has(record: Mapping[str, Any], key: str) -> bool:
    """Tells whether a record has a value. pandas writes a missing one as NaN, and others as ""."""
    value = record.get(key)
    return value is not None and not (isinstance(value, float) or _is_empty(value))


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list) and not value
