"""The settings that open a job's data, whatever its kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maester.config.settings import DatasetSettings
from maester.config.speech import SpeechSettings
from maester.config.tuning import SftSettings
from maester.data.copies import DataFile
from maester.data.dataset import Dataset, HeldOut
from maester.data.formats.base import Rules
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError

_ONLY_FOR_TEXT = (
    "text_column",
    "text_documents",
    "drop_tokens",
    "num_lanes",
    "cache_row_groups",
    "num_data_workers",
)


@dataclass(frozen=True)
class DataSpec:
    """Holds all that decides a job's samples."""

    rules: Rules
    sft: SftSettings | None
    tokenizer: Tokenizer
    seq_len: int
    global_batch_size: int
    document_masking: bool
    seed: int
    cache: Path
    """Packed conversations are kept in this folder."""
    speech: SpeechSettings | None = None
    last_step: int = 0
    epochs: float | None = None
    """If set, it decides the last step."""
    accepted: frozenset[str] = frozenset()
    """These are the sources in the stored config of a job that has a checkpoint."""
    progress: tuple[int, int] | None = None
    """These are the steps and the tokens that are done, if the job is about to train."""
    has_default_tokenizer: bool = False
    """Neither the config nor starting weights name the tokenizer."""
    has_pairs: bool = False
    """The records of `[sft]` are pairs of a chosen and a rejected answer."""

    @property
    def settings(self) -> DatasetSettings:
        return self.rules.settings

    def with_settings(self, **decided: Any) -> "DataSpec":
        """Returns a copy with those values in `[dataset]`."""
        return replace(self, rules=replace(self.rules, settings=self.settings.changed(**decided)))


@dataclass(frozen=True)
class DatasetKind:
    """Says how to open one kind of data. Text, conversations and recordings each have one."""

    open: Callable[[DataSpec, dict[str, Any], int | None], tuple[Dataset, list[str]]]
    """Takes the saved position that the job goes on from, if any, and the number of data-parallel
    ranks, if that is known. Returns the dataset and warnings."""
    open_held_out: Callable[[DataSpec, str, str, int, list[DataFile]], tuple[HeldOut, list[str]]]
    """Takes a source's name in metrics, its path, the most tokens to take, and the files that the
    job trains on. Returns the validation set and warnings."""
    how_to_prepare: str
    """This sentence names the command that writes such data ahead."""


def pooling_warnings(settings: DatasetSettings, table: str) -> list[str]:
    """Checks `[dataset]` for a kind of data that shuffles all its sources' rows together."""
    for name in ("dataset_weights", "max_epochs"):
        if getattr(settings, name):
            raise UserError(
                f"dataset.{name} does not apply to [{table}], which pools its sources. Remove it. "
                "A source that is listed twice counts twice."
            )
    return text_only_warnings(settings, table)


def text_only_warnings(settings: DatasetSettings, table: str) -> list[str]:
    """Returns a warning for each setting that was changed and applies to text alone."""
    changed = settings.model_dump(exclude_defaults=True)
    unused = [name for name in _ONLY_FOR_TEXT if name in changed]
    return [f"dataset.{name} has no effect with [{table}]." for name in unused]
