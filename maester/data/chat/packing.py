"""Tokenizing conversations and packing them into a file, without holding their tokens."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from maester.config.tuning import SftSettings
from maester.data.best_fit import best_fit
from maester.data.chat.chatml import is_first_chatml
from maester.data.chat.conversations import read_records
from maester.data.chat.loss_mask import Sample
from maester.data.chat.overlong import Overflow
from maester.data.chat.packed_file import (
    Header,
    PackedFile,
    version_for,
    write_packed,
)
from maester.data.chat.template import ChatTemplate, Rendered
from maester.data.chat.tokens import Encoded
from maester.data.chat.turn_tokens import with_template_decided
from maester.data.chat.verdicts import VERDICT_KEYS, Verdicts
from maester.data.copies import DataFile, empty_files
from maester.data.formats.base import BadRecord, Ids, Rules, file_digest, skip_or_refuse
from maester.data.formats.json_records import Record
from maester.data.tokenizer import Tokenizer
from maester.data.tokenizer.files import named_tokens
from maester.errors import UserError
from maester.files import writing

_WRITTEN_AT_ONCE = 2**22
_SAMPLES_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**21
"""The tokenizer gets so many samples at a time, or fewer if they have so many characters."""
_MOST_NAMED = 30
_ALL_OFF = "have all their turns switched off, and are left out"
_REJECTED = "are marked as rejected answers, and are left out"


class Waiting(NamedTuple):
    """Holds a sample that is yet to be tokenized, and the conversation that it is of."""

    record: Record
    rendered: Rendered
    sample: Sample


class Kept(NamedTuple):
    """Holds a sample that goes into the file."""

    origin: int
    tokens: Encoded
    is_rejected: bool = False


@dataclass
class PackingTally:
    """Counts what the user must be told of the conversations."""

    overflow: Overflow
    counts: Counter[str] = field(default_factory=Counter)
    losses: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    """This names the first conversation with each loss."""
    unused: set[str] = field(default_factory=set)
    empty: list[str] = field(default_factory=list)
    stops: set[str] = field(default_factory=set)

    def lose(self, losses: Iterable[str], record: Record) -> None:
        for loss in losses:
            self.losses[loss] += 1
            if loss not in self.firsts:
                self.firsts[loss] = record.location()

    def warnings(self, unit: str) -> list[str]:
        told = (
            f"{count:,} {unit}(s) {loss}. See {self.firsts[loss]}."
            for loss, count in self.losses.items()
        )
        return [*sorted(told), *empty_files("The data", self.empty)]


@dataclass(frozen=True)
class Packer:
    """Turns files of conversations into a packed file."""

    settings: SftSettings
    seq_len: int
    tokenizer: Tokenizer
    template: ChatTemplate
    rules: Rules
    by_source: bool = False
    """No row mixes sources, so that each source can have its own share of the rows."""
    has_pairs: ClassVar[bool] = False
    _verdict_keys: ClassVar[tuple[str, ...]] = VERDICT_KEYS

    @classmethod
    def of(cls, settings: SftSettings, seq_len: int, tokenizer: Tokenizer, rules: Rules) -> Self:
        settings = with_template_decided(settings, tokenizer)
        template = ChatTemplate(tokenizer, settings)
        tokenizer = tokenizer.for_chat(template.texts, template.stop_token)
        by_source = bool(rules.settings.dataset_weights or rules.settings.max_epochs)
        return cls(settings, seq_len, tokenizer, template, rules, by_source)

    @property
    def made_with(self) -> dict[str, Any]:
        """Returns the settings that a packed file must share with the job that reads it."""
        own = self.settings.model_dump(include={"mask_strategy", "overlong", "use_packed"})
        own["overlong"] = self._overlong
        return {
            "tokenizer": self.tokenizer.meaning_digest,
            "seq_len": self.seq_len,
            "chat template": "\n".join(text for _, text in sorted(self.template.texts.items())),
            **{f"sft.{name}": value for name, value in own.items()},
            **({"pairs": True} if self.has_pairs else {}),
        }

    def for_validation(self) -> Self:
        """Returns a packer that truncates by default, as that loses no training here."""
        return replace(
            self, settings=self.settings.changed(overlong=self._overlong), by_source=False
        )

    @property
    def _overlong(self) -> str:
        """Returns what becomes of each overlong conversation, if the data is accepted."""
        return "truncate" if self.settings.overlong == "auto" else self.settings.overlong

    def keeping_rejected(self) -> Self:
        """Returns a packer that also takes the conversations with rejected answers."""
        settings = self.rules.settings.changed(keep_rejected_answers=True)
        return replace(self, rules=replace(self.rules, settings=settings))

    def cached(self, files: list[DataFile], folder: Path, say: Callable[[str], None]) -> PackedFile:
        """Returns the packed file in that folder, and first packs it if it is not there."""
        if not (path := self.cache_path(files, folder)).exists():
            self.pack(files, path, say)
        return self._checked(PackedFile(path))

    def cache_path(self, files: list[DataFile], folder: Path) -> Path:
        """Names the packed file after all that decides its content."""
        inputs = [
            version_for(self.has_pairs),
            self.made_with,
            self.tokenizer.fingerprint,
            self.settings.conversation_column,
            self.rules.settings.skip_bad_records,
            named_tokens(self.tokenizer.files),  # A template may write these.
            _source_numbers(files) if self.by_source else None,
        ]
        keeps_rejected = self.rules.settings.keep_rejected_answers
        if not keeps_rejected:
            inputs.append({"keep_rejected_answers": keeps_rejected})
        if self.settings.overlong == "auto":  # A file that was truncated freely must not pass.
            inputs.append("with little truncated")
        digests = [file_digest(each.path, xxhash.xxh3_128) for each in files]
        key = xxhash.xxh3_128(json.dumps([*inputs, *digests]).encode())
        return folder / f"{key.hexdigest()}.parquet"

    def given(self, path: Path) -> PackedFile:
        """Opens a file that the user has packed, and refuses one that was made in another way."""
        if not path.is_file():
            raise UserError(
                f"sft.packed_path: {path} is not a file. `maester data pack` writes one."
            )
        file = PackedFile(path)
        if file.header.has_pairs != self.has_pairs:
            raise UserError(
                f"sft.packed_path: {path} has {file.header.unit}s, which the config's objective "
                "does not train on. Change that, or run `maester data pack` again."
            )
        for name, ours in self.made_with.items():
            theirs = file.header.made_with[name]
            if theirs == ours or self._may_differ(name, file.header):
                continue
            if name in ("tokenizer", "chat template"):
                difference = f"another {name}"
            else:
                difference = f"{name} = {theirs}, and the config has {ours}"
            raise UserError(
                f"sft.packed_path: {path} was made with {difference}. Change the config, or run "
                "`maester data pack` again."
            )
        return self._checked(file)

    def _may_differ(self, name: str, header: Header) -> bool:
        """Tells whether a packed file will do although it has another value for that setting."""
        if name == "sft.overlong":
            return self.settings.overlong == "auto"  # It was chosen when the file was packed.
        if name != "chat template" or header.format_version > 1:
            return False
        # Version 1 stored only the default template, and spelled `chatml` without tools.
        if self.settings.template == "chatml":
            return is_first_chatml(header.made_with[name], self.tokenizer, self.settings)
        return header.made_with[name] == self.template.texts["default"]

    def _checked(self, file: PackedFile) -> PackedFile:
        if (highest := file.header.highest_id) >= (size := self.rules.vocab_size):
            raise UserError(
                f"The conversations have the token id {highest}, which is not in the model's "
                f"vocabulary of {size:,}. Use a template whose tokens the model has."
            )
        return file

    def pack(self, files: list[DataFile], out: Path, say: Callable[[str], None]) -> Header:
        """Writes the conversations of those files to `out`. Their tokens wait in a scratch file."""
        tally = PackingTally(Overflow(self.seq_len))
        counts = tally.counts
        lengths: list[int] = []
        origins: list[int] = []
        rejected: list[bool] = []
        unit = "pair" if self.has_pairs else "conversation"
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=out.parent) as scratch:
                for origin, (ids, trained), is_rejected in self._kept(files, tally):
                    scratch.write(np.where(trained, ids, ~ids).tobytes())
                    lengths.append(len(ids))
                    origins.append(origin)
                    rejected.append(is_rejected)
                    if len(lengths) % 100_000 == 0:
                        say(f"Tokenized {len(lengths):,} conversations")
                if self.settings.overlong == "auto":
                    tally.overflow.require_small()
                if not lengths:
                    raise UserError(
                        f"{files[0].path}{' and the other files' if files[1:] else ''}: no "
                        f"{unit} is left to train on. {counts['dropped']:,} are longer than "
                        f"seq_len ({self.seq_len}), {counts['bad']:,} are bad, "
                        f"{tally.losses[_ALL_OFF]:,} have all their turns switched off, and "
                        f"{tally.losses[_REJECTED]:,} are marked as rejected answers."
                    )
                scratch.flush()
                tokens = np.asarray(np.memmap(scratch, np.int32, "r"))
                about = {
                    **{name: counts[name] for name in ("truncated", "dropped", "bad")},
                    "warnings": tally.warnings(unit),
                    "unused": sorted(tally.unused)[:_MOST_NAMED],
                    "files": [each for each in files if each.path not in tally.empty],
                    "places": [(each.source, each.path) for each in files],
                    "stop_tokens": sorted(map(self.template.id_of, tally.stops)),
                    "split": counts["split"],
                }
                sources = _source_numbers(files) if self.by_source else None
                return pack_tokens(
                    tokens,
                    np.array(lengths),
                    np.array(origins),
                    self.made_with,
                    about,
                    out,
                    sources,
                    np.array(rejected) if self.has_pairs else None,
                )

    def _records(self, path: str, columns: set[str]) -> Iterator[Record]:
        return read_records(path, columns, self.rules)

    def _written(self, value: Any) -> Rendered:
        return self.template.render(value)

    def _rendered(
        self, files: list[DataFile], tally: PackingTally
    ) -> Iterator[tuple[Record, Rendered]]:
        for number, file in enumerate(files):
            verdicts = Verdicts(self.rules.settings.keep_rejected_answers, self._verdict_keys)
            columns = {self.settings.conversation_column, *self.template.arguments}
            records = self._records(file.path, columns)
            is_empty = True
            for row, record in enumerate(records):
                is_empty = False
                if rendered := self._render(record, verdicts, tally):
                    yield record._replace(origin=row * len(files) + number), rendered
            verdicts.require_clear()
            if is_empty:
                tally.empty.append(file.path)

    def _render(self, record: Record, verdicts: Verdicts, tally: PackingTally) -> Rendered | None:
        """Applies the template, or returns None for a record that is left out."""
        try:
            value, is_rejected = verdicts.without_verdict(record.value(), record.location)
            if not is_rejected:
                return self._written(value)
            tally.lose([_REJECTED], record)
        except (BadRecord, RecursionError) as error:
            problem = error if isinstance(error, BadRecord) else BadRecord("it is too deep")
            skip_or_refuse(self.rules, record.location, problem)
            tally.counts["bad"] += 1
        return None

    def _runs(self, files: list[DataFile], tally: PackingTally) -> Iterator[list[Waiting]]:
        """Yields the samples in runs of a bounded size, however many a conversation has."""
        run, size = [], 0
        for record, rendered in self._rendered(files, tally):
            for sample in rendered.samples:
                run.append(Waiting(record, rendered, sample))
                size += len(sample)
                if len(run) == _SAMPLES_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
                    yield run
                    run, size = [], 0
        if run:
            yield run

    def _encoded(
        self, files: list[DataFile], tally: PackingTally
    ) -> Iterator[tuple[Waiting, Encoded | BadRecord]]:
        """Yields each sample with its tokens. A thread tokenizes as more are written."""
        runs = self._runs(files, tally)
        with ThreadPoolExecutor(1) as thread:
            run = next(runs, [])
            while run:
                encoded = thread.submit(self.template.encode, [each.sample for each in run])
                done, run = run, next(runs, [])
                yield from zip(done, encoded.result(), strict=True)

    def _kept(self, files: list[DataFile], tally: PackingTally) -> Iterator[Kept]:
        """Yields the samples to pack, and counts what became of each conversation."""
        for origin, samples in groupby(self._encoded(files, tally), lambda x: x[0].record.origin):
            kept = 0
            is_all_off = True
            for (record, rendered, sample), each in samples:
                if isinstance(each, BadRecord):
                    skip_or_refuse(self.rules, record.location, each)
                    tally.counts["bad"] += 1
                    is_all_off = False
                    break
                if not each.trained.any():
                    continue
                is_all_off = False
                if fitting := self._fitted(each, record, tally):
                    kept += 1
                    if kept == 1:
                        tally.lose(rendered.losses, record)
                        tally.unused |= rendered.unused
                    tally.stops |= sample.ends
                    yield Kept(origin, fitting)
            tally.counts["split"] += kept > 1
            if is_all_off:
                tally.lose([_ALL_OFF], record)

    def _fitted(self, whole: Encoded, record: Record, tally: PackingTally) -> Encoded | None:
        """Returns as much of a conversation as fits a sequence, or None if it is dropped."""
        tally.overflow.add(whole.trained, record.location)
        if len(whole.ids) <= self.seq_len:
            return whole
        if self.settings.overlong == "refuse":
            raise UserError(
                f"{record.location()}: the conversation has {len(whole.ids):,} tokens, more than "
                f'seq_len ({self.seq_len}). Raise that, or set sft.overlong = "truncate".'
            )
        cut = Encoded(whole.ids[: self.seq_len], whole.trained[: self.seq_len])
        is_kept = self._overlong == "truncate" and cut.trained.any()
        tally.counts["truncated" if is_kept else "dropped"] += 1
        return cut if is_kept else None


def _source_numbers(files: list[DataFile]) -> list[int]:
    """Returns the number of each file's source."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(each.source, len(numbers)) for each in files]


def has_left_out_rejected(header: Header) -> bool:
    """Tells whether any conversation was left out of that file for its rejected answer."""
    return any(_REJECTED in warning for warning in header.warnings)


def pack_tokens(
    tokens: Ids,
    lengths: Ids,
    origins: Ids,
    made_with: dict[str, Any],
    about: dict[str, Any],
    out: Path,
    sources: list[int] | None = None,
    rejected: NDArray[np.bool_] | None = None,
) -> Header:
    """Packs conversations into rows, writes them to `out`, and returns the file's header.

    `tokens` has the conversations end to end, with `~id` for a token that is not trained on.
    `about` has the header's fields that do not follow from them. With `sources`, which has the
    number of each file's source, no row mixes two sources. With `rejected`, which says which side
    of its pair each sample is on, the samples of one origin stay together.
    """
    seq_len = made_with["seq_len"]
    starts = lengths.cumsum() - lengths
    numbers = np.array(sources or [0])
    # A unit is what must stay in one row: a conversation's sample, or all those of a pair.
    begins_unit = np.diff(origins, prepend=-1) != 0
    if rejected is None:
        begins_unit[:] = True
    unit_lengths = np.add.reduceat(lengths, np.flatnonzero(begins_unit))
    source_of = numbers[origins[begins_unit] % len(numbers)]
    rows = np.empty(len(unit_lengths), np.int64)
    sizes_of_sources: list[tuple[int, int]] = []
    for source in range(numbers.max() + 1):
        own = unit_lengths[source_of == source]
        own_rows = (
            best_fit(own, seq_len)
            if made_with["sft.use_packed"] and len(own)
            else np.arange(len(own))
        )
        rows[source_of == source] = own_rows + sum(count for count, _ in sizes_of_sources)
        sizes_of_sources.append((int(own_rows.max(initial=-1)) + 1, int(own.sum())))
    rows = rows[begins_unit.cumsum() - 1]
    order = np.argsort(rows, kind="stable")
    firsts = rows[order].searchsorted(np.arange(rows.max() + 2))  # Of each row, in `order`.

    def groups() -> Iterator[dict[str, tuple[Any, Ids]]]:
        step = max(1, _WRITTEN_AT_ONCE // seq_len)
        for row in range(0, len(firsts) - 1, step):
            bounds = firsts[row : row + step + 1]
            members = order[bounds[0] : bounds[-1]]
            sizes = lengths[members]
            bounds = (bounds - bounds[0]).astype(np.int32)
            spans = zip(starts[members].tolist(), sizes.tolist(), strict=True)
            joined = np.concatenate([tokens[start : start + size] for start, size in spans])
            offsets = np.concatenate([[0], sizes.cumsum()])[bounds].astype(np.int32)
            yield {
                "input_ids": (np.maximum(joined, ~joined), offsets),
                "trained": (joined >= 0, offsets),
                "lengths": (sizes.astype(np.int32), bounds),
                "origins": (origins[members].astype(np.int64), bounds),
                **({} if rejected is None else {"rejected": (rejected[members], bounds)}),
            }

    digest = xxhash.xxh3_64(np.concatenate([lengths, rows]).astype("<i8").tobytes())
    if rejected is not None:
        digest.update(rejected.tobytes())
    trained = 0
    for start in range(0, len(tokens), _WRITTEN_AT_ONCE):
        part = tokens[start : start + _WRITTEN_AT_ONCE]
        digest.update(part.tobytes())
        trained += int(np.count_nonzero(part >= 0))
    header = Header(
        made_with,
        digest.hexdigest(),
        rows=len(firsts) - 1,
        conversations=len(unit_lengths),
        tokens=len(tokens),
        trained_tokens=trained,
        highest_id=int(max(tokens.max(), ~tokens.min())),
        sources=sizes_of_sources if sources else [],
        format_version=version_for(has_pairs=rejected is not None),
        **about,
    )
    write_packed(out, header, groups())
    return header
