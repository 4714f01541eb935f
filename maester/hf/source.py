"""What an export needs of the Hugging Face folder that a job began from.

That is its config, its names and types of tensors, its processors' files, and all tensors that are
no part of the text model, such as a vision tower or a head for multi-token prediction. The folder
may be gone by the time of an export, so every checkpoint has these in `source/`. A running job has
a copy of its own to fill them from, as retention may remove any checkpoint.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from maester.checkpoint.manifest import write_manifest
from maester.checkpoint.state import SOURCE_FOLDER
from maester.errors import UserError
from maester.files import read_stored, write_stored, writing
from maester.hf.files import Stored, in_shards, save_tensors, tensors_in
from maester.hf.layout import Naming

FORMAT_VERSION = 1
_RECORD_FILE = "source.json"
_FILES_FOLDER = "files"
_SHARD_BYTES = 2**29
"""The files are small, so that many ranks can share the copying of them."""
PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = ("*processor_config.json", PROCESSOR_TEMPLATE)


class Source(BaseModel, frozen=True):
    """Describes a Hugging Face folder. Without any field set, it stands for there being none."""

    config: dict[str, Any] = {}
    naming: Naming = Naming()
    tied_keys: tuple[str, ...] = ()
    """If the folder ties its embedding and its lm_head, it has their tensor under these names."""
    float32_keys: tuple[str, ...] = ()
    """These tensors are in float32 beside narrower ones."""
    keys: tuple[str, ...] = ()
    """transformers' own module, if that is what is trained, was loaded from these tensors."""


def patterns_of_files(config: Mapping[str, Any]) -> list[str]:
    """Returns the patterns of the files that an export takes over as they are.

    Code is only copied, and only if the config names it, as the folder may not load without.
    """
    return [*_PROCESSOR_FILES, *(["*.py"] if config.get("auto_map") else [])]


@dataclass(frozen=True)
class Remainder:
    """Holds all of a Hugging Face folder that does not become the model's parameters."""

    source: Source
    tensors: dict[str, Stored]
    files: list[Path]

    @classmethod
    def of(cls, folder: Path, source: Source, tensors: dict[str, Stored]) -> "Remainder":
        found = (path for each in patterns_of_files(source.config) for path in folder.glob(each))
        return cls(source, tensors, sorted(filter(Path.is_file, found)))

    @classmethod
    def in_checkpoint(cls, checkpoint: Path) -> "Remainder":
        """Reads what a checkpoint has kept. That is nothing if its job began from fresh weights."""
        folder = checkpoint / SOURCE_FOLDER
        if not folder.exists():
            return cls(Source(), {}, [])
        try:
            source = Source(**read_stored(folder / _RECORD_FILE, FORMAT_VERSION))
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise UserError(f"{folder / _RECORD_FILE} is damaged: see its {field!r}.") from None
        tensors = tensors_in(sorted(folder.glob("*.safetensors")))
        return cls(source, tensors, sorted(folder.glob(f"{_FILES_FOLDER}/*")))

    def write(self, folder: Path) -> None:
        """Fills a new folder, with a manifest. Quantized tensors are written as plain ones."""
        (folder / _FILES_FOLDER).mkdir(parents=True)
        write_stored(record := folder / _RECORD_FILE, FORMAT_VERSION, self.source.model_dump())
        for path in self.files:
            shutil.copyfile(path, folder / _FILES_FOLDER / path.name)
        sizes = {key: each.nbytes for key, each in self.tensors.items()}
        for number, keys in enumerate(in_shards(sizes, _SHARD_BYTES)):
            tensors = {key: self.tensors[key].unchanged() for key in keys}
            save_tensors(tensors, folder / f"{number:05}.safetensors", like=record)
        write_manifest(folder, {})


def keep_source(place: Path, checkpoint: Path | None, remainder: Remainder | None) -> None:
    """Makes a job's own copy at `place`, from the checkpoint or the folder that it starts from."""
    shutil.rmtree(place, ignore_errors=True)
    with writing(place):
        if checkpoint and (checkpoint / SOURCE_FOLDER).exists():
            shutil.copytree(checkpoint / SOURCE_FOLDER, place, copy_function=_link_or_copy)
            for folder in (place, place / _FILES_FOLDER):  # The checkpoint may be read-only.
                if folder.exists():
                    shutil.copymode(place.parent, folder)
        elif remainder:
            remainder.write(place)


def _link_or_copy(original: str, copy: str) -> None:
    try:
        os.link(original, copy)
    except OSError:
        shutil.copyfile(original, copy)
