"""Whisper: a question's features, and the times of an answer's words."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maester.config.speech import SpeechSettings
from maester.data.formats.base import BadRecord
from maester.errors import UserError
from maester.speech.audio import Recording
from maester.speech.codecs import loading
from maester.speech.records import TIMES, Features
from maester.speech.sizes import ENCODER_FRAME_RATE

_RATE = 16_000
_WINDOW_SECONDS = 30
_MEDIAN_FRAMES = 7


class Whisper:
    def __init__(self, settings: SpeechSettings, device: torch.device):
        with loading(settings.encoder, "speech.encoder") as self._folder:
            from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

            self._extractor = WhisperFeatureExtractor.from_pretrained(self._folder)
            model = WhisperForConditionalGeneration.from_pretrained(self._folder, dtype="float32")
        width = model.config.d_model
        if settings.encoder_dim not in (None, width):
            raise UserError(
                f"speech.encoder_dim is {settings.encoder_dim}, and {settings.encoder} gives "
                f"frames of width {width}. Remove that setting."
            )
        self._model: Any = model.to(device)
        self._device = device
        self._tokenizer: Any = None

    def features(self, recording: Recording) -> Features:
        """Returns the encoder's (frames, width), without the silence that fills its window."""
        return self._encode(recording)[0, : frames_in(recording)].half().cpu().numpy()

    @torch.no_grad()
    def word_times(self, recording: Recording, words: list[str]) -> NDArray[np.float64]:
        """Returns each word's start and end in seconds, as (words, 2).

        The decoder is made to write those words. Some of its heads then attend to the frames that
        each token is spoken in.
        """
        from transformers import WhisperTokenizerFast

        config = self._model.generation_config
        if recording.seconds > _WINDOW_SECONDS or not getattr(config, "alignment_heads", None):
            raise BadRecord(
                f"there are no {TIMES}, and working them out takes an answer of at most "
                f"{_WINDOW_SECONDS} s and an encoder with alignment_heads. Give them"
            )
        if self._tokenizer is None:
            self._tokenizer = WhisperTokenizerFast.from_pretrained(self._folder)
        pieces = [self._tokenizer.encode(f" {word}", add_special_tokens=False) for word in words]
        heard = self._encode(recording)
        opening = self._opening(heard)
        ids = [*opening, *(token for piece in pieces for token in piece)]
        if len(ids) > self._model.config.max_target_positions:
            raise BadRecord(f"the answer's text is too long for Whisper to align. Give {TIMES}")
        self._model.set_attn_implementation("eager")  # The others do not show their weights.
        layers = self._decode(heard, ids, output_attentions=True).cross_attentions
        self._model.set_attn_implementation("sdpa")
        heads = torch.stack([layers[layer][0, head] for layer, head in config.alignment_heads])
        scores = _smoothed(heads[..., : frames_in(recording)])[len(opening) - 1 :]
        firsts = _first_frames(scores.cpu().double().numpy())
        edges = firsts[np.cumsum([0, *map(len, pieces)])] / ENCODER_FRAME_RATE
        return np.stack([edges[:-1], edges[1:]], 1)

    @torch.no_grad()
    def _encode(self, recording: Recording) -> Tensor:
        mel = self._extractor(recording.at(_RATE), sampling_rate=_RATE, return_tensors="pt")
        return self._model.model.encoder(mel.input_features.to(self._device)).last_hidden_state

    def _decode(self, heard: Tensor, ids: list[int], **options: Any) -> Any:
        inputs = torch.tensor([ids], device=self._device)
        return self._model(encoder_outputs=(heard,), decoder_input_ids=inputs, **options)

    def _opening(self, heard: Tensor) -> list[int]:
        """Returns the tokens before a transcript, with the language that the model hears."""
        config = self._model.generation_config
        ids = [config.decoder_start_token_id]
        if getattr(config, "is_multilingual", False):
            languages = list(config.lang_to_id.values())
            likeliest = self._decode(heard, ids).logits[0, 0, languages].argmax()
            ids += [languages[likeliest], config.task_to_id["transcribe"]]
        return [*ids, config.no_timestamps_token_id]


def frames_in(recording: Recording) -> int:
    return math.ceil(round(recording.seconds * ENCODER_FRAME_RATE, 6))


def _smoothed(heads: Tensor) -> Tensor:
    """Turns attention weights of (heads, tokens, frames) into scores of (tokens, frames)."""
    heads = heads / heads.sum(2, keepdim=True)
    heads = (heads - heads.mean(1, keepdim=True)) / heads.std(1, keepdim=True).clamp(min=1e-9)
    padded = F.pad(heads, [_MEDIAN_FRAMES // 2] * 2, mode="replicate")
    return padded.unfold(2, _MEDIAN_FRAMES, 1).median(3).values.mean(0)


def _first_frames(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """Returns the frame at which each token begins.

    The frames are dealt to the tokens in order, so that the sum of their (tokens, frames) scores is
    the highest.
    """
    sums = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    best = sums[0]
    entries = []
    for own in sums[1:]:
        entries.append(best - own)  # By the frame at which this token takes over.
        best = np.maximum.accumulate(entries[-1]) + own
    firsts = [scores.shape[1]]
    for entry in reversed(entries):
        firsts.append(int(entry[: firsts[-1] + 1].argmax()))
    return np.array([0, *firsts[:0:-1]])
