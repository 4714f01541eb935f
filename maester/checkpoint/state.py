"""What a checkpoint holds: `state.json`, and the tensors' names."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from maester.checkpoint.migrations import migrated_state
from maester.checkpoint.tensors import StoredTensors, parts_of
from maester.config.architecture import Architecture
from maester.config.speech import SpeechSettings
from maester.config.tuning import LoraSettings
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import read_files
from maester.distributed.world import World
from maester.errors import UserError
from maester.files import read_stored, write_stored
from maester.job.folder import STATE_FILE
from maester.models.spec import ModelSpec
from maester.optimizers.groups import Optimizers
from maester.optimizers.row_scaling import ROW_MOMENTS

FORMAT_VERSION = 3
TOKENIZER_FOLDER = "tokenizer"
SOURCE_FOLDER = "source"
"""This has what an export needs of the Hugging Face model that the weights came from."""


class State(BaseModel, extra="allow"):
    """Holds all of a checkpoint besides tensors and the tokenizer's files. Any further keys are the
    objectives' states."""

    step: int
    tokens: int
    architecture: Architecture
    seq_len: int
    tokenizer_name: str
    bos_token: int | None
    eos_token: int | None
    data: dict[str, Any]
    """This is the position in the data, as `Dataset.save` gives it."""
    optimizer_classes: dict[str, str]
    optimizer_values: dict[str, Any]
    loss_scale: dict[str, Any] | None
    step_guard: dict[str, Any]
    stop_token: int | None = None
    """This id ends an answer, if the model was trained with a chat template."""
    lora: LoraSettings | None = None
    speech: SpeechSettings | None = None
    speech_checksums: dict[str, str] = {}
    has_reference: bool = False
    """The tensors include a copy of the job's starting weights."""
    base_model: str | None = None
    """This names the starting weights, if transformers can load them as they are used here."""
    base_is_multimodal: bool | None = None
    """This says whether those are the text model of a larger one. Format 1 does not say."""
    generation: dict[str, Any] = {}
    """These are the starting weights' stop tokens and sampling settings. The stop tokens include
    any besides `stop_token` that ended a trained answer."""

    @property
    def model(self) -> ModelSpec:
        return ModelSpec(
            self.architecture,
            self.lora,
            speech=self.speech,
            speech_checksums=self.speech_checksums,
        )


def write_state(folder: Path, state: State) -> None:
    write_stored(folder / STATE_FILE, FORMAT_VERSION, state.model_dump())


def read_state(folder: Path) -> State:
    content = migrated_state(read_stored(folder / STATE_FILE, FORMAT_VERSION))
    try:
        return State(**content)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise UserError(f"{folder / STATE_FILE} is damaged: see its {field!r}.") from None


def stored_tokenizer(folder: Path, state: State) -> Tokenizer:
    """Returns the tokenizer of which the checkpoint has a copy."""
    path = folder / TOKENIZER_FOLDER
    files, _ = read_files(path, str(path))
    return Tokenizer(files, state.bos_token, state.eos_token, stop=state.stop_token)


def training_tensors(
    optimizers: Optimizers, buffers: Mapping[str, Tensor] = {}, without: Container[str] = ()
) -> dict[str, Tensor]:
    """Returns the weights, buffers and optimizer state under their names in a checkpoint.

    The parameters that are named in `without` are left out.
    """
    moments = {
        f"optimizer.{name}.{key}": value
        for name, state in optimizers.states().items()
        for key, value in state.items()
        if isinstance(value, Tensor) and name not in without
    }
    weights = {name: x for name, x in optimizers.parameters.items() if name not in without}
    return _named({**weights, **buffers}) | moments


class StoredWeights:
    """Reads a checkpoint's parameters, whatever layout saved them."""

    def __init__(self, folder: Path):
        self._stored = StoredTensors(folder)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Fills this rank's shards of those parameters."""
        self._stored.fill(parts_of(_named(weights)))

    def __contains__(self, name: str) -> bool:
        return f"model.{name}" in self._stored

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns one whole parameter, without help from other ranks."""
        weight = torch.empty(shape, dtype=dtype)
        self.load({name: weight})
        return weight


def load_weights_and_optimizers(
    folder: Path, world: World, state: State, optimizers: Optimizers
) -> None:
    """Fills the parameters and the optimizers' state from a checkpoint. All ranks must call it."""
    optimizers.create_state()
    optimizers.restore_values(state.optimizer_values)
    with world.agreeing():
        stored = StoredTensors(folder)
        tensors = training_tensors(optimizers)
        # Row scaling may be turned on at a resume, and then starts from zeros as it always does.
        kept = {k: v for k, v in tensors.items() if k in stored or not k.endswith(ROW_MOMENTS)}
        stored.fill(parts_of(kept))


def _named(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"model.{name}": parameter for name, parameter in parameters.items()}
