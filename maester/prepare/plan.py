"""From a config to a plan that every rank can follow without further questions."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from maester.config import Config
from maester.config.architecture import Architecture, SizeOverrides, Sizes
from maester.config.dormant import dormant_settings
from maester.data.held_out import HeldOut
from maester.data.lanes import Corpus
from maester.data.stream import Position
from maester.job import JobFolder
from maester.models.decoder import parameter_shapes
from maester.models.registry import CUSTOM
from maester.optimizers.groups import rehearse
from maester.parallel.degrees import Degrees, check_layout, resolve_degrees
from maester.prepare.data import (
    batch_sizes,
    corpus_warnings,
    open_corpus,
    open_held_out,
    resume_position,
    with_steps,
)
from maester.prepare.features import unusable_features
from maester.prepare.restart import check_restart
from maester.prepare.start import Start, find_model, newest_start


@dataclass(frozen=True)
class Plan:
    config: Config
    """With nothing left to derive."""
    stored_config: Config
    """For `config.json`: the same, but still with the speed features that cannot apply here."""
    degrees: Degrees
    architecture: Architecture
    corpus: Corpus
    position: Position
    held_out: list[HeldOut]
    start: Start
    warnings: list[str]

    @property
    def global_batch_size(self) -> int:
        assert self.config.global_batch_size is not None
        return self.config.global_batch_size


def prepare(
    config: Config, world_size: int, device: torch.device | None, damaged: Collection[int] = ()
) -> Plan:
    """The cheap checks come first. The checkpoints of the `damaged` steps are passed over."""
    job = JobFolder.of(config)
    degrees = resolve_degrees(config, world_size)
    start = newest_start(config, damaged)
    global_batch_size, lanes = batch_sizes(config, degrees.data, start.state_for("data"))
    config = config.model_copy(update={"global_batch_size": global_batch_size})
    tokenizer_name, tokenizer, architecture = find_model(config, start)
    check_layout(degrees, architecture, config.seq_len)
    turned_off, warnings = unusable_features(config, architecture, degrees, device)
    corpus = open_corpus(config, tokenizer, architecture.vocab_size, lanes)
    config = with_steps(config, corpus, start)
    optimizer_classes = rehearse(parameter_shapes(architecture), config, config.train_num_steps)
    check_restart(config, job, start, architecture, optimizer_classes)
    position, changes = resume_position(corpus, start)
    held_out, notes = open_held_out(config, tokenizer, corpus.rules, corpus.sources)
    start = start.with_weights_for(architecture)

    dataset: dict[str, Any] = {
        "data_dirs": [each.name for each in corpus.sources],
        "eval_dirs": [str(Path(name).absolute()) for name in config.dataset.eval_dirs],
        "num_lanes": lanes,
    }
    if start.checkpoint and start.name:  # They may be inherited, which the config will not show.
        ids = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        dataset |= {key: -1 if each is None else each for key, each in ids.items()}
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
        "gradient_accumulation_steps": global_batch_size
        // (degrees.data * config.train_batch_size),
        "dataset": config.dataset.model_copy(update=dataset),
    }
    warnings = [
        *dormant_settings(config),
        *warnings,
        *corpus_warnings(corpus, degrees.data),
        *changes,
        *notes,
    ]
    config = config.model_copy(update=resolved | turned_off)
    wished = {name: True for name in turned_off if name != "model_weights_only"}
    return Plan(
        config,
        config.model_copy(update=wished),
        degrees,
        architecture,
        corpus,
        position,
        held_out,
        start,
        warnings,
    )
