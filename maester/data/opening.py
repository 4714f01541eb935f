"""From a config to its `Dataset` and validation sets. Only this module knows their kinds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.settings import DatasetSettings
from maester.config.tuning import ModalitySettings, SftSettings
from maester.data.chat.conversations import conversation_files
from maester.data.chat.dataset import ChatDataset, HeldOutChats
from maester.data.chat.packed_file import PackedFile
from maester.data.chat.packing import Packer
from maester.data.chat.version1 import chatml1
from maester.data.copies import DataFile, check_held_out, repeats
from maester.data.dataset import Dataset, HeldOut
from maester.data.formats.base import Rules
from maester.data.listing import short_names
from maester.data.text.checks import corpus_warnings, open_sources
from maester.data.text.dataset import TextDataset
from maester.data.text.held_out import hold_out
from maester.data.text.lanes import Corpus
from maester.data.text.weighing import with_stripes
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import chat_templates
from maester.data.version import DATA_VERSION, version_of
from maester.divisors import divisors, listed
from maester.errors import UserError, tell
from maester.job import packing_cache

_MOST_HELD_OUT = 2**24
"""Tokens of a validation source, unless more are asked for. Every rank holds them."""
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

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer, vocab_size: int, batch: int) -> "DataSpec":
        rules, cache = tokenizer.rules(config.dataset, vocab_size), packing_cache(config)
        shape = config.seq_len, batch, config.document_masking
        length = config.train_num_steps, config.num_epochs
        return cls(
            rules, config.sft, tokenizer, *shape, config.seed, cache, config.modality, *length
        )

    @property
    def settings(self) -> DatasetSettings:
        return self.rules.settings


def data_version(config: Config, saved: dict[str, Any]) -> int:
    """That of the position that the job goes on from, or else of the packed file that it reads."""
    if saved:
        return version_of(saved)
    if config.sft and config.sft.packed_path and Path(config.sft.packed_path).is_file():
        return PackedFile(Path(config.sft.packed_path).absolute()).header.format_version
    return DATA_VERSION


def open_dataset(
    spec: DataSpec, saved: dict[str, Any], data_ranks: int | None
) -> tuple[Dataset, list[str]]:
    """Also returns warnings. `saved` is the position that the job will go on from, if any."""
    if spec.modality:
        data, warnings = spec.modality.package.open_dataset(spec)
    elif spec.sft:
        data, warnings = _open_conversations(spec, spec.sft)
    else:
        data, warnings = _open_text(spec, saved, data_ranks)
    return data, [*spec.tokenizer.warnings, *warnings]


def _open_text(
    spec: DataSpec, saved: dict[str, Any], data_ranks: int | None
) -> tuple[Dataset, list[str]]:
    lanes = spec.settings.num_lanes or saved.get("lanes") or spec.global_batch_size
    if lanes % (data_ranks or 1):
        raise UserError(
            f"The job's data is in {lanes} lanes (dataset.num_lanes), which {data_ranks} "
            f"data-parallel ranks cannot share. Use one of {listed(divisors(lanes))} ranks."
        )
    sources = open_sources("data_dirs", spec.rules, spec.tokenizer, lanes)
    streams = {each["fingerprint"]: each.get("streams") for each in saved.get("sources", [])}
    sources = [
        with_stripes(x, spec.rules, spec.tokenizer, streams.get(x.fingerprint)) for x in sources
    ]
    weights = spec.settings.dataset_weights or [1.0] * len(sources)
    corpus = Corpus(sources, weights, spec.tokenizer, spec.rules, lanes, spec.seq_len, spec.seed)
    return TextDataset(corpus, spec.document_masking), corpus_warnings(corpus, data_ranks)


def pooling_warnings(settings: DatasetSettings, table: str) -> list[str]:
    """For a dataset that shuffles the rows of all its sources together."""
    if settings.dataset_weights:
        raise UserError(
            f"dataset.dataset_weights does not apply to [{table}], which pools its sources. Remove "
            "it. A source that is listed twice counts twice."
        )
    changed = settings.model_dump(exclude_defaults=True)
    unused = [name for name in _ONLY_FOR_TEXT.split() if name in changed]
    return [f"dataset.{name} has no effect with [{table}]." for name in unused]


def _open_conversations(spec: DataSpec, sft: SftSettings) -> tuple[Dataset, list[str]]:
    packer, settings = Packer.of(sft, spec.seq_len, spec.tokenizer, spec.rules), spec.settings
    warnings = pooling_warnings(settings, "sft") + sft.unused()
    if sft.packed_path:
        file = packer.given(Path(sft.packed_path).absolute())
        files = [DataFile(*each) for each in file.header.files]
        places = [(a, b) for a, b in file.header.places] or [(str(file.path),) * 2]
    else:
        files, notes = conversation_files(
            settings.data_dirs, "dataset.data_dirs", spec.rules.version
        )
        file, warnings = packer.cached(files, spec.cache, tell), warnings + notes
        files, places = _not_empty(files, file), [(each.source, each.path) for each in files]
    theirs = chat_templates(spec.tokenizer.files).get("default")
    is_default = "template" not in sft.model_fields_set
    if is_default and theirs not in (
        None,
        *packer.template.texts.values(),
        chatml1(spec.tokenizer, sft),
    ):
        warnings.append(
            'chatml replaces the tokenizer\'s template. sft.template = "tokenizer" keeps it.'
        )
    chats = ChatDataset(
        file, packer.tokenizer, sft.seed, settings.restart_changed_sources, files, places
    )
    return chats, [*warnings, *repeats(files), *file.header.losses()]


def _not_empty(files: list[DataFile], packed: PackedFile) -> list[DataFile]:
    """All empty files hold the same. A file of version 1 does not say which they are."""
    filled = {digest for _, digest, *_ in packed.header.files}
    return [each for each in files if each.digest in filled or not filled]


def open_held_out(
    spec: DataSpec, batches: int | None, trained: list[DataFile]
) -> tuple[Sequence[HeldOut], list[str]]:
    """That many global batches of each validation source, and warnings."""
    found: list[HeldOut] = []
    warnings: list[str] = []
    most = batches * spec.global_batch_size * spec.seq_len if batches else _MOST_HELD_OUT
    names, rules, tokenizer = spec.settings.eval_dirs, spec.rules, spec.tokenizer
    shorts, may_leak = short_names(_absolute(names)), rules.version == 1
    if spec.modality:
        for short, name in zip(shorts, names, strict=True):
            own, notes = spec.modality.package.open_held_out(spec, short, name, most, trained)
            found, warnings = [*found, own], warnings + notes
    elif spec.sft and names:
        packer = Packer.of(spec.sft, spec.seq_len, tokenizer, rules)
        for short, name in zip(shorts, names, strict=True):
            files, notes = conversation_files([name], "dataset.eval_dirs", rules.version)
            file = packer.cached(files, spec.cache, tell)
            found.append(HeldOutChats.of(short, file, tokenizer, most))
            warnings += [*notes, *check_held_out(_not_empty(files, file), trained, may_leak)]
            warnings += [f"In {name}, {loss}" for loss in file.header.losses()]
    else:
        shape = spec.seq_len, spec.document_masking
        for short, source in zip(
            shorts, open_sources("eval_dirs", rules, tokenizer, 1), strict=True
        ):
            found.append(hold_out(short, source, rules, tokenizer, most, *shape))
            warnings += [*source.warnings, *check_held_out(source.data_files, trained, may_leak)]
    for name, each in zip(names, found, strict=True):
        if not each.labels:
            raise UserError(f"dataset.eval_dirs: {name} has only one token.")
        if not (batches or each.is_complete):
            warnings.append(
                f"Validation uses {most:,} tokens of {name}. Set eval_num_batches for another "
                "number."
            )
    return found, warnings


def stored_settings(spec: DataSpec, data: Dataset, with_delimiters: bool) -> dict[str, Any]:
    """The tables of the config that open the same data again, from any folder."""
    own: dict[str, Any] = {
        x: _absolute(getattr(spec.settings, x)) for x in ("data_dirs", "eval_dirs")
    }
    if with_delimiters:
        ids = {"bos_token": spec.tokenizer.bos, "eos_token": spec.tokenizer.eos}
        own |= {key: -1 if each is None else each for key, each in ids.items()}
    sft = spec.sft
    if sft and sft.packed_path:
        sft = sft.changed(packed_path=str(Path(sft.packed_path).absolute()))
    return {"dataset": spec.settings.changed(**own, **data.settings()), "sft": sft}


def samples_settings(settings: dict[str, Any]) -> list[Any]:
    """Of all a job's settings, those that its samples may depend on."""
    names = ("dataset", "sft", "seq_len", "global_batch_size", "document_masking", "seed")
    if settings.get(ModalitySettings.table):
        return [settings.get(x) for x in (*names, ModalitySettings.table, "train_num_steps")]
    return [settings.get(name) for name in names]


def require_text(config: Config) -> None:
    if config.sft:
        raise UserError("The config has [sft]. `maester data pack` tokenizes conversations.")
    if config.modality:
        table = config.modality.table
        raise UserError(f"The config has [{table}]. `maester data {table}` prepares its data.")


def _absolute(names: list[str]) -> list[str]:
    return [str(Path(name).absolute()) for name in names]
