"""A checkpoint as a Hugging Face folder: in one process, one shard at a time."""

import glob
import math
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from maester.checkpoint.manifest import identity
from maester.checkpoint.state import State, StoredWeights, read_state, stored_tokenizer
from maester.config.architecture import Architecture
from maester.data.tokenizer.auto import is_same_in
from maester.data.tokenizer.files import Files, write_files
from maester.errors import UserError
from maester.files import commit_folder, is_vacant, read_json, write_json, write_stored, writing
from maester.hf.generation import GENERATION_FILE, token_ids, version_stamp
from maester.hf.speech import PREFIX, WEIGHTS_FILE, write_speech
from maester.hf.weights import INDEX_FILE
from maester.job.folder import EXPORT_STAMP
from maester.models.decoder import Decoder
from maester.models.hf_format import (
    architecture_to_hf,
    check_export,
    folded,
    hf_groups,
    hf_tensor_names,
)
from maester.models.layers.base import Declared, buffer_specs, declared, parameter_specs
from maester.models.layers.parameters import ParameterSpec
from maester.models.registry import family_of

SHARD_BYTES = 4 * 10**9
_STAMP_VERSION = 1


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    dtype: str,
    shard_bytes: int = SHARD_BYTES,
    replace: bool = False,
    earlier: Sequence[Path] = (),
) -> None:
    """Takes verified checkpoints. The weights are the mean of its own and the `earlier` ones'.
    With `replace`, an old `out` goes once the new is complete."""
    state = read_state(checkpoint)
    check_export(model := state.model.build(), dtype)
    config = architecture_to_hf(state.architecture)
    config |= token_ids(state) | version_stamp()
    config |= {
        "max_position_embeddings": state.architecture.context_length(state.seq_len),
        "pad_token_id": None,  # Else Gemma assumes id 0, and would never train that embedding.
        "dtype": dtype,
        "torch_dtype": dtype,  # transformers 4's name.
    }
    with new_export(checkpoint, state, out, dtype, replace) as folder:
        write_json(folder / "config.json", config)
        if earlier:
            steps = [read_state(each).step for each in [*earlier, checkpoint]]
            stamp = {"step": state.step, "dtype": dtype, "averaged_steps": steps}
            write_stored(folder / EXPORT_STAMP, _STAMP_VERSION, stamp)
        _write_weights([*earlier, checkpoint], model, folder, getattr(torch, dtype), shard_bytes)
        write_input_adapter([*earlier, checkpoint], state, folder)


@contextmanager
def new_export(
    checkpoint: Path, state: State, out: Path, dtype: str, replace: bool
) -> Iterator[Path]:
    """It has the tokenizer, and becomes `out` when the block ends."""
    if not (replace or is_vacant(out)):
        raise UserError(f"{out} exists and is not an empty folder. Give a new one.")
    out = out.resolve()
    # The name is its own, as another export may be writing for the same folder.
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    if replace:  # The job's lock keeps others out, so these are what a kill has left.
        _remove_partial_exports(out)
    with writing(out):
        try:
            partial.mkdir(parents=True)
            write_files(stored_tokenizer(checkpoint, state).exported(), partial)
            generation = state.generation | token_ids(state) | version_stamp()
            write_json(partial / GENERATION_FILE, generation)
            stamp = {"step": state.step, "dtype": dtype, "checkpoint": identity(checkpoint)}
            write_stored(partial / EXPORT_STAMP, _STAMP_VERSION, stamp)
            yield partial
            commit_folder(partial, out, replace)
        except OSError:
            if replace or is_vacant(out):
                raise
            raise UserError(
                f"Another export has written {out} meanwhile. Give a new folder."
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    _remove_partial_exports(out)


def _remove_partial_exports(out: Path) -> None:
    for each in out.parent.glob(f".{glob.escape(out.name)}.{'?' * 8}.partial"):
        shutil.rmtree(each, ignore_errors=True)


def is_export_of(checkpoint: Path, out: Path, dtype: str) -> bool:
    """The step alone does not say so: a job may have gone back and taken another way to it."""
    if not (checkpoint.exists() and (out / EXPORT_STAMP).is_file()):
        return False
    stamp = read_json(out / EXPORT_STAMP)
    return (stamp.get("checkpoint"), stamp.get("dtype")) == (identity(checkpoint), dtype)


def _write_weights(
    checkpoints: list[Path], model: Decoder, folder: Path, dtype: torch.dtype, shard_bytes: int
) -> None:
    sources, buffers = declared(model), buffer_specs(model)
    specs, stored = parameter_specs(model) | buffers, list(map(StoredWeights, checkpoints))
    is_transformed = any(each.is_added or each.multiplier != 1 for each in specs.values())
    kinds = {name: torch.float32 if name in buffers else dtype for name in specs}
    sizes = {k: math.prod(v.shape) * kinds[k].itemsize for k, v in specs.items() if not v.is_added}
    shards: list[list[str]] = []
    for group in hf_groups(specs):
        if not shards or sum(sizes[each] for each in shards[-1] + group) > shard_bytes:
            shards.append([])
        shards[-1] += group

    def mean(name: str) -> Tensor:
        """With adapters merged first: the mean of their products is no product of their means."""
        values = (
            read_plain(x, name, sources[name])
            if name in sources
            else x.read(name, specs[name].shape)
            for x in stored
        )
        return reduce(Tensor.add_, values).div_(len(stored))

    files: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else "model.safetensors"
        )
        if is_transformed or stored[1:]:  # Each is rounded once, after all changes.
            weights = {x: mean(x).to(kinds[x]) for x in names}
        else:
            weights = {name: torch.empty(specs[name].shape, dtype=kinds[name]) for name in names}
            stored[0].load(weights)
        check_finite(weights, checkpoints[-1])
        weights = dict(_named(weights, {name: specs[name] for name in names}))
        save_weights(weights, folder / file)
        files |= dict.fromkeys(weights, file)
        del weights
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / INDEX_FILE, index)


def write_input_adapter(checkpoints: list[Path], state: State, folder: Path) -> None:
    """Writes a speech model's adapter and settings. The adapter is small, and stays in float32."""
    if not state.speech:
        return
    stored, weights = list(map(StoredWeights, checkpoints)), {}
    for name, spec in parameter_specs(state.model.build()).items():
        if name.startswith(PREFIX):
            values = torch.stack([each.read(name, spec.shape) for each in stored])
            weights[name.removeprefix(PREFIX)] = values.mean(0)
    check_finite(weights, checkpoints[-1])
    save_weights(weights, folder / WEIGHTS_FILE)
    write_speech(state.speech, state.speech_checksums, folder)


def read_plain(stored: StoredWeights, name: str, source: Declared) -> Tensor:
    """That parameter in float32, as a model without transforms would need it."""

    def read(key: str) -> Tensor:
        like = source.layer.get_parameter(key)
        return stored.read(name.removesuffix(source.key) + key, like.shape, like.dtype)

    return folded(source.layer.to_plain(source.key, read), source.spec)


def _named(
    weights: dict[str, Tensor], specs: dict[str, ParameterSpec]
) -> Iterator[tuple[str, Tensor]]:
    """It takes them out of `weights`."""
    for first, *others in hf_groups(specs):
        weight, names = weights.pop(first), hf_tensor_names(specs[first])
        weight = torch.cat([weight, *map(weights.pop, others)], -2) if others else weight
        weight = weight.contiguous()
        # Copies, as safetensors refuses tensors that share their memory.
        tensors = [each.clone() for each in weight] if "{}" in specs[first].hf_name else [weight]
        yield from zip(names, tensors, strict=True)


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:  # As for a full disk.
        raise OSError(error) from None
    shutil.copymode(path.with_name(EXPORT_STAMP), path)  # safetensors ignores the umask.


def check_finite(weights: dict[str, Tensor], checkpoint: Path) -> None:
    for name, weight in weights.items():
        if not all(bound.isfinite() for bound in weight.aminmax()):
            advice = "use bfloat16, or " if weight.dtype == torch.float16 else ""
            raise UserError(
                f"{name} of {checkpoint} is not finite in {weight.dtype}: "
                f"{advice}export an earlier checkpoint."
            )


def tokenizer_warnings(model: Architecture, files: Callable[[], Files]) -> list[str]:
    """If transformers would not take the export's tokenizer as it is."""
    hf = family_of(model.model_name).hf
    if not (hf and hf.forced_tokenizer) or is_same_in(hf.model_types[0], files()):
        return []
    return [
        f"transformers 5 opens the tokenizer of a {model.model_name} model as a "
        f"{hf.forced_tokenizer}, which splits text otherwise than this job. Load the export's with "
        "PreTrainedTokenizerFast, not AutoTokenizer."
    ]
