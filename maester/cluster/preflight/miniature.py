"""A miniature of a job: its layout, kernels and optimizers, on a model that any device can hold."""

import json
import math
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.architecture import BACKEND, Architecture
from maester.config.settings import (
    DatasetSettings,
    LossSettings,
    OptimizerGroup,
    OptimizerSettings,
    ParallelSettings,
    StepSettings,
)
from maester.config.tuning import DistillationSettings, LoraSettings
from maester.data.toy import train_tokenizer
from maester.distributed.dims import ParallelDims
from maester.distributed.world import World
from maester.errors import UserError
from maester.models.backend.family import architecture_from_config
from maester.models.backend.tiny import tiny_copy
from maester.models.registry import CUSTOM, family_of, settings_of
from maester.models.spec import ModelSpec
from maester.parallel.layouts import check_layout, dims_used_by
from maester.parallel.pipeline.schedules import usable_microbatches
from maester.planning.estimate import Estimate
from maester.resolve.frozen_model import FrozenModelSpec, find_frozen_model
from maester.resolve.run import resolve_on_all_ranks
from maester.resolve.spec import RunSpec
from maester.resolve.start import Start

_WIDTH = 256
_VOCABULARY = 1024
_EXPERTS = 8
_TOKENS_PER_RANK = 384
"""FlexAttention's blocks have 128 tokens, so three of them can be full, cut and empty."""
_BLOCKS_PER_RANK = 2
_NEVER_REACHED = 1e9
_TEXT = "A miniature job needs a tokenizer and a file to open, but trains on random tokens. " * 4


@dataclass(frozen=True)
class Miniature:
    config: Config
    teacher: ModelSpec | None
    distillation: DistillationSettings | None
    ac_level: int
    gathered_units: int
    """This and `ac_level` are what the job's "auto" settings chose, scaled to the few blocks."""

    def changed(self, **settings: Any) -> "Miniature":
        return replace(self, config=self.config.changed(**settings))

    def resolve(self, world: World) -> RunSpec:
        """Checks the miniature as any job is checked. All ranks must call this together."""
        # Each has a job folder of its own, so that none resumes from another's checkpoint.
        spec = resolve_on_all_ranks(self.config.changed(job_name=uuid.uuid4().hex), world).current
        return replace(
            spec,
            step=spec.step.changed(ac_level=self.ac_level, gathered_units=self.gathered_units),
            frozen=FrozenModelSpec(self.teacher, Start()) if self.teacher else None,
            config=spec.config.changed(distillation=self.distillation),
        )


def write_inputs(folder: Path) -> None:
    """Writes the tokenizer and the data that every miniature in that folder names."""
    train_tokenizer([_TEXT], 300, folder / "tokenizer")
    (folder / "text.txt").write_text(_TEXT)


def miniature_of(config: Config, model: ModelSpec, job: Estimate, folder: Path) -> Miniature:
    """Shrinks a job whose `job.step` has nothing left to decide. Its files go in `folder`."""
    step, dims = job.step, job.dims
    seq_len = _seq_len(step, dims)
    architecture = _shrunk(model.architecture, dims, step.seq_len, seq_len)
    lora = _shrunk_lora(model.lora, architecture.vocab_size) if model.lora else None
    sequences = min(2, step.microbatch_size)
    microbatches = min(2, job.microbatches)
    ac_option = step.selective_ac_option
    settings: dict[str, Any] = {
        **dict(step.part(ParallelSettings)),
        **dict(step.part(LossSettings)),
        **settings_of(architecture),
        "flavor": CUSTOM,
        "plugins": config.plugins,
        "device": config.device,
        "dump_dir": str(folder),
        "tokenizer_name": str(folder / "tokenizer"),
        "dataset": DatasetSettings(data_dirs=[str(folder / "text.txt")], num_data_workers=0),
        "seq_len": seq_len,
        "document_masking": config.masks_documents,
        "train_batch_size": sequences,
        "gradient_accumulation_steps": usable_microbatches(
            step.pipeline_schedule, dims.pp, microbatches
        ),
        "data_parallel_shard_degree": -1,
        "loss_chunk_tokens": max(1, seq_len // dims.cp // 2),
        "selective_ac_option": ac_option if ac_option in ("op", "1") else "2",
        "max_grad_norm": step.max_grad_norm,
        "qk_clip_threshold": _NEVER_REACHED if step.qk_clip_threshold else step.qk_clip_threshold,
        "lora": lora,
        "optimizer_groups": _fitting_groups(job.optimizer_groups, ModelSpec(architecture, lora)),
        "scheduler": "constant",
        "checkpoint_async": config.checkpoint_async,
        "init_timeout_seconds": config.init_timeout_seconds,
        "slow_timeout_seconds": config.slow_timeout_seconds,
    }
    teacher = None
    if found := find_frozen_model(config):
        teacher_dims = dims_used_by(dims, found.model.build())
        sizes = _shrunk(found.model.architecture, teacher_dims, step.seq_len, seq_len)
        teacher = replace(found.model, architecture=sizes, lora=None, speech=None)
    return Miniature(
        config=Config.model_construct(**settings),
        teacher=teacher,
        distillation=config.distillation,
        ac_level=_scaled_count(step.ac_level, job.layers),
        gathered_units=_scaled_count(step.gathered_units, job.layers),
    )


def _seq_len(step: StepSettings, dims: ParallelDims) -> int:
    multiple = math.lcm(32 * dims.cp, dims.cp * dims.tp)
    return min(step.seq_len, _round_up(_TOKENS_PER_RANK * dims.cp, multiple))


def _scaled_count(count: int, blocks: int) -> int:
    """Scales a count of the job's blocks. None, some and all of them stay none, some and all."""
    rounds, rest = divmod(count, blocks)
    return rounds * _BLOCKS_PER_RANK + (rest > 0)


def _shrunk(model: Architecture, dims: ParallelDims, job_len: int, seq_len: int) -> Architecture:
    """Returns a small architecture that keeps the width of a head, and a block of each kind."""
    if model.model_name == BACKEND:
        tiny, _ = tiny_copy(json.loads(model.config))
        return architecture_from_config(tiny).changed(vocab_size=_VOCABULARY)
    ffn_dim = _round_up(_WIDTH, 16 * dims.tp)
    sizes: dict[str, Any] = {
        "dim": _WIDTH,
        "n_layers": _BLOCKS_PER_RANK * dims.pp,
        "ffn_dim": min(model.ffn_dim, ffn_dim),
        "dense_ffn_dim": min(model.dense_ffn_dim, 2 * ffn_dim),
        "vocab_size": _round_up(_VOCABULARY, dims.tp),
        "n_dense_layers": min(model.n_dense_layers, 1),
    }
    family = family_of(model.model_name)
    if "sliding_window_pattern" in family.own_sizes:
        sizes["sliding_window_pattern"] = min(model.sliding_window_pattern, 2)
    if model.sliding_window:
        has_effect = model.sliding_window < job_len
        sizes["sliding_window"] = max(1, seq_len * 3 // 8) if has_effect else model.sliding_window
    if model.n_experts:
        groups = min(model.n_expert_groups, 2)
        sizes |= {
            "n_experts": _round_up(_EXPERTS, math.lcm(dims.ep, groups)),
            "n_active_experts": min(model.n_active_experts, 2),
            "n_expert_groups": groups,
            "n_active_groups": 1 if model.n_active_groups < model.n_expert_groups else groups,
            # Balancing is left out, as it makes each step depend on the routing of the last.
            "router_aux_loss_coef": 0.0,
            "router_bias_rate": min(model.router_bias_rate, 1 / _NEVER_REACHED),
        }
    small = model.changed(**sizes)
    small = small.changed(**family.miniature(small))
    for heads, kv_heads in _head_counts(model, dims.tp):
        candidate = small.changed(n_heads=heads, n_kv_heads=kv_heads)
        try:
            check_layout(dims, ModelSpec(candidate).build(), seq_len)
        except UserError:
            continue
        return candidate
    return small


def _head_counts(model: Architecture, tensor_ranks: int) -> Iterator[tuple[int, int]]:
    """Yields smaller numbers of query heads and key heads, the smallest first."""
    kv_heads = min(model.n_kv_heads, max(2, tensor_ranks))
    group = model.n_heads // model.n_kv_heads
    for size in range(min(group, 2), group + 1):
        yield kv_heads * size, kv_heads


def _shrunk_lora(lora: LoraSettings, vocab_size: int) -> LoraSettings:
    """Fits LoRA to the small model. A target in one block becomes that layer in every block."""
    targets = [re.sub(r".*\blayers\.\d+\.", "", target) for target in lora.target_modules]
    return lora.changed(
        target_modules=list(dict.fromkeys(targets)),
        first_new_token=None if lora.first_new_token is None else vocab_size - 24,
        trained_tokens=[3, 4, 9] if lora.trained_tokens else lora.trained_tokens,
    )


def _fitting_groups(groups: Sequence[OptimizerGroup], model: ModelSpec) -> list[OptimizerGroup]:
    """Returns the optimizer groups without the names that only the job's other layers match.

    If those would train nothing, or leave a parameter without a group, it returns the defaults.
    """
    left = dict(model.build().named_parameters())
    names = list(left)
    fitting = []
    trains = False
    for group in groups:
        taken = [left.pop(name) for name in list(left) if group.takes(name, left[name].ndim)]
        if taken:
            found = [part for part in group.include_names if any(part in name for name in names)]
            fitting.append(group.changed(include_names=found))
            trains |= not group.is_frozen and any(each.requires_grad for each in taken)
    is_whole = not any(each.requires_grad for each in left.values())
    return fitting if trains and is_whole else OptimizerSettings().optimizer_groups


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
