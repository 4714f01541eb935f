"""The changes of settings that are worth timing. Only float8 changes the run's results."""

from importlib.util import find_spec
from typing import Any

import torch

from maester.config.settings import AttentionBackend
from maester.hardware.cards import has_mxfp8
from maester.hardware.device import is_nvidia_gpu
from maester.kernels import backends, liger
from maester.parallel.layouts import other_expert_chunks
from maester.parallel.microbatches import microbatch_sizes
from maester.parallel.model import loss_chunk
from maester.planning.estimate import Estimate

Change = dict[str, Any]
FLOAT8: Change = {"enable_float8": True}
MXFP8: Change = FLOAT8 | {"float8_recipe": "mxfp8"}
# The search starts from these settings if the config's own run out of memory.
FRUGAL: Change = {
    "train_batch_size": 1,
    "ac_mode": "full",
    "fsdp_reshard_after_forward": "default",
    "gradient_accumulation_sync_each_step": True,
}


def changes_to_try(estimate: Estimate, device: torch.device) -> list[Change]:
    """Returns the changes that apply to this job and device, the most promising first."""
    step, is_cpu = estimate.step, estimate.machine.is_cpu
    choices: dict[str, list[Any]] = {"ac_mode": ["auto", "none", "selective"]}
    if estimate.fsdp_ranks > 1:
        choices["fsdp_reshard_after_forward"] = ["auto", "never", "default"]
    choices["train_batch_size"] = _nearby_microbatch_sizes(estimate)
    choices["attention_backend"] = _usable_attention_backends(estimate, device)
    if estimate.has_fsdp:
        choices["gradient_accumulation_sync_each_step"] = [False, True]
    is_in_a_node = estimate.dims.spans["shard"] <= estimate.machine.node_size
    if estimate.fsdp_ranks > 1 and is_in_a_node and is_nvidia_gpu(device):
        choices["enable_symmetric_memory"] = [False, True]
    choices |= other_expert_chunks(step, is_cpu)
    if not liger.obstacle(device):
        choices["enable_liger"] = [False, True]
    if step.enable_cut_cross_entropy:
        choices["loss_chunk_tokens"] = _nearby_loss_chunks(estimate)

    changes = [{name: value} for name, values in choices.items() for value in values]
    has_float8 = estimate.machine.card.has_float8 and find_spec("torchao") and not is_cpu
    if has_float8 and not step.enable_float8:
        changes.append(FLOAT8)
    if has_float8 and has_mxfp8(estimate.machine.card):
        changes.append(MXFP8)
    return changes


def _nearby_microbatch_sizes(estimate: Estimate) -> list[int]:
    """Returns the next three larger sizes that keep the global batch, and the next smaller one."""
    sizes = microbatch_sizes(estimate.step, estimate.dims)
    larger = [size for size in sizes if size > estimate.step.microbatch_size]
    smaller = [size for size in sizes if size < estimate.step.microbatch_size]
    return [*larger[:3], *smaller[-1:]]


def _usable_attention_backends(estimate: Estimate, device: torch.device) -> list[AttentionBackend]:
    dtype = getattr(torch, estimate.step.mixed_precision_param)
    names: tuple[AttentionBackend, ...] = ("flash4", "flash3", "cudnn", "flash", "flex")
    return [name for name in names if not backends.obstacle(name, device, dtype)]


def _nearby_loss_chunks(estimate: Estimate) -> list[int]:
    """Returns half of the present chunk, and twice it unless it takes a whole microbatch."""
    vocab_size = estimate.model.architecture.vocab_size
    has_teacher = estimate.has_teacher_logits
    chunk = loss_chunk(
        estimate.step, estimate.dims, vocab_size, estimate.machine.is_cpu, has_teacher
    )
    chunk = min(chunk, int(estimate.tokens))
    half = max(1, chunk // 2)
    return [half, 2 * chunk] if chunk < estimate.tokens else [half]


def work_of(estimate: Estimate) -> str:
    """Returns a key that is equal for settings that give the same step.

    For example, "auto" has the same key as the value that it chooses.
    """
    step = estimate.step
    changes: Change = {"ac_mode": "none", "ac_level": 0, "gathered_units": 0}
    if step.fsdp_reshard_after_forward != "always":
        changes["fsdp_reshard_after_forward"] = "default"
    if estimate.microbatches == 1:
        changes["gradient_accumulation_sync_each_step"] = False
    return repr((step.changed(**changes), estimate.checkpointing, estimate.gathered_units))
