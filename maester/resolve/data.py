"""From a config to its `Dataset` and validation sets. A table of the config selects their kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.stages import stage_configs
from maester.data.chat.opening import CONVERSATIONS
from maester.data.chat.turn_tokens import with_template_decided
from maester.data.copies import DataFile
from maester.data.dataset import Dataset, HeldOut
from maester.data.listing import short_names
from maester.data.spec import DatasetKind, DataSpec
from maester.data.text.opening import TEXT
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.job.folder import earlier_config, packing_cache
from maester.objectives.registry import needs_of
from maester.speech.dataset import RECORDINGS
from maester.storage import catalog
from maester.urls import HubUrl, absolute

_KINDS = {"sft": CONVERSATIONS, "speech": RECORDINGS}
"""Each of these tables selects a kind of data. A config with neither trains on text."""
_MOST_HELD_OUT = 2**24
"""A validation source gives this many tokens by default, as every rank holds them."""


def data_spec_of(
    config: Config, tokenizer: Tokenizer, vocab_size: int, global_batch: int
) -> DataSpec:
    names_a_tokenizer = "tokenizer_name" in config.model_fields_set or config.forced_load_path
    return DataSpec(
        rules=tokenizer.rules(config.dataset.pinned(), vocab_size),
        sft=config.sft,
        speech=config.speech,
        tokenizer=tokenizer,
        seq_len=config.seq_len,
        global_batch_size=global_batch,
        document_masking=config.document_masking,
        seed=config.seed,
        cache=packing_cache(config),
        last_step=config.train_num_steps,
        epochs=config.num_epochs,
        accepted=_accepted_sources(config),
        has_default_tokenizer=not names_a_tokenizer,
        has_pairs=needs_of(config).pairs,
    )


def with_hub_commits(config: Config) -> Config:
    """Returns the config with a commit for each dataset that any of its stages reads on the hub."""
    commits = dict(config.dataset.hub_commits)
    for table in (each.dataset for each in stage_configs(config)):
        for url in map(HubUrl.of, [*table.data_dirs, *table.eval_dirs]):
            if url and not url.is_pinned and url.dataset not in commits:
                commits[url.dataset] = catalog.commit_of(url)
    if commits == config.dataset.hub_commits:
        return config
    return config.changed(dataset=config.dataset.changed(hub_commits=commits))


def _accepted_sources(config: Config) -> frozenset[str]:
    """Returns the paths of the sources in the stored config of a job that has run before."""
    stored = earlier_config(config)
    tables = [each.dataset.pinned() for each in stage_configs(stored)] if stored else []
    return frozenset(x for each in tables for x in _absolute([*each.data_dirs, *each.eval_dirs]))


def _kind_of(spec: DataSpec) -> DatasetKind:
    return next((kind for table, kind in _KINDS.items() if getattr(spec, table)), TEXT)


def open_dataset(
    spec: DataSpec, saved: dict[str, Any], data_ranks: int | None
) -> tuple[Dataset, list[str]]:
    """Returns the training data and warnings. `saved` is the position to go on from, if any."""
    data, warnings = _kind_of(spec).open(spec, saved, data_ranks)
    return data, [*spec.tokenizer.warnings, *warnings]


def open_held_out(
    spec: DataSpec, batches: int | None, trained: list[DataFile]
) -> tuple[Sequence[HeldOut], list[str]]:
    """Returns that many global batches of each validation source, and warnings."""
    found: list[HeldOut] = []
    warnings: list[str] = []
    most = batches * spec.global_batch_size * spec.seq_len if batches else _MOST_HELD_OUT
    names = spec.settings.eval_dirs
    for short_name, name in zip(short_names(_absolute(names)), names, strict=True):
        held_out, notes = _kind_of(spec).open_held_out(spec, short_name, name, most, trained)
        found.append(held_out)
        warnings += notes
    for name, each in zip(names, found, strict=True):
        if not each.labels:
            raise UserError(f"dataset.eval_dirs: {name} has only one token.")
        if not (batches or each.is_complete):
            warnings.append(
                f"Validation uses {most:,} tokens of {name}. Set eval_num_batches for another "
                "number."
            )
    return found, warnings


def stored_settings(
    config: Config, spec: DataSpec, data: Dataset, with_delimiters: bool
) -> dict[str, Any]:
    """Returns the tables of a config that opens the same data again, from any folder."""
    paths_and_ids: dict[str, Any] = {
        x: _absolute(getattr(config.dataset, x)) for x in ("data_dirs", "eval_dirs")
    }
    if with_delimiters:
        ids = {"bos_token": spec.tokenizer.bos, "eos_token": spec.tokenizer.eos}
        paths_and_ids |= {key: -1 if each is None else each for key, each in ids.items()}
    sft = spec.sft and with_template_decided(spec.sft, spec.tokenizer)
    if sft and sft.packed_path:
        sft = sft.changed(packed_path=str(Path(sft.packed_path).absolute()))
    return {"dataset": spec.settings.changed(**paths_and_ids, **data.settings()), "sft": sft}


def samples_settings(settings: dict[str, Any]) -> list[Any]:
    """Returns the values of those of a job's settings that its samples may depend on."""
    names = ("dataset", "sft", "seq_len", "global_batch_size", "document_masking", "seed")
    if settings.get("speech"):
        return [settings.get(x) for x in (*names, "speech", "train_num_steps")]
    if settings["dataset"].get("max_epochs"):
        return [settings.get(name) for name in (*names, "train_num_steps", "num_epochs")]
    return [settings.get(name) for name in names]


def require_text(config: Config) -> None:
    for table, kind in _KINDS.items():
        if getattr(config, table):
            raise UserError(f"The config has [{table}]. {kind.how_to_prepare}")


def _absolute(names: list[str]) -> list[str]:
    return list(map(absolute, names))
