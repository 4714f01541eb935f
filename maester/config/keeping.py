"""A job keeps the values that it began with, also where its config leaves them unset.

That holds for the settings that decide what is trained, and for the microbatch, which decides the
rounding. The others, such as the layout and the logging, follow the config at each start.
"""

from collections.abc import Collection
from typing import Any

from maester.config.fields import Group
from maester.config.loading import LENGTHS, on_top_of
from maester.config.settings import Config, ObjectiveSettings, OptimizerGroup, OptimizerSettings
from maester.urls import absolute

KEPT = (
    *OptimizerSettings.model_fields,
    *ObjectiveSettings.model_fields,
    *LENGTHS,
    *("seed", "seq_len", "document_masking", "train_batch_size"),
    *("max_grad_norm", "qk_clip_threshold", "label_smoothing", "z_loss_weight"),
    *("mixed_precision_param", "mixed_precision_reduce", "enable_float8", "float8_recipe"),
    *("model", "dataset", "sft", "lora", "distillation", "speech"),
)
"""A job keeps these settings. It keeps a table's entries while the config still has the table."""
_KEPT_OF_MODEL = (
    *("rope_theta", "rope_local_theta", "rope_scaling", "max_position_embeddings"),
    *("router_aux_loss_coef", "router_bias_rate"),
)
"""Only these entries of `[model]` may change at a resume, which refuses any other change."""
_KEPT_OF_DATASET = (
    *("data_dirs", "eval_dirs", "hub_commits"),
    *("dataset_weights", "max_epochs", "text_column", "text_documents"),
    *("skip_bad_records", "max_record_mib", "drop_tokens", "keep_rejected_answers"),
    "allow_tokenizer_mismatch",
)
_BATCH_SETTINGS = {"global_batch_size", "train_batch_size", "gradient_accumulation_steps"}
_KEPT_WITH_THE_SOURCES = ("dataset_weights", "max_epochs", "packed_path")
"""These are only kept while `data_dirs` stays the same."""


def kept_settings(config: Config, earlier: Config, names: Collection[str] = KEPT) -> dict[str, Any]:
    """Returns what the job had `earlier`, where the config leaves it unset and would change it."""
    kept: dict[str, Any] = {}
    for name in names:
        now, before = getattr(config, name), getattr(earlier, name)
        if isinstance(now, Group) and isinstance(before, Group):
            if entries := _differing(now, before, _kept_entries(name, config, earlier)):
                kept[name] = entries
        elif not (isinstance(now, Group) or isinstance(before, Group)):
            kept |= _differing(config, earlier, [name])
    if "optimizer_groups" not in config.model_fields_set:  # Their default follows from the job.
        kept |= earlier.model_dump(include={"optimizer_groups"})
    for name in ("scheduler", "objective"):  # Naming another one withdraws its arguments.
        if f"{name}_cfg" in kept:
            kept[name] = getattr(earlier, name)
    if "train_batch_size" in names and not _BATCH_SETTINGS & config.model_fields_set:
        kept["global_batch_size"] = earlier.global_batch_size
    if earlier.num_epochs or earlier.train_num_tokens:  # The steps follow from that.
        kept.pop("train_num_steps", None)
    return kept


def with_kept_settings(config: Config, earlier: Config, names: Collection[str] = KEPT) -> Config:
    """Returns the config with those of the `names` that it leaves unset taken from `earlier`."""
    kept = kept_settings(config, earlier, names)
    if any(group.undecided for group in config.optimizer_groups) and "optimizer_groups" not in kept:
        config = config.changed(optimizer_groups=_as_decided(config, earlier))
    return on_top_of(kept, config) if kept else config


def _as_decided(config: Config, earlier: Config) -> list[OptimizerGroup]:
    """Returns the config's groups with the earlier values in place of "auto"."""
    groups = list(config.optimizer_groups)
    for number, (now, before) in enumerate(zip(groups, earlier.optimizer_groups, strict=False)):
        if now.opt_class == before.opt_class:
            values = {
                name: before.opt_cfg[name] for name in now.undecided if name in before.opt_cfg
            }
            groups[number] = now.changed(opt_cfg=now.opt_cfg | values)
    return groups


def _differing(now: Group, before: Group, names: Collection[str]) -> dict[str, Any]:
    """Returns the earlier values of those settings that are now unset and would change."""
    unset = (name for name in names if name not in now.model_fields_set)
    changed = {name for name in unset if getattr(now, name) != getattr(before, name)}
    return before.model_dump(include=changed)


def _kept_entries(table: str, config: Config, earlier: Config) -> Collection[str]:
    if table == "model":
        return _KEPT_OF_MODEL
    names = _KEPT_OF_DATASET if table == "dataset" else type(getattr(config, table)).model_fields
    if has_same_sources(config, earlier):
        return names
    return [name for name in names if name not in _KEPT_WITH_THE_SOURCES]


def has_same_sources(config: Config, earlier: Config) -> bool:
    """Says whether the config names the earlier `data_dirs`, or leaves them unset."""

    def sources_of(settings: Config) -> list[str]:
        return [absolute(source) for source in settings.dataset.data_dirs]

    is_unset = "data_dirs" not in config.dataset.model_fields_set
    return is_unset or sources_of(config) == sources_of(earlier)
