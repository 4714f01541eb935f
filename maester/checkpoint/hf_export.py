"""A checkpoint as a Hugging Face folder: in one process, one shard at a time."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from maester.checkpoint.adapters import Adapted
from maester.checkpoint.hf_import import INDEX_FILE
from maester.checkpoint.manifest import identity
from maester.checkpoint.state import TOKENIZER_FOLDER, State, load_weights, read_state, read_weight
from maester.errors import UserError
from maester.files import commit_folder, is_vacant, read_json, write_json, write_stored, writing
from maester.job import EXPORT_STAMP
from maester.models.decoder import parameter_shapes
from maester.models.folding import check_folding, folded
from maester.models.hf_format import architecture_to_hf, hf_tensor_names

SHARD_BYTES = 4 * 10**9
_STAMP_VERSION = 1


def export_checkpoint(
    checkpoint: Path, out: Path, dtype: str, shard_bytes: int = SHARD_BYTES, replace: bool = False
) -> None:
    """Takes a verified checkpoint. With `replace`, an old `out` goes once the new is complete."""
    state = read_state(checkpoint)
    model = state.architecture
    config = architecture_to_hf(model)
    check_folding(model, dtype)
    config |= _token_ids(state) | {
        "max_position_embeddings": max(model.max_position_embeddings, state.seq_len),
        "pad_token_id": None,  # Else Gemma assumes id 0, and would never train that embedding.
        "dtype": dtype,
        "torch_dtype": dtype,  # transformers 4's name.
    }
    with _new_folder(checkpoint, state, out, dtype, replace) as folder:
        write_json(folder / "config.json", config)
        _write_weights(checkpoint, state, folder, getattr(torch, dtype), shard_bytes)


def export_adapter(checkpoint: Path, out: Path, dtype: str) -> None:
    """Write a verified checkpoint's adapters for PEFT."""
    if (state := read_state(checkpoint)).lora is None:
        raise UserError(f"{checkpoint} was trained without [lora], and has no adapter.")
    adapted = Adapted(checkpoint, state)
    with _new_folder(checkpoint, state, out, dtype, replace=False) as folder:
        write_json(folder / "adapter_config.json", adapted.peft_config())
        weights = {k: v.to(getattr(torch, dtype)) for k, v in adapted.peft_weights().items()}
        _check_finite(weights, checkpoint)
        _save(weights, folder / "adapter_model.safetensors")


def _token_ids(state: State) -> dict[str, Any]:
    ends: Any = state.eos_token
    if state.stop_token not in (None, ends):
        ends = [each for each in (state.stop_token, ends) if each is not None]
    return {"bos_token_id": state.bos_token, "eos_token_id": ends}


@contextmanager
def _new_folder(
    checkpoint: Path, state: State, out: Path, dtype: str, replace: bool
) -> Iterator[Path]:
    """It has the tokenizer, and becomes `out` when the block ends."""
    if not (replace or is_vacant(out)):
        raise UserError(f"{out} exists and is not an empty folder. Give a new one.")
    out = out.resolve()
    partial = out.with_name(f".{out.name}.partial")
    with writing(out):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            for path in (checkpoint / TOKENIZER_FOLDER).iterdir():
                content = path.read_bytes()
                if path.name == "tokenizer_config.json":  # Version 4 knows only the older name.
                    content = content.replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"')
                (partial / path.name).write_bytes(content)
            write_json(partial / "generation_config.json", _token_ids(state))
            stamp = {"step": state.step, "dtype": dtype, "checkpoint": identity(checkpoint)}
            write_stored(partial / EXPORT_STAMP, _STAMP_VERSION, stamp)
            yield partial
            commit_folder(partial, out, replace)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def is_export_of(checkpoint: Path, out: Path, dtype: str) -> bool:
    """The step alone does not say so: a job may have gone back and taken another way to it."""
    if not (checkpoint.exists() and (out / EXPORT_STAMP).is_file()):
        return False
    stamp = read_json(out / EXPORT_STAMP)
    return (stamp.get("checkpoint"), stamp.get("dtype")) == (identity(checkpoint), dtype)


def _write_weights(
    checkpoint: Path, state: State, folder: Path, dtype: torch.dtype, shard_bytes: int
) -> None:
    shapes = parameter_shapes(state.architecture)
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards: list[list[str]] = []
    for name, size in sizes.items():
        if not shards or sum(sizes[each] for each in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)

    files: dict[str, str] = {}
    adapted = Adapted(checkpoint, state) if state.lora else None

    def read(name: str) -> Tensor:
        return adapted.merged(name) if adapted else read_weight(checkpoint, name, shapes[name])

    for number, names in enumerate(shards, start=1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else "model.safetensors"
        )
        if state.lora or state.architecture.mup:  # Each is rounded once, after all changes.
            weights = {x: folded(x, read(x), state.architecture).to(dtype) for x in names}
        else:
            weights = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
            load_weights(checkpoint, None, weights)
        _check_finite(weights, checkpoint)
        weights = dict(each for name in names for each in _named(name, weights.pop(name), state))
        _save(weights, folder / file)
        files |= dict.fromkeys(weights, file)
        del weights
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / INDEX_FILE, index)


def _named(name: str, weight: Tensor, state: State) -> Iterator[tuple[str, Tensor]]:
    # Copies, as safetensors refuses tensors that share their memory.
    tensors = [each.clone() for each in weight] if weight.ndim == 3 else [weight]
    return zip(hf_tensor_names(name, state.architecture), tensors, strict=True)


def _save(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:  # As for a full disk.
        raise OSError(error) from None
    shutil.copymode(path.with_name(EXPORT_STAMP), path)  # safetensors ignores the umask.


def _check_finite(weights: dict[str, Tensor], checkpoint: Path) -> None:
    for name, weight in weights.items():
        if not all(bound.isfinite() for bound in weight.aminmax()):
            advice = "use bfloat16, or " if weight.dtype == torch.float16 else ""
            raise UserError(
                f"{name} of {checkpoint} is not finite in {weight.dtype}: "
                f"{advice}export an earlier checkpoint."
            )
