"""A corpus as a job's data: its batches, its metrics, and the position in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from maester.data.copies import DataFile, check_held_out
from maester.data.dataset import POSITION_VERSION, Batch, Position, Provenance
from maester.data.listing import short_names
from maester.data.text.checks import open_sources
from maester.data.text.chunks import Cursor
from maester.data.text.lanes import Corpus, Cursors
from maester.data.text.provenance import trace
from maester.data.text.shares import Mix
from maester.data.text.stream import BatchStream
from maester.data.text.survey import survey
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError

_PERCENTILES = [0, 10, 50, 90, 99, 100]


@dataclass(frozen=True)
class TextDataset:
    """Is the `Dataset` of a job that trains on text."""

    corpus: Corpus
    document_masking: bool
    mix: Mix
    """This says how the corpus has come by its weights."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def files(self) -> list[DataFile]:
        return self.corpus.files

    @property
    def sources(self) -> list[str]:
        return short_names([source.name for source in self.corpus.sources])

    @property
    def fingerprints(self) -> dict[str, str]:
        return {source.name: source.fingerprint for source in self.corpus.sources}

    def provenance(self, batch: Batch, rows: Iterable[int]) -> list[list[Provenance]]:
        return trace(self.corpus, self.sources, batch, rows)

    def batches(self, start: Position, size: int, rank: int = 0, ranks: int = 1) -> BatchStream:
        return BatchStream(self.corpus, start, size, self.document_masking, rank, ranks)

    def tokens_left(self, epochs: float, position: Position, trained: int) -> float:
        corpus = self.corpus
        read = (each for each, weight in zip(corpus.sources, corpus.weights, strict=True) if weight)
        size = sum(survey(each, corpus.rules, corpus.tokenizer).tokens for each in read)
        return epochs * size - trained

    def save(self, position: Position) -> dict[str, Any]:
        corpus = self.corpus

        cursors: list[dict[str, Cursor]] = [{} for _ in corpus.sources]
        for (number, lane), cursor in sorted(position.cursors.items()):
            cursors[number][str(lane)] = cursor
        sources = []
        for number, source in enumerate(corpus.sources):
            entry: dict[str, Any] = {
                "name": source.name,
                "fingerprint": source.fingerprint,
                "cursors": cursors[number],
            }
            if source.stripes:
                entry["streams"] = source.stripes.weights
            sources.append(entry | self.mix.saved_of(number))
        return {
            "version": POSITION_VERSION,
            "samples": position.samples,
            "lanes": corpus.lanes,
            "seed": corpus.seed,
            "tokenizer": corpus.tokenizer.fingerprint,
            "shares_follow_sizes": self.mix.follows_sizes,
            "in_runs": corpus.sources[0].in_runs,
            "sources": [*sources, *position.retired],
        }

    def restore(self, saved: dict[str, Any]) -> tuple[Position, list[str]]:
        corpus = self.corpus
        if "sources" not in saved:
            raise UserError("It was fine-tuning, and the config now has plain text.")
        if corpus.seed != saved["seed"]:
            raise UserError(f"seed is {corpus.seed}, but was {saved['seed']}.")
        if corpus.lanes != saved["lanes"]:
            raise UserError(f"dataset.num_lanes is {corpus.lanes}, but was {saved['lanes']}.")
        if corpus.tokenizer.fingerprint != saved["tokenizer"]:
            raise UserError(
                "The tokenizer, or the dataset's bos_token, eos_token or drop_tokens has changed."
            )
        cursors: Cursors = {}
        unclaimed = list(saved["sources"])
        new = []
        for number, source in enumerate(corpus.sources):
            if entry := next(
                (x for x in unclaimed if x["fingerprint"] == source.fingerprint), None
            ):
                unclaimed.remove(entry)
                cursors |= {
                    (number, int(lane)): Cursor(*each) for lane, each in entry["cursors"].items()
                }
            else:
                new.append(source.name)

        in_use = [entry["name"] for entry in unclaimed if not entry.get("retired")]
        warnings = []
        for name in new:
            if name in in_use and not corpus.rules.settings.restart_changed_sources:
                raise UserError(
                    f"{name} does not have the files, or the text_column, that the job was "
                    "reading. New files can join as a source of their own, and "
                    "dataset.restart_changed_sources = true reads this one again from its start."
                )
            warnings.append(f"{name} is new or has changed, and is read from its start.")
        warnings += [f"{name} is no longer read." for name in in_use if name not in new]
        retired = [entry | {"retired": True} for entry in unclaimed]
        return Position(saved["samples"], cursors, retired), warnings

    def metrics(self, position: Position, total: Callable[[Any], Any]) -> dict[str, float]:
        sources = self.corpus.sources
        passed = np.zeros((len(sources), 4))
        for (number, _), cursor in position.cursors.items():
            passed[number] += cursor.tokens, cursor.progress, cursor.empty, cursor.bad
        metrics: dict[str, float] = {}
        for name, source, totals in zip(self.sources, sources, total(passed.tolist()), strict=True):
            tokens, slices, empty, bad = totals
            if source.whole:  # Its records were counted once, when it was read.
                empty += source.whole.empty
                bad += source.whole.bad
            metrics |= {
                f"data/{name}/tokens": round(tokens),
                f"data/{name}/epochs": round(slices / source.epoch_slices, 6),
                f"data/{name}/empty_records": round(empty),
                f"data/{name}/bad_records": round(bad),
            }
        return metrics

    def settings(self) -> dict[str, Any]:
        return {"num_lanes": self.corpus.lanes}

    def summary(self, tokens: int) -> list[str]:
        return [
            f"{name}: {share:.1%} of the tokens"
            + (f", about {share * tokens / size:,.2f} epochs in the steps to come" if size else "")
            for name, share, size in zip(self.sources, self.mix.shares, self.mix.sizes, strict=True)
        ]

    def inspect(self, tokens: int, warn: Callable[[str], None]) -> Iterator[str]:
        corpus = self.corpus
        held_out = open_sources("eval_dirs", corpus.rules, corpus.tokenizer, 1)
        for source in held_out:
            check_held_out(source.data_files, self.files)
            for warning in source.warnings:
                warn(warning)
        sources = [*corpus.sources, *held_out]
        labels = ["min", *(f"{each}%" for each in _PERCENTILES[1:-1]), "max"]
        for number, name in enumerate(short_names([source.name for source in sources])):
            source = sources[number]
            found = survey(source, corpus.rules, corpus.tokenizer)
            about = "" if found.is_exact else "about "
            lengths = np.percentile(found.lengths if len(found.lengths) else [0], _PERCENTILES)
            lines = {
                "files": f"{len(source.files):,}, of {sum(source.sizes) / 1e6:,.1f} MB",
                "documents": f"{about}{found.documents:,.0f}",
                "skipped": f"{about}{found.empty:,.0f} empty and {found.bad:,.0f} bad records",
                "tokens": f"{about}{found.tokens:,.0f}",
                "lengths": "  ".join(f"{a} {b:,.0f}" for a, b in zip(labels, lengths, strict=True)),
            }
            if number < len(corpus.sources):
                share = corpus.weights[number] / sum(corpus.weights)
                epochs = share * tokens / (found.tokens or 1)
                lines["epochs"] = f"{epochs:,.2f}, as {share:.1%} of the run"
            yield f"\n{name}{'' if 'epochs' in lines else ' (validation)'}: {source.name}"
            yield from (f"  {label:<11}{text}" for label, text in lines.items())

    def decoded(self, sample: Mapping[str, list[int]]) -> dict[str, Any]:
        return {"text": self.tokenizer.decode(sample["input_ids"])}
