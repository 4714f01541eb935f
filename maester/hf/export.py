"""Exporting a checkpoint as a Hugging Face folder, in one process and one shard at a time."""

import glob
import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    fold_multiplier,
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
    """Writes the checkpoint's model and tokenizer to `out`. The caller has verified it.

    With `earlier` checkpoints, the weights are the mean of them all. With `replace`, an old `out`
    is removed once the new one is complete.
    """
    state = read_state(checkpoint)
    model = state.model.build()
    check_export(model, dtype)
    checkpoints = [*earlier, checkpoint]
    config = architecture_to_hf(state.architecture)
    config |= token_ids(state) | version_stamp()
    config |= {
        "max_position_embeddings": state.architecture.context_length(state.seq_len),
        "pad_token_id": None,  # Else Gemma assumes id 0, and would never train that embedding.
        "dtype": dtype,
        "torch_dtype": dtype,  # This is transformers 4's name for it.
    }
    with new_export(checkpoint, state, out, dtype, replace) as folder:
        write_json(folder / "config.json", config)
        if earlier:
            steps = [read_state(each).step for each in checkpoints]
            stamp = {"step": state.step, "dtype": dtype, "averaged_steps": steps}
            write_stored(folder / EXPORT_STAMP, _STAMP_VERSION, stamp)
        _write_weights(checkpoints, model, folder, getattr(torch, dtype), shard_bytes)
        write_input_adapter(checkpoints, state, folder)


@contextmanager
def new_export(
    checkpoint: Path, state: State, out: Path, dtype: str, replace: bool
) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `out` when the block ends without an error.

    The folder already has the tokenizer, the generation settings and the export's stamp.
    """
    if not (replace or is_vacant(out)):
        raise UserError(f"{out} exists and is not an empty folder. Give a new one.")
    out = out.resolve()
    # The name is unique, as another export may be writing for the same folder.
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
    """Says whether `out` is this very checkpoint's export in that precision.

    The step alone would not tell, as a job may have gone back and taken another way to it.
    """
    if not (checkpoint.exists() and (out / EXPORT_STAMP).is_file()):
        return False
    stamp = read_json(out / EXPORT_STAMP)
    return (stamp.get("checkpoint"), stamp.get("dtype")) == (identity(checkpoint), dtype)


def _write_weights(
    checkpoints: list[Path], model: Decoder, folder: Path, dtype: torch.dtype, shard_bytes: int
) -> None:
    """Writes the mean of the checkpoints' weights, with only one file's in memory at a time."""
    stored = list(map(StoredWeights, checkpoints))
    sources, buffers = declared(model), buffer_specs(model)
    specs = parameter_specs(model) | buffers
    dtypes = {name: torch.float32 if name in buffers else dtype for name in specs}
    sizes = {
        name: math.prod(spec.shape) * dtypes[name].itemsize
        for name, spec in specs.items()
        if not spec.is_added
    }
    is_transformed = any(spec.is_added or spec.multiplier != 1 for spec in specs.values())

    def read(weights: StoredWeights, name: str) -> Tensor:
        if name in sources:
            return read_plain(weights, name, sources[name])
        return weights.read(name, specs[name].shape)

    def mean(name: str) -> Tensor:
        """LoRA is merged first, as the mean of its products is not the product of its means."""
        return reduce(Tensor.add_, (read(each, name) for each in stored)).div_(len(stored))

    shards = _shards(hf_groups(specs), sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = "model.safetensors"
        if len(shards) > 1:
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        if is_transformed or len(stored) > 1:  # Each weight is rounded once, after all changes.
            weights = {name: mean(name).to(dtypes[name]) for name in names}
        else:
            weights = {name: torch.empty(specs[name].shape, dtype=dtypes[name]) for name in names}
            stored[0].load(weights)
        check_finite(weights, checkpoints[-1])
        weights = dict(_pop_as_hf_tensors(weights, {name: specs[name] for name in names}))
        save_weights(weights, folder / file)
        weight_map |= dict.fromkeys(weights, file)
        del weights
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / INDEX_FILE, index)


def _shards(
    groups: Iterable[list[str]], sizes: dict[str, int], shard_bytes: int
) -> list[list[str]]:
    """Returns the names for each file. A group becomes one tensor, so it stays together."""
    shards: list[list[str]] = []
    for group in groups:
        if not shards or sum(sizes[name] for name in shards[-1] + group) > shard_bytes:
            shards.append([])
        shards[-1] += group
    return shards


def write_input_adapter(checkpoints: list[Path], state: State, folder: Path) -> None:
    """Writes a speech model's adapter and settings. The adapter is small, and stays in float32."""
    if not state.speech:
        return
    stored = list(map(StoredWeights, checkpoints))
    weights = {}
    for name, spec in parameter_specs(state.model.build()).items():
        if name.startswith(PREFIX):
            values = torch.stack([each.read(name, spec.shape) for each in stored])
            weights[name.removeprefix(PREFIX)] = values.mean(0)
    check_finite(weights, checkpoints[-1])
    save_weights(weights, folder / WEIGHTS_FILE)
    write_speech(state.speech, state.speech_checksums, folder)


def read_plain(stored: StoredWeights, name: str, source: Declared) -> Tensor:
    """Reads a parameter in float32, with LoRA, quantization and multipliers folded into it."""

    def read(key: str) -> Tensor:
        like = source.layer.get_parameter(key)
        return stored.read(name.removesuffix(source.key) + key, like.shape, like.dtype)

    return fold_multiplier(source.layer.to_plain(source.key, read), source.spec)


def _pop_as_hf_tensors(
    weights: dict[str, Tensor], specs: dict[str, ParameterSpec]
) -> Iterator[tuple[str, Tensor]]:
    """Yields transformers' names and tensors, and empties `weights` as it goes to save memory.

    It joins the projections that transformers has fused, and splits experts that it has one by one.
    """
    for first, *others in hf_groups(specs):
        weight = weights.pop(first)
        if others:
            weight = torch.cat([weight, *map(weights.pop, others)], -2)
        weight = weight.contiguous()
        is_by_expert = "{}" in specs[first].hf_name
        # The experts are copied, as safetensors refuses tensors that share their memory.
        tensors = [expert.clone() for expert in weight] if is_by_expert else [weight]
        yield from zip(hf_tensor_names(specs[first]), tensors, strict=True)


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path, metadata={"format": "pt"})
    except SafetensorError as error:  # It also reports a full disk this way.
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
    """Warns if transformers would not take the export's tokenizer as it is."""
    hf = family_of(model.model_name).hf
    if not (hf and hf.forced_tokenizer):
        return []
    if is_same_in(model.hf_model_type or hf.model_types[0], files()):
        return []
    return [
        f"transformers 5 opens the tokenizer of a {model.model_name} model as a "
        f"{hf.forced_tokenizer}, which splits text otherwise than this job. Load the export's with "
        "PreTrainedTokenizerFast, not AutoTokenizer."
    ]
