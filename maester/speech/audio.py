"""Audio files, which the `speech` extra reads and writes."""

import importlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data.formats.base import BadRecord
from maester.errors import UserError, first_line
from maester.extras import install_command
from maester.files import write_bytes, writing
from maester.speech.headers import fewest_mp3_frames, missing_wav_bytes
from maester.storage.paths import AnyPath

Wave = NDArray[np.float32]
_FORMATS = ("wav", "flac", "mp3")
_RESTORE = "Restore the file or, if it was cut on purpose, encode it again"


def library(name: str) -> Any:
    """Imports a module of the `speech` extra, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f"Speech needs {name}, of the `speech` extra. Run: {install_command('speech')}"
        ) from None


class Recording(NamedTuple):
    samples: Wave
    """These are the mean of the file's channels."""
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> Wave:
        """Returns the samples at another rate."""
        return library("soxr").resample(self.samples, self.rate, rate)


def read_recording(value: Any, folder: AnyPath, longest: float, limit: str) -> Recording:
    """Decodes a path within `folder`, a file's bytes, or what the `datasets` library stores.

    `limit` says why the recording can have no more than `longest` seconds.
    """
    av = library("av")
    if isinstance(value, dict):
        if "array" in value and not (value.get("bytes") or value.get("path")):
            raise BadRecord("is decoded. Save the data set with Audio(decode=False)")
        value = value.get("bytes") or value.get("path")
    if not (isinstance(value, bytes | str) and value):
        raise BadRecord("is missing. Give the path of a WAV, FLAC or MP3 file")
    name = "" if isinstance(value, bytes) else f"({folder / value}) "
    try:
        with io.BytesIO(value) if isinstance(value, bytes) else (folder / value).open("rb") as file:
            found = _decoded(file if file.seekable() else io.BytesIO(file.read()), longest)
    except (OSError, ValueError, av.FFmpegError) as error:
        reason = getattr(error, "strerror", first_line(error))
        raise BadRecord(f"{name}cannot be read as WAV, FLAC or MP3: {reason.rstrip('.')}") from None
    if not (found.samples.any() and np.isfinite(found.samples).all()):
        raise BadRecord(f"{name}is empty, silent or damaged")
    if found.seconds > longest:
        raise BadRecord(f"{name}is too long: {limit}")
    return found


def _decoded(file: IO[bytes], longest: float) -> Recording:
    """Decodes up to a little more than `longest` seconds, as a header's length may be wrong."""
    if missing := missing_wav_bytes(file):
        raise ValueError(f"it was cut short, and lacks {missing:,} of its bytes. {_RESTORE}")
    fewest_frames = fewest_mp3_frames(file)
    file.seek(0)
    av = library("av")
    as_floats = av.AudioResampler("flt")
    pieces = [np.zeros(0, np.float32)]
    seconds = 0.0
    rate = 1  # A file without frames has none of its own.
    # FFmpeg knows playlists too, which would make it open other files.
    allowed = {"format_whitelist": ",".join(_FORMATS)}
    with av.open(file, "r", container_options=allowed, metadata_errors="ignore") as opened:
        is_flac = opened.format.name == "flac"
        frames = _flac_frames(opened) if is_flac else _frames(opened, fewest_frames)
        for frame in (floats for each in frames for floats in as_floats.resample(each)):
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
            rate = frame.rate
            seconds += frame.samples / rate
            if seconds > longest + 1:
                break
    return Recording(np.concatenate(pieces), rate)


def _frames(opened: Any, fewest: int = 0) -> Iterator[Any]:
    """Yields the decoded frames, and raises if there is damage or fewer than `fewest` packets.

    An MP3 file may end in padding or lyrics. But sound after such bytes means damage.
    """
    damage = None
    count = 0
    for packet in opened.demux(audio=0):
        count += packet.size > 0  # The decoder drops frames that hold only the encoder's padding.
        try:
            frames = packet.decode()
        except library("av").InvalidDataError as error:
            frames = []
            damage = error
        if damage and (frames or opened.format.name != "mp3"):
            raise damage
        yield from frames
    if count < fewest:
        raise ValueError(f"it was cut short, and ends after {count:,} frames. {_RESTORE}")


def _flac_frames(opened: Any) -> Iterator[Any]:
    """Yields the decoded frames, and raises at a gap, as FFmpeg silently drops a damaged frame."""
    stream = opened.streams.audio[0]
    samples = 0
    stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for frame in _frames(opened):
        if frame.pts != samples:
            break
        samples += frame.samples
        yield frame
    else:
        if samples >= (stream.duration or 0):
            return
    raise ValueError(f"sound is missing at {samples / stream.rate:.2f} s. {_RESTORE}")


def write_recording(recording: Recording, path: Path) -> None:
    av = library("av")
    content = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(recording.samples.clip(-1, 1)[None], "flt", "mono")
    frame.rate = recording.rate
    with av.open(content, "w", format_for(path)) as file:
        stream = file.add_stream(file.default_audio_codec, recording.rate, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode(None)])
    with writing(path):
        write_bytes(path, content.getvalue())


def format_for(path: Path) -> str:
    """Returns the audio format of a file that is to be written, and checks its folder."""
    if (kind := path.suffix[1:].lower()) not in _FORMATS:
        raise UserError(f"{path} must end in .wav, .flac or .mp3.")
    if not path.parent.is_dir():
        raise UserError(f"{path.parent} is no folder. Make it, or give another --out.")
    return kind
