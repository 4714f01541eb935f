"""Audio files, which the `speech` extra reads and writes."""

import importlib
import io
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data.formats.base import BadRecord
from maester.errors import UserError, first_line
from maester.extras import install_command
from maester.files import write_bytes, writing

Wave = NDArray[np.float32]


def library(name: str) -> Any:
    try:
        # snac uses TorchScript, which torch 2.14 warns of.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f"Speech needs {name}, of the `speech` extra. Run: {install_command('speech')}"
        ) from None


class Recording(NamedTuple):
    samples: Wave
    """The mean of its channels."""
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> Wave:
        return library("soxr").resample(self.samples, self.rate, rate)


def read_recording(value: Any, folder: Path, longest: float, limit: str) -> Recording:
    """From a path within `folder`, a file's bytes, or what the `datasets` library stores.
    `limit` says why it can have no more than `longest` seconds."""
    soundfile = library("soundfile")
    if isinstance(value, dict):
        if "array" in value and not (value.get("bytes") or value.get("path")):
            raise BadRecord("is decoded. Save the data set with Audio(decode=False)")
        value = value.get("bytes") or value.get("path")
    if not (isinstance(value, bytes | str) and value):
        raise BadRecord("is missing. Give the path of a WAV, FLAC or MP3 file")
    name = "" if isinstance(value, bytes) else f"({folder / value}) "
    try:
        stream = io.BytesIO(value) if isinstance(value, bytes) else (folder / value).open("rb")
        with stream, soundfile.SoundFile(stream) as file:
            if (seconds := file.frames / file.samplerate) > longest:
                raise BadRecord(f"{name}has {seconds:.2f} s, and {limit}")
            samples = file.read(dtype="float32", always_2d=True).mean(1)
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        reason = getattr(error, "error_string", getattr(error, "strerror", first_line(error)))
        raise BadRecord(f"{name}cannot be read as WAV, FLAC or MP3: {reason.rstrip('.')}") from None
    if not (samples.any() and np.isfinite(samples).all()):
        raise BadRecord(f"{name}is empty, silent or damaged")
    return Recording(samples, file.samplerate)


def write_recording(recording: Recording, path: Path) -> None:
    content = io.BytesIO()
    samples = recording.samples.clip(-1, 1)
    library("soundfile").write(content, samples, recording.rate, format=format_for(path))
    with writing(path):
        write_bytes(path, content.getvalue())


def format_for(path: Path) -> str:
    if (kind := path.suffix[1:].upper()) not in ("WAV", "FLAC", "MP3"):
        raise UserError(f"{path} must end in .wav, .flac or .mp3.")
    if not path.parent.is_dir():
        raise UserError(f"{path.parent} is no folder. Make it, or give another --out.")
    return kind
