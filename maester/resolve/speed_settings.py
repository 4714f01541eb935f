"""Finds the features that cannot apply here. Those for speed alone are turned off with a
warning."""

from typing import Any

import torch

from maester.config import Config
from maester.config.settings import StepSettings
from maester.distributed.dims import ParallelDims
from maester.distributed.world import World
from maester.errors import UserError, suggest
from maester.hardware.abilities import abilities_of, abilities_of_kind
from maester.hardware.cards import Card
from maester.hardware.compilers import missing_compiler
from maester.hardware.device import (
    has_flash_attention,
    has_host_memory_only,
    has_symmetric_memory,
    is_nvidia_gpu,
    peer_access_of,
)
from maester.kernels import backends, liger
from maester.kernels.attention import FLASH_BACKENDS
from maester.models.decoder import Decoder
from maester.models.layers.base import modules_of
from maester.models.layers.linear import GroupedLinear
from maester.models.transforms.float8 import check_float8
from maester.models.transforms.kernels import blocks_without_flash, delta_rule_obstacle
from maester.parallel.activation_checkpointing import checkpointing_of, linear_layers
from maester.parallel.fsdp import needs_fsdp
from maester.parallel.pipeline.stages import check_pipeline
from maester.planning.portable_settings import portable_settings
from maester.resolve.backend import backend_settings
from maester.torch_compat import (
    FSDP_HAS_SYMMETRIC_MEMORY,
    FSDP_SHARDS_BYTES,
    Feature,
    require_private_apis,
)

_FORCED_RECOMPUTE = "per_op_sac_force_recompute_mm_shapes_by_fqns"
_NEED_A_GPU = {
    "enable_memory_snapshot": "only a GPU's allocator keeps a history",
    "vram_fraction": "there is no GPU. ram_limit_gb limits a CPU's memory",
}


def usable_settings(
    step: StepSettings,
    model: Decoder,
    dims: ParallelDims,
    card: Card | None,
    device: torch.device | None,
    kind: str,
) -> tuple[StepSettings, list[str]]:
    """Returns the step's settings without the features that cannot apply, and warnings of why.

    A login node knows no `device`, only its `kind`.
    """
    _refuse_unknown_backend(step, kind)
    step, warnings = backend_settings(portable_settings(step, model, dims, kind), model)
    _refuse_impossible(step, model, dims)
    tokens = step.seq_len / dims.cp
    if step.enable_float8:
        warnings += check_float8(step, model, tokens, card, device)
    reasons = _device_obstacles(device, step, model) if device else {}
    is_grouped = bool(modules_of(model, GroupedLinear))
    if why := _compiled_autograd_obstacle(step, model, dims):
        reasons["enable_compiled_autograd"] = why
    if dims.dp_shard * dims.cp == 1:
        reasons["enable_symmetric_memory"] = "FSDP2 has no ranks to shard the weights over"
    if step.enable_async_tensor_parallel and dims.tp > 1:
        reasons["enable_symmetric_memory"] = "async tensor parallelism needs another kind of it"
    wanted = {name: reason for name, reason in reasons.items() if getattr(step, name)}
    warnings += [f"{name} stays off: {why}." for name, why in wanted.items()]
    changes: dict[str, Any] = dict.fromkeys(wanted, False)
    if device is None:  # The rest depends on the device, so the job decides it at its start.
        if is_grouped and step.mixed_precision_param != "bfloat16":
            warnings.append("A GPU runs grouped matmuls one by one unless it computes in bfloat16.")
        return step.changed(**changes), warnings
    if model.architecture.norm_type == "fused_rmsnorm" and (why := liger.obstacle(device)):
        warnings.append(f"norm_type fused_rmsnorm runs as compiled_rmsnorm: {why}.")
    dtype = getattr(torch, step.mixed_precision_param)
    backend = step.attention_backend
    if why := backends.obstacle(backend, device, dtype):
        warnings.append(f'attention_backend is "auto" in place of "{backend}": {why}.')
        changes["attention_backend"] = "auto"
    elif backend == "auto" and not backends.obstacle("flash3", device, dtype):
        changes["attention_backend"] = "flash3"
    if _takes_flex(step.changed(**changes), model, dims, device) and (
        why := missing_compiler(device)
    ):
        changes["plain_kernels"] = [*step.plain_kernels, "attention"]
        warnings.append(f"Attention takes its plain form, which is slow: {why}.")
    plain = changes.get("plain_kernels", step.plain_kernels)
    could_be_fast = not has_host_memory_only(device) and "delta_rule" not in plain
    if could_be_fast and (why := delta_rule_obstacle(model, step, device)):
        changes["plain_kernels"] = [*plain, "delta_rule"]
        warnings.append(f"Gated DeltaNet takes its plain form, which is slow: {why}.")
    return step.changed(**changes), warnings


def _compiled_autograd_obstacle(
    step: StepSettings, model: Decoder, dims: ParallelDims
) -> str | None:
    if needs_fsdp(step, dims):
        return "it gives wrong gradients under FSDP2"
    if dims.pp > 1:
        return "a pipeline runs backward in pieces"
    if step.ac_mode == "auto":
        return 'it cannot trace the checkpointing of whole blocks, so it needs ac_mode = "none"'
    if "full" in checkpointing_of(step, len(model.blocks)):
        return "it cannot trace the checkpointing of whole blocks"
    if modules_of(model, GroupedLinear):
        return "it does not apply to grouped matmuls"
    return None


def symmetric_memory_obstacle(span: int, world: World) -> str | None:
    """Returns why some run of `span` neighbouring ranks has no symmetric memory, or None.

    All ranks call this together and get the same answer. `usable_settings` cannot decide it, as it
    runs on one rank and knows only that rank's device.
    """
    if span == 1:
        return None
    gpus = world.gather_on_rank0(peer_access_of(world.device))

    def first_obstacle() -> str | None:
        for first in range(0, world.size, span):
            if not has_symmetric_memory(gpus[first : first + span]):
                return (
                    f"the GPUs of ranks {first} to {first + span - 1} must be on one node, "
                    "be visible to all of those ranks, and have peer access to each other"
                )
        return None

    return world.from_rank0(first_obstacle)


def require_torch_support(
    step: StepSettings, model: Decoder, dims: ParallelDims, kind: str
) -> None:
    """Refuses settings that need a private API which this version of torch no longer has."""
    is_sharded = needs_fsdp(step, dims)
    plain = step.plain_kernels
    is_grouped = bool(modules_of(model, GroupedLinear))
    is_masked = _needs_masks(model)
    used: dict[Feature, bool] = {
        "sharded weights": is_sharded or dims.tp > 1,
        "FSDP2": is_sharded,
        "async tensor parallelism": step.enable_async_tensor_parallel and dims.tp > 1,
        "compile": step.compile,
        "compiled autograd": step.compile and step.enable_compiled_autograd,
        "compiled context parallelism": step.compile and dims.cp > 1,
        "float8": step.enable_float8,
        "flash attention over documents": kind == "cuda" and is_masked and "attention" not in plain,
        "the grouped matmul": is_grouped and "grouped_matmul" not in plain,
    }
    require_private_apis(*(feature for feature, is_used in used.items() if is_used))


def allocator_warnings(config: Config, device: torch.device) -> list[str]:
    """Warns of memory snapshots and memory caps that this device's allocator does not offer."""
    lacks = _NEED_A_GPU if has_host_memory_only(device) else {}
    if not (lacks or abilities_of(device).memory_cap):
        lacks = dict.fromkeys(_NEED_A_GPU, f"{device.type}'s allocator does not offer it")
    return [f"{name} stays off: {why}." for name, why in lacks.items() if getattr(config, name)]


def _needs_masks(model: Decoder) -> bool:
    """Says whether any attention is more than SDPA's causal one can do."""
    return model.masks_documents or model.has_sinks or any(each.window for each in model.blocks)


def _takes_flex(
    step: StepSettings, model: Decoder, dims: ParallelDims, device: torch.device
) -> bool:
    """Says whether any attention will run as FlexAttention, which needs a compiler."""
    is_windowed = any(0 < block.window < step.seq_len for block in model.blocks)
    is_fast = not has_host_memory_only(device) and "attention" not in step.plain_kernels
    if dims.cp > 1 or step.attention_backend == "flex":
        return is_fast
    has_flash = has_flash_attention(device, getattr(torch, step.mixed_precision_param))
    has_flash = has_flash and not blocks_without_flash(model)
    if model.masks_documents or model.has_sinks:
        return is_fast and not has_flash
    return is_fast and is_windowed and not (has_flash and step.attention_backend in FLASH_BACKENDS)


def _device_obstacles(device: torch.device, step: StepSettings, model: Decoder) -> dict[str, str]:
    """Maps each speed setting that cannot work on this device to the reason."""
    reasons = {}
    inductor = step.compile and step.compile_backend == "inductor"
    if inductor and (why := missing_compiler(device)):
        inductor = False
        reasons["compile"] = why
        reasons["enable_compiled_autograd"] = "it needs compile"
    if step.enable_liger and (why := liger.obstacle(device)):
        reasons["enable_liger"] = why
    if not (inductor and is_nvidia_gpu(device)):
        reasons["enable_async_tensor_parallel"] = "it needs NVIDIA GPUs, and compile with inductor"
    if not (is_nvidia_gpu(device) and FSDP_HAS_SYMMETRIC_MEMORY):
        reasons["enable_symmetric_memory"] = "it needs NVIDIA GPUs, and torch 2.13"
    is_masked = _needs_masks(model)
    if is_masked and not has_host_memory_only(device):
        reasons["enable_compiled_autograd"] = "it fails on FlexAttention"
    return reasons


def _refuse_unknown_backend(step: StepSettings, kind: str) -> None:
    """Accepts a device's own backend unseen, as a login node may lack the plug-in that has it."""
    if not step.compile or step.compile_backend == abilities_of_kind(kind).compile_backend:
        return
    if step.compile_backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise UserError(
            f"compile_backend {step.compile_backend!r} is unknown."
            f"{suggest(step.compile_backend, known)}"
        )


def _refuse_impossible(step: StepSettings, model: Decoder, dims: ParallelDims) -> None:
    check_pipeline(model, step)
    if step.mixed_precision_reduce == "float16" and step.mixed_precision_param != "float16":
        raise UserError(
            'mixed_precision_reduce = "float16" needs the loss scaling of '
            'mixed_precision_param = "float16". Use "bfloat16" or "float32".'
        )
    default = StepSettings.model_fields[_FORCED_RECOMPUTE].default
    for name in set(getattr(step, _FORCED_RECOMPUTE)) - set(default):
        if not linear_layers(model, name):
            raise UserError(
                f"{_FORCED_RECOMPUTE}: no linear layer has {name!r} in its name. They are named "
                "like attention.q_proj and feed_forward.up_proj."
            )
    if model.is_quantized and needs_fsdp(step, dims) and not FSDP_SHARDS_BYTES:
        raise UserError(
            f"load_in_4bit on several ranks needs torch 2.13, whose FSDP2 can shard bytes. "
            f"This is {torch.__version__}: use one rank, or set it to false."
        )
