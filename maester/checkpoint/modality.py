"""A modality's part of an export: its settings and its input adapter, beside the language model."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from maester.config.tuning import ModalitySettings
from maester.errors import UserError, first_line
from maester.files import read_stored, write_stored

PREFIX = "input_adapter."
SETTINGS_FILE = f"{ModalitySettings.table}.json"
WEIGHTS_FILE = f"{ModalitySettings.table}_adapter.safetensors"
_FORMAT_VERSION = 1


def write_modality(settings: ModalitySettings, folder: Path) -> None:
    write_stored(folder / SETTINGS_FILE, _FORMAT_VERSION, settings.model_dump())


def read_modality(folder: Path) -> ModalitySettings | None:
    if not (path := folder / SETTINGS_FILE).is_file():
        return None
    try:
        return ModalitySettings(**read_stored(path, _FORMAT_VERSION))
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None


def read_input_adapter(folder: Path) -> dict[str, Tensor]:
    try:
        return {PREFIX + name: x for name, x in load_file(folder / WEIGHTS_FILE).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS_FILE}: {first_line(error)}.") from None
