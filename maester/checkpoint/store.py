"""A checkpoint: DCP's files, `state.json` and the tokenizer. It appears whole or not at all."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from maester.checkpoint.tensors import read_tensors, write_tensors
from maester.config import load_config
from maester.config.architecture import Architecture
from maester.config.loading import is_job_folder
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.files import commit_folder, pop_format_version, read_json, write_json, writing
from maester.job import JobFolder
from maester.optimizers.groups import Optimizers
from maester.parallel.world import World

FORMAT_VERSION = 1
STATE_FILE = "state.json"
TOKENIZER_FOLDER = "tokenizer"


class State(BaseModel):
    """All that a checkpoint holds besides tensors and the tokenizer's files."""

    step: int
    tokens: int
    architecture: Architecture
    seq_len: int
    tokenizer_name: str
    bos_token: int | None
    eos_token: int | None
    data: dict[str, Any]
    optimizer_classes: dict[str, str]
    optimizer_counters: list[dict[str, int | float]]
    loss_scale: dict[str, Any] | None


def save_checkpoint(
    folder: Path, world: World, state: State, tokenizer: Tokenizer, optimizers: Optimizers
) -> None:
    partial = folder.with_name(f".{folder.name}.partial")

    def begin() -> None:
        with writing(folder):
            for leftover in folder.parent.glob(".step-*.partial"):
                shutil.rmtree(leftover)
            partial.mkdir(parents=True)

    def commit() -> None:
        with writing(folder):
            tokenizer.save(partial / TOKENIZER_FOLDER)
            write_json(
                partial / STATE_FILE, {"format_version": FORMAT_VERSION, **state.model_dump()}
            )
            commit_folder(partial, folder)

    world.from_rank0(begin)
    write_tensors(_weights(optimizers.parameters) | _moments(optimizers), partial, world.control)
    world.from_rank0(commit)


def load_checkpoint(folder: Path, world: World, state: State, optimizers: Optimizers) -> None:
    """Load the weights and the optimizers' state, from whatever layout saved them."""
    optimizers.create_state()
    values = _weights(optimizers.parameters) | _moments(optimizers)
    read_tensors(values, folder, world.control)
    for name, moments in optimizers.states().items():
        moments.update({key: values[f"optimizer.{name}.{key}"] for key in moments})
    optimizers.restore_counters(state.optimizer_counters)


def load_weights(folder: Path, world: World | None, weights: Mapping[str, Tensor]) -> None:
    """Fill these parameters alone. Without a world, in this process."""
    read_tensors(_weights(weights), folder, world.control if world else None)


def read_state(folder: Path) -> State:
    content = read_json(folder / STATE_FILE)
    pop_format_version(content, FORMAT_VERSION, folder / STATE_FILE)
    try:
        return State(**content)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise UserError(f"{folder / STATE_FILE} is damaged: see its {field!r}.") from None


def find_checkpoint(path: Path) -> Path | None:
    """`path` if it is a checkpoint, its newest one if it is a job folder, and else None."""
    if (path / STATE_FILE).is_file():
        return path
    if not is_job_folder(path):
        return None
    job = JobFolder.of(load_config(path))
    if not job.saved_steps():
        raise UserError(f"The job {path} has no checkpoint yet.")
    return job.checkpoint(job.saved_steps()[-1])


def _weights(parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    return {f"model.{name}": parameter.detach() for name, parameter in parameters.items()}


def _moments(optimizers: Optimizers) -> dict[str, Any]:
    return {
        f"optimizer.{name}.{key}": value
        for name, moments in optimizers.states().items()
        for key, value in moments.items()
    }
