"""From a config to a plan that every rank can follow without further questions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from maester.config import Config
from maester.config.architecture import Architecture, SizeOverrides, Sizes
from maester.config.dormant import dormant_settings
from maester.data.lanes import Corpus
from maester.data.stream import Position
from maester.errors import UserError
from maester.job import JobFolder
from maester.models.decoder import parameter_shapes
from maester.models.registry import CUSTOM, resolve_architecture
from maester.optimizers.groups import rehearse
from maester.parallel.degrees import Degrees, check_layout, resolve_degrees
from maester.prepare.data import batch_sizes, open_corpus, resume_position
from maester.prepare.features import unusable_features
from maester.prepare.restart import check_restart
from maester.prepare.start import Start, find_start, find_tokenizer


@dataclass(frozen=True)
class Plan:
    config: Config
    """With nothing left to derive. It is what `config.json` records."""
    degrees: Degrees
    architecture: Architecture
    corpus: Corpus
    position: Position
    start: Start
    warnings: list[str]

    @property
    def global_batch_size(self) -> int:
        assert self.config.global_batch_size is not None
        return self.config.global_batch_size


def prepare(
    config: Config, world_size: int, device: torch.device, damaged: Collection[int] = ()
) -> Plan:
    """The cheap checks come first. The checkpoints of the `damaged` steps are passed over."""
    job = JobFolder.of(config)
    degrees = resolve_degrees(config, world_size)
    steps = [step for step in job.saved_steps() if step not in damaged]
    start = find_start(config, job.checkpoint(steps[-1]) if steps else None)
    global_batch_size, lanes = batch_sizes(config, degrees.data, start.state_for("data"))
    tokenizer_name, tokenizer = find_tokenizer(config, start)
    architecture = resolve_architecture(config, tokenizer.size, start.architecture)
    if tokenizer.size_in_use > architecture.vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer_name} has {tokenizer.size_in_use:,} tokens, and the model's "
            f"vocabulary only {architecture.vocab_size:,}. Set tokenizer_name to the model's own, "
            f"or model.vocab_size to {tokenizer.size}."
        )
    check_layout(degrees, architecture, config.seq_len)
    optimizer_classes = rehearse(parameter_shapes(architecture), config, config.train_num_steps)
    check_restart(config, job, start, architecture, optimizer_classes)
    turned_off, warnings = unusable_features(config, architecture, degrees, device)
    corpus = open_corpus(config, tokenizer, lanes)
    position = resume_position(corpus, start)
    start = start.with_weights_for(architecture)

    dataset: dict[str, Any] = {
        "data_dirs": [each.name for each in corpus.sources],
        "num_lanes": lanes,
    }
    resolved: dict[str, Any] = {
        "dump_dir": str(job.root.parent),
        "job_name": job.root.name,
        "model_name": architecture.model_name,
        "flavor": CUSTOM
        if start.architecture and "flavor" not in config.model_fields_set
        else config.flavor,
        "model": SizeOverrides(**architecture.model_dump(include=set(Sizes.model_fields))),
        "norm_type": architecture.norm_type,
        "tokenizer_name": tokenizer_name,
        "forced_load_path": start.name,
        "global_batch_size": global_batch_size,
        "gradient_accumulation_steps": global_batch_size
        // (degrees.data * config.train_batch_size),
        "dataset": config.dataset.model_copy(update=dataset),
    }
    warnings = [*dormant_settings(config), *warnings]
    config = config.model_copy(update=resolved | turned_off)
    return Plan(config, degrees, architecture, corpus, position, start, warnings)
