"""SNAC and Mimi: from a recording to frames of codes, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import torch
from safetensors import SafetensorError
from torch import Tensor

from maester.config.speech import SpeechSettings
from maester.errors import UserError, first_line
from maester.hub import fetch
from maester.kernels.libraries import import_quietly
from maester.speech.audio import Recording, library
from maester.speech.sizes import Codes, layout_of


@contextmanager
def loading(name: str, setting: str, weights: str = "model.safetensors") -> Iterator[Path]:
    """Yields a pretrained model's folder, and blames that setting if the model fails to load."""
    import_quietly("transformers.modeling_utils")
    import_quietly("transformers.utils.logging").disable_progress_bar()
    try:
        yield fetch(name, ["*.json", "*.txt", weights], setting)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{setting}: cannot load {name}: {first_line(error)}") from None


def snac_class() -> Any:
    """Imports SNAC without TorchScript, of which torch 2.14 warns, and which 2.16 lacks."""
    with mock.patch("torch.jit.script", lambda function: function, create=True):
        return library("snac").SNAC


class _Model(Protocol):
    """Encodes a wave of (1, 1, samples) as (1, codes) for each codebook, and decodes that."""

    rate: int

    def encode(self, wave: Tensor) -> list[Tensor]: ...
    def decode(self, codebooks: list[Tensor]) -> Tensor: ...


class _Snac:
    def __init__(self, settings: SpeechSettings, device: torch.device):
        kind = snac_class()
        with loading(settings.codec, "speech.codec", "pytorch_model.bin") as folder:
            model = kind.from_pretrained(str(folder)).to(device)
        self.rate = model.sampling_rate
        self.encode, self.decode = model.encode, model.decode


class _Mimi:
    def __init__(self, settings: SpeechSettings, device: torch.device):
        with loading(settings.codec, "speech.codec") as folder:
            from transformers import MimiModel

            self._model: Any = MimiModel.from_pretrained(folder).to(device)
        self.rate = self._model.config.sampling_rate
        self._codebooks = settings.mimi_codebooks

    def encode(self, wave: Tensor) -> list[Tensor]:
        return self._model.encode(wave, num_quantizers=self._codebooks).audio_codes.unbind(1)

    def decode(self, codebooks: list[Tensor]) -> Tensor:
        return self._model.decode(torch.stack(codebooks, 1)).audio_values


class Codec:
    def __init__(self, settings: SpeechSettings, device: torch.device):
        self._layout = layout_of(settings)
        self._device = device
        self._model: _Model = (_Snac if self._layout.kind == "snac" else _Mimi)(settings, device)

    @torch.no_grad()
    def encode(self, recording: Recording) -> Codes:
        """Returns the recording's codes as (frames, codes in a frame)."""
        wave = torch.from_numpy(recording.at(self._model.rate)).to(self._device)[None, None]
        return self._layout.flatten([each[0].cpu().numpy() for each in self._model.encode(wave)])

    @torch.no_grad()
    def decode(self, frames: Codes) -> Recording:
        codes = [torch.from_numpy(x).to(self._device)[None] for x in self._layout.unflatten(frames)]
        return Recording(self._model.decode(codes).flatten().cpu().numpy(), self._model.rate)
