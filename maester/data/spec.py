"""The settings that open a job's data, whatever its kind."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.settings import DatasetSettings
from maester.config.stages import stage_configs
from maester.config.tuning import ModalitySettings, SftSettings
from maester.data.formats.base import Rules
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.job.folder import earlier_config, packing_cache

_ONLY_FOR_TEXT = (
    "text_column text_documents drop_tokens num_lanes cache_row_groups num_data_workers"
)


@dataclass(frozen=True)
class DataSpec:
    """All that decides a job's samples."""

    rules: Rules
    sft: SftSettings | None
    tokenizer: Tokenizer
    seq_len: int
    global_batch_size: int
    document_masking: bool
    seed: int
    cache: Path
    modality: ModalitySettings | None = None
    last_step: int = 0
    epochs: float | None = None
    """If set, it decides the last step."""
    accepted: frozenset[str] = frozenset()
    """The sources in the stored config of a job that has a checkpoint."""
    progress: tuple[int, int] | None = None
    """The steps and the tokens that are done, if the job is about to train on."""
    has_default_tokenizer: bool = False
    """Neither the config nor starting weights name the tokenizer."""

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer, vocab_size: int, batch: int) -> "DataSpec":
        rules, cache = tokenizer.rules(config.dataset, vocab_size), packing_cache(config)
        shape = config.seq_len, batch, config.document_masking
        length = config.train_num_steps, config.num_epochs
        spec = cls(
            rules, config.sft, tokenizer, *shape, config.seed, cache, config.modality, *length
        )
        is_named = "tokenizer_name" in config.model_fields_set or config.forced_load_path
        return replace(spec, accepted=_accepted_sources(config), has_default_tokenizer=not is_named)

    @property
    def settings(self) -> DatasetSettings:
        return self.rules.settings

    def with_settings(self, **decided: Any) -> "DataSpec":
        """Return a copy with those values in `[dataset]`."""
        return replace(self, rules=replace(self.rules, settings=self.settings.changed(**decided)))


def _accepted_sources(config: Config) -> frozenset[str]:
    stored = earlier_config(config)
    tables = [each.dataset for each in stage_configs(stored)] if stored else []
    names = (name for each in tables for name in (*each.data_dirs, *each.eval_dirs))
    return frozenset(str(Path(name).absolute()) for name in names)


def pooling_warnings(settings: DatasetSettings, table: str) -> list[str]:
    """For a dataset that shuffles the rows of all its sources together."""
    for name in (x for x in ("dataset_weights", "max_epochs") if getattr(settings, x)):
        raise UserError(
            f"dataset.{name} does not apply to [{table}], which pools its sources. Remove it. A "
            "source that is listed twice counts twice."
        )
    changed = settings.model_dump(exclude_defaults=True)
    unused = [name for name in _ONLY_FOR_TEXT.split() if name in changed]
    return [f"dataset.{name} has no effect with [{table}]." for name in unused]
