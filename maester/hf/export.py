"""Exporting a checkpoint as a Hugging Face folder, in one process and one shard at a time."""

import glob
import json
import math
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from maester.checkpoint.manifest import identity
from maester.checkpoint.state import State, StoredWeights, read_state, stored_tokenizer
from maester.config.architecture import BACKEND, Architecture
from maester.data.tokenizer.auto import is_same_in
from maester.data.tokenizer.files import TEMPLATE_FILE, Files, write_files
from maester.errors import UserError
from maester.files import commit_folder, is_vacant, read_json, write_json, write_stored, writing
from maester.hf.config import export_config
from maester.hf.conversions import groups_to_export
from maester.hf.files import INDEX_FILE, SINGLE_FILE, in_shards, save_tensors
from maester.hf.generation import GENERATION_FILE, token_ids, version_stamp
from maester.hf.layout import EMBEDDING, Group, Naming
from maester.hf.source import PROCESSOR_TEMPLATE, Remainder
from maester.hf.speech import PREFIX, WEIGHTS_FILE, write_speech
from maester.job.folder import EXPORT_STAMP
from maester.models.backend.decoder import BackendDecoder
from maester.models.decoder import Decoder
from maester.models.hf_format import check_export, fold_multiplier
from maester.models.layers.base import Declared, buffer_specs, declared, parameter_specs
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
    remainder = Remainder.in_checkpoint(checkpoint)
    config = export_config(state, remainder, dtype)
    with new_export(checkpoint, state, out, dtype, replace) as folder:
        write_json(folder / "config.json", config)
        if earlier:
            steps = [read_state(each).step for each in checkpoints]
            stamp = {"step": state.step, "dtype": dtype, "averaged_steps": steps}
            write_stored(folder / EXPORT_STAMP, _STAMP_VERSION, stamp)
        _write_weights(checkpoints, model, remainder, folder, getattr(torch, dtype), shard_bytes)
        _copy_files(remainder, folder)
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
    checkpoints: list[Path],
    model: Decoder,
    remainder: Remainder,
    folder: Path,
    dtype: torch.dtype,
    shard_bytes: int,
) -> None:
    """Writes the mean of the checkpoints' weights, with only one file's in memory at a time.

    They get the names that the source gave them, and its other tensors follow as they were.
    """
    stored = list(map(StoredWeights, checkpoints))
    sources, buffers = declared(model), buffer_specs(model)
    specs = parameter_specs(model) | buffers
    source = remainder.source
    naming = source.naming
    if model.output and not naming.prefix:  # transformers 4 would not load a head beside those.
        naming = Naming(experts=naming.experts)
    groups = (
        groups_to_export(model, source)
        if isinstance(model, BackendDecoder)
        else naming.groups(specs)
    )
    tied_keys = source.tied_keys if model.output is None else ()
    wide = set(source.float32_keys)
    dtypes = {
        name: torch.float32 if name in buffers or group.keys[0] in wide else dtype
        for group in groups
        for name in group.specs
    }
    whole_numbers = {k: x.dtype for k, x in model.named_buffers() if not x.is_floating_point()}
    dtypes |= whole_numbers
    is_transformed = any(spec.is_added or spec.multiplier != 1 for spec in specs.values())

    def read(weights: StoredWeights, name: str) -> Tensor:
        if name in sources:
            return read_plain(weights, name, sources[name])
        return weights.read(name, specs[name].shape)

    def mean(name: str) -> Tensor:
        """LoRA is merged first, as the mean of its products is not the product of its means."""
        if name in whole_numbers:  # Training does not change those.
            return stored[-1].read(name, specs[name].shape, dtypes[name])
        return reduce(Tensor.add_, (read(each, name) for each in stored)).div_(len(stored))

    def tensors_of(groups: list[Group]) -> dict[str, Tensor]:
        names = [name for group in groups for name in group.specs]
        if is_transformed or len(stored) > 1:  # Each weight is rounded once, after all changes.
            weights = {name: mean(name).to(dtypes[name]) for name in names}
        else:
            weights = {name: torch.empty(specs[name].shape, dtype=dtypes[name]) for name in names}
            stored[0].load(weights)
        check_finite(weights, checkpoints[-1])
        tensors = {key: x for group in groups for key, x in group.pop_tensors(weights).items()}
        for group in groups:  # A buffer is narrow again if the source's was, and no bit is lost.
            is_buffer = group.specs.keys() <= buffers.keys() - whole_numbers.keys()
            if source.config and is_buffer and group.key not in wide:
                narrow = tensors[group.key].to(dtype)
                if torch.equal(narrow.float(), tensors[group.key]):
                    tensors[group.key] = narrow
        if tied_keys and (table := tensors.pop(naming.key(EMBEDDING), None)) is not None:
            tensors |= {key: table.clone() if n else table for n, key in enumerate(tied_keys)}
        return tensors

    sizes: dict[Group | str, int] = {
        group: sum(math.prod(x.shape) * dtypes[name].itemsize for name, x in group.specs.items())
        for group in groups
    }
    sizes |= {key: each.nbytes for key, each in remainder.tensors.items()}
    shards = in_shards(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, shard in enumerate(shards, start=1):
        file = SINGLE_FILE
        if len(shards) > 1:
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = tensors_of([each for each in shard if isinstance(each, Group)])
        tensors |= {key: remainder.tensors[key].read() for key in shard if isinstance(key, str)}
        save_weights(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(each.nbytes for each in tensors.values())
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(folder / INDEX_FILE, index)


def _copy_files(remainder: Remainder, folder: Path) -> None:
    """Copies the source's other files. Its processor's chat template gives way to the job's."""
    for path in remainder.files:
        if path.name != PROCESSOR_TEMPLATE or not (folder / TEMPLATE_FILE).exists():
            shutil.copyfile(path, folder / path.name)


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


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    save_tensors(weights, path, like=path.with_name(EXPORT_STAMP))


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
    if model.model_name == BACKEND:
        model_type = json.loads(model.config)["model_type"]
        if is_same_in(model_type, files()):
            return []
        return [
            f"transformers 5 opens the tokenizer of a {model_type} model with a class that splits "
            "text otherwise than this job. Load the export's with PreTrainedTokenizerFast."
        ]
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
