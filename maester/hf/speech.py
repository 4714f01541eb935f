"""The speech settings and the input adapter of an export, beside its language model."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from maester.config.speech import SpeechSettings
from maester.errors import UserError, first_line
from maester.files import read_stored, write_stored

PREFIX = "input_adapter."
SETTINGS_FILE = "speech.json"
WEIGHTS_FILE = "speech_adapter.safetensors"
_FORMAT_VERSION = 1


def write_speech(settings: SpeechSettings, checksums: dict[str, str], folder: Path) -> None:
    content = settings.model_dump() | {"checksums": checksums}
    write_stored(folder / SETTINGS_FILE, _FORMAT_VERSION, content)


def read_speech(folder: Path) -> tuple[SpeechSettings | None, dict[str, str]]:
    """Reads an export's settings, and the checksums of the frozen models that they name."""
    path = folder / SETTINGS_FILE
    if not path.is_file():
        return None, {}
    content = read_stored(path, _FORMAT_VERSION)
    try:
        checksums = TypeAdapter(dict[str, str]).validate_python(content.pop("checksums", {}))
        return SpeechSettings(**content), checksums
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None


def read_input_adapter(folder: Path) -> dict[str, Tensor]:
    """Reads an export's input adapter, by the names that its parameters have in the decoder."""
    try:
        return {PREFIX + name: x for name, x in load_file(folder / WEIGHTS_FILE).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS_FILE}: {first_line(error)}.") from None
