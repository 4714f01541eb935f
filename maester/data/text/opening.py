"""From a job's settings to its text and its validation sets."""

from dataclasses import replace
from typing import Any

from maester.data.copies import DataFile, check_held_out
from maester.data.dataset import Dataset, HeldOut
from maester.data.spec import DatasetKind, DataSpec
from maester.data.text.checks import corpus_warnings, open_sources, require_reachable
from maester.data.text.dataset import TextDataset
from maester.data.text.held_out import hold_out
from maester.data.text.lanes import Corpus
from maester.data.text.shares import mix_of, run_tokens
from maester.data.text.token_files import check_unnamed_tokenizer
from maester.data.text.weighing import with_stripes
from maester.divisors import divisors, listed
from maester.errors import UserError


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
    sources = [replace(each, in_runs=saved.get("in_runs", not saved)) for each in sources]
    sources = [
        with_stripes(x, spec.rules, spec.tokenizer, streams.get(x.fingerprint)) for x in sources
    ]
    mix = mix_of(sources, spec, saved)
    corpus = Corpus(
        sources,
        mix.weights,
        spec.tokenizer,
        spec.rules,
        lanes=lanes,
        seq_len=spec.seq_len,
        seed=spec.seed,
    )
    if spec.progress is not None and not saved:
        require_reachable(corpus, mix, run_tokens(mix, spec)[0])
        if spec.has_default_tokenizer and not spec.settings.allow_tokenizer_mismatch:
            check_unnamed_tokenizer(corpus)
    return TextDataset(corpus, spec.document_masking, mix), corpus_warnings(corpus, data_ranks)


def _hold_out_text(
    spec: DataSpec, short_name: str, path: str, most_tokens: int, trained: list[DataFile]
) -> tuple[HeldOut, list[str]]:
    rules = replace(spec.rules, settings=spec.settings.changed(eval_dirs=[path]))
    (source,) = open_sources("eval_dirs", rules, spec.tokenizer, 1, accepted=spec.accepted)
    held_out = hold_out(
        short_name, source, rules, spec.tokenizer, most_tokens, spec.seq_len, spec.document_masking
    )
    check_held_out(source.data_files, trained)
    return held_out, source.warnings


TEXT = DatasetKind(_open_text, _hold_out_text, "`maester data tokenize` tokenizes text.")
