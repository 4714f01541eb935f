"""From a config to its `Dataset` and validation sets. Only this module knows their kinds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maester.config import Config
from maester.config.tuning import ModalitySettings
from maester.data.chat.opening import hold_out_conversations, open_conversations
from maester.data.chat.packed_file import PackedFile
from maester.data.chat.turn_tokens import with_template_decided
from maester.data.copies import DataFile, check_held_out
from maester.data.dataset import Dataset, HeldOut
from maester.data.listing import short_names
from maester.data.spec import DataSpec
from maester.data.text.checks import corpus_warnings, open_sources, require_reachable
from maester.data.text.dataset import TextDataset
from maester.data.text.held_out import hold_out
from maester.data.text.lanes import Corpus
from maester.data.text.shares import mix_of, run_tokens
from maester.data.text.token_files import check_unnamed_tokenizer
from maester.data.text.weighing import with_stripes
from maester.data.version import DATA_VERSION, version_of
from maester.divisors import divisors, listed
from maester.errors import UserError

_MOST_HELD_OUT = 2**24
"""Tokens of a validation source, unless more are asked for. Every rank holds them."""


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
        data, warnings = open_conversations(spec, spec.sft, saved.get("conversations"))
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
    streams = {each["fingerprint"]: each.get("streams") for each in saved.get("sources", [])}
    sources = open_sources(
        "data_dirs", spec.rules, spec.tokenizer, lanes, streams.keys(), spec.accepted
    )
    sources = [
        with_stripes(x, spec.rules, spec.tokenizer, streams.get(x.fingerprint)) for x in sources
    ]
    weights = (mix := mix_of(sources, spec, saved)).weights
    corpus = Corpus(sources, weights, spec.tokenizer, spec.rules, lanes, spec.seq_len, spec.seed)
    if spec.progress is not None and not saved:
        require_reachable(corpus, mix, run_tokens(mix, spec)[0])
        if spec.has_default_tokenizer and not spec.settings.allow_tokenizer_mismatch:
            check_unnamed_tokenizer(corpus)
    return TextDataset(corpus, spec.document_masking, mix), corpus_warnings(corpus, data_ranks)


def open_held_out(
    spec: DataSpec, batches: int | None, trained: list[DataFile]
) -> tuple[Sequence[HeldOut], list[str]]:
    """That many global batches of each validation source, and warnings."""
    found: list[HeldOut] = []
    warnings: list[str] = []
    most = batches * spec.global_batch_size * spec.seq_len if batches else _MOST_HELD_OUT
    names, rules, tokenizer = spec.settings.eval_dirs, spec.rules, spec.tokenizer
    shorts, may_leak = short_names(_absolute(names)), rules.version == 1
    if spec.modality or spec.sft:
        open_one = spec.modality.package.open_held_out if spec.modality else hold_out_conversations
        for short, name in zip(shorts, names, strict=True):
            own, notes = open_one(spec, short, name, most, trained)
            found, warnings = [*found, own], warnings + notes
    else:
        shape = spec.seq_len, spec.document_masking
        sources = open_sources("eval_dirs", rules, tokenizer, 1, accepted=spec.accepted)
        for short, source in zip(shorts, sources, strict=True):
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
    sft = spec.sft and with_template_decided(spec.sft, spec.tokenizer)
    if sft and sft.packed_path:
        sft = sft.changed(packed_path=str(Path(sft.packed_path).absolute()))
    return {"dataset": spec.settings.changed(**own, **data.settings()), "sft": sft}


def samples_settings(settings: dict[str, Any]) -> list[Any]:
    """Of all a job's settings, those that its samples may depend on."""
    names = ("dataset", "sft", "seq_len", "global_batch_size", "document_masking", "seed")
    if settings.get(ModalitySettings.table):
        return [settings.get(x) for x in (*names, ModalitySettings.table, "train_num_steps")]
    length = ("train_num_steps", "num_epochs") * bool(settings["dataset"].get("max_epochs"))
    return [settings.get(name) for name in (*names, *length)]


def require_text(config: Config) -> None:
    if config.sft:
        raise UserError("The config has [sft]. `maester data pack` tokenizes conversations.")
    if config.modality:
        table = config.modality.table
        raise UserError(f"The config has [{table}]. `maester data {table}` prepares its data.")


def _absolute(names: list[str]) -> list[str]:
    return [str(Path(name).absolute()) for name in names]
