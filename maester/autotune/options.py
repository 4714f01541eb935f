"""What is worth trying for a job on a device. But for float8, none of it changes the run."""

from importlib.util import find_spec
from typing import Any

import torch

from maester.config.settings import AttentionBackend
from maester.kernels import backends, liger
from maester.parallel.layouts import other_chunks
from maester.parallel.microbatches import microbatch_sizes
from maester.parallel.model import loss_chunk
from maester.planning.estimate import Estimate

Change = dict[str, Any]
FLOAT8: Change = {"enable_float8": True}
FRUGAL: Change = {
    "train_batch_size": 1,
    "ac_mode": "full",
    "fsdp_reshard_after_forward": "default",
    "gradient_accumulation_sync_each_step": True,
}


def changes_to_try(estimate: Estimate, device: torch.device) -> list[Change]:
    """Those that promise most come first. Each is tried on top of the best so far."""
    step, dims, is_cpu = estimate.step, estimate.dims, estimate.machine.is_cpu
    own, dtype = step.microbatch_size, getattr(torch, step.mixed_precision_param)
    sizes = microbatch_sizes(step, dims)
    larger, smaller = [n for n in sizes if n > own], [n for n in sizes if n < own]
    vocab, has_teacher = estimate.model.architecture.vocab_size, estimate.teacher is not None
    chunk = min(loss_chunk(step, dims, vocab, is_cpu, has_teacher), int(estimate.tokens))
    chunks = [max(1, chunk // 2), *[2 * chunk] * (chunk < estimate.tokens)]
    kernels: tuple[AttentionBackend, ...] = ("flash3", "cudnn", "flash", "flex")
    values: dict[str, list[Any]] = {
        "ac_mode": ["auto", "none", "selective"],
        "fsdp_reshard_after_forward": ["auto", "never", "default"] * (estimate.sharers > 1),
        "train_batch_size": [*larger[:3], *smaller[-1:]],
        "attention_backend": [x for x in kernels if not backends.obstacle(x, device, dtype)],
        "gradient_accumulation_sync_each_step": [False, True] * estimate.has_fsdp,
        **other_chunks(step, is_cpu),
        "enable_liger": [False, True] * (not liger.obstacle(device)),
        "loss_chunk_tokens": chunks * step.enable_cut_cross_entropy,
    }
    has_float8 = estimate.machine.card.has_float8 and find_spec("torchao") and not is_cpu
    changes = [{name: value} for name, choices in values.items() for value in choices]
    return changes + [FLOAT8] * bool(has_float8 and not step.enable_float8)


def work_of(estimate: Estimate) -> str:
    """Equal for settings that come to the same step, as "auto" and what it chooses do."""
    step, changes = estimate.step, {"ac_mode": "none", "ac_level": 0, "gathered_units": 0}
    if step.fsdp_reshard_after_forward != "always":
        changes["fsdp_reshard_after_forward"] = "default"
    if estimate.microbatches == 1:
        changes["gradient_accumulation_sync_each_step"] = False
    return repr((step.changed(**changes), estimate.checkpointing, estimate.gathered_units))
