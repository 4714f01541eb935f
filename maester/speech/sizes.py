"""An encoder's width and a codec's frames. The published ones are known without a download."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maester.config.speech import SpeechSettings
from maester.errors import UserError
from maester.files import read_json
from maester.hub import fetch

Codes = NDArray[np.int64]

ENCODER_FRAME_RATE = 50
_WIDTHS = {"tiny": 384, "base": 512, "small": 768, "medium": 1024, "large": 1280}
_SNAC_ORDER = (0, 1, 2, 2, 1, 2, 2)


@dataclass(frozen=True)
class Layout:
    """Says how a codec's codes are laid out as tokens, frame by frame."""

    kind: str
    order: tuple[int, ...]
    """This has the codebook of each code in a frame. One that is there twice runs twice as fast."""
    codebook_size: int
    frame_rate: float

    def flatten(self, codebooks: Sequence[Codes]) -> Codes:
        """Arranges each codebook's codes as (frames, codes in a frame)."""
        frames = np.empty((len(codebooks[0]), len(self.order)), np.int64)
        for number, codes in enumerate(codebooks):
            frames[:, np.equal(self.order, number)] = np.reshape(codes, (len(frames), -1))
        return frames

    def unflatten(self, frames: Codes) -> list[Codes]:
        """Returns each codebook's codes, given (frames, codes in a frame)."""
        return [frames[:, np.equal(self.order, n)].ravel() for n in range(max(self.order) + 1)]

    def are_codebooks(self, lengths: list[int]) -> bool:
        """Tells whether lists of those lengths can be the codebooks of one recording."""
        return lengths == [lengths[0] * rate for rate in Counter(self.order).values()]

    def ids(self, frames: Codes, offset: int) -> Codes:
        """Returns the frames' token ids. Each position in a frame has its own range of ids."""
        return frames + offset + self.codebook_size * np.arange(len(self.order))

    def frames_in(self, ids: Sequence[int], offset: int) -> Codes:
        """Returns the whole frames among token ids, which may also have text and broken frames."""
        positions, codes = np.divmod(np.array(ids, np.int64) - offset, self.codebook_size)
        whole = np.arange(len(self.order))
        starts = [
            n for n in range(len(ids)) if np.array_equal(positions[n : n + len(whole)], whole)
        ]
        return codes[np.array(starts, np.int64)[:, None] + whole]


def layout_of(settings: SpeechSettings) -> Layout:
    known: dict[str, dict[str, Any]] = {
        "hubertsiuzdak/snac_24khz": {"vq_strides": [4, 2, 1], "encoder_rates": [2, 4, 8, 8]},
        "kyutai/mimi": {"model_type": "mimi"},
    }
    config = known.get(settings.codec) or _config(settings.codec, "speech.codec")
    if config.get("model_type") == "mimi":
        order = tuple(range(settings.mimi_codebooks))
        return Layout("mimi", order, config.get("codebook_size", 2048), 12.5)
    if config.get("vq_strides") != [4, 2, 1]:
        raise UserError(
            f"speech.codec: {settings.codec} is neither Mimi nor a SNAC of 3 codebooks."
        )
    if settings.mimi_codebooks != SpeechSettings().mimi_codebooks:
        raise UserError("speech.mimi_codebooks does not apply to SNAC. Remove it.")
    rate = config.get("sampling_rate", 24_000) / math.prod(config["encoder_rates"]) / 4
    return Layout("snac", _SNAC_ORDER, config.get("codebook_size", 4096), rate)


def encoder_width(settings: SpeechSettings) -> int:
    if settings.encoder_dim:
        return settings.encoder_dim
    if size := re.match(rf"openai/whisper-({'|'.join(_WIDTHS)})", settings.encoder):
        return _WIDTHS[size[1]]
    if (config := _config(settings.encoder, "speech.encoder")).get("model_type") != "whisper":
        raise UserError(
            f"speech.encoder: {settings.encoder} is no Whisper in transformers' format."
        )
    return config["d_model"]


def vectors_of(frames: int, settings: SpeechSettings) -> int:
    """Returns how many of the adapter's vectors a question of that many encoder frames takes."""
    return -(-frames // settings.downsample)


def _config(name: str, setting: str) -> dict[str, Any]:
    if not (path := fetch(name, ["config.json"], setting) / "config.json").is_file():
        raise UserError(f"{setting}: {name} has no config.json. Give a model's folder or hub name.")
    return read_json(path)
