"""The tensors in a folder of safetensors files, listed by their headers and read in parts."""

import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maester.errors import UserError, first_line
from maester.files import read_json
from maester.parallel.shards import Part

T = TypeVar("T")

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    """Says where a tensor is stored."""

    path: Path
    key: str
    """The tensor has this name in its file."""
    shape: tuple[int, ...]
    dtype: str
    """This is safetensors' name for the type, such as BF16."""
    is_alias: bool = False
    """If true, it is listed under another name than its `key`, which the file has no tensor of."""

    @property
    def paths(self) -> set[Path]:
        return {self.path}

    @property
    def nbytes(self) -> int:
        """Returns the size of the tensor. A type's name has its number of bits, except BOOL."""
        bits = "".join(filter(str.isdigit, self.dtype.partition("_")[0]))
        return math.prod(self.shape) * int(bits or 8) // 8

    def read(self, part: Part = ()) -> Tensor:
        """Reads a part, which has all of any dimensions that it leaves out."""
        try:
            with safe_open(self.path, "pt") as file:
                return file.get_slice(self.key)[part] if part else file.get_tensor(self.key)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"forced_load_path: cannot read {self.path}: {first_line(error)}. Every node needs "
                "it, so keep it, or HF_HOME, on a shared file system."
            ) from None

    def unchanged(self) -> Tensor:
        """Reads the whole tensor as an export passes it on, in its `dtype`."""
        return self.read()


def weight_files(folder: Path) -> list[str]:
    """Names the files that hold a Hugging Face folder's weights, whether or not they are there."""
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise UserError(
            f"forced_load_path: {folder} has no {SINGLE_FILE}. Load the model with "
            "transformers, and save_pretrained() it again."
        )
    files = read_json(folder / INDEX_FILE).get("weight_map")
    if not (isinstance(files, dict) and all(isinstance(each, str) for each in files.values())):
        raise UserError(f"forced_load_path: {folder / INDEX_FILE} has no valid weight_map.")
    return sorted(set(files.values()))


def tensors_in(paths: Iterable[Path]) -> dict[str, Stored]:
    """Lists the tensors in those files by their names."""
    stored: dict[str, Stored] = {}
    aliases: dict[str, str] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    stored[key] = Stored(path, key, tuple(header.get_shape()), header.get_dtype())
                aliases |= file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"forced_load_path: cannot read {path}: {first_line(error)}. Fetch it again."
            ) from None
        except RuntimeError as error:  # Linux may refuse to map a file that is larger than memory.
            raise UserError(
                f"forced_load_path: cannot open {path}: {first_line(error)}. Save the model in "
                "smaller shards, or give the job more of the host's memory."
            ) from None
    # safetensors' save_model() drops the other names of a shared tensor, and notes them there.
    shared = {name: stored[kept] for name, kept in aliases.items() if kept in stored}
    return {name: replace(each, is_alias=True) for name, each in shared.items()} | stored


def save_tensors(tensors: dict[str, Tensor], path: Path, like: Path) -> None:
    """Writes a file that has the permissions of the one that it is `like`."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # It also reports a full disk this way.
        raise OSError(error) from None
    shutil.copymode(like, path)  # safetensors ignores the umask.


def in_shards(sizes: Mapping[T, int], shard_bytes: int) -> list[list[T]]:
    """Deals things of those sizes out to files, in their order."""
    shards: list[list[T]] = []
    room = 0
    for each, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(each)
        room -= size
    return shards
