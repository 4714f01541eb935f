"""Spoken questions and answers as a job's batches.

A sequence is one sample: the adapter's vectors, the answer, EOS and padding. The samples come in
an order that is new each epoch, and their spans of text follow from their numbers in the run.
Checkpoints hold that number, which makes both part of the stored format.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from maester.background import read_ahead
from maester.config.settings import IGNORED, INPUT_FEATURES
from maester.config.speech import SpeechSettings
from maester.data.copies import DataFile, check_held_out, repeats
from maester.data.dataset import POSITION_VERSION, Batch, Position, Provenance, own_samples
from maester.data.listing import short_names
from maester.data.spec import DatasetKind, DataSpec, pooling_warnings
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.seeds import derive_seed, shuffled
from maester.speech import records
from maester.speech.interleaving import choose_words, interleaved, text_ratio
from maester.speech.prepared import FORMAT_VERSION, PreparedFile, open_prepared
from maester.speech.sizes import Codes, Layout, encoder_width, layout_of, vectors_of

_CHECKED_AT_THE_START = 16


class SpeechSample(NamedTuple):
    features: records.Features
    targets: Codes
    """These are the answer's tokens, and EOS."""


@dataclass(frozen=True)
class SpeechSamples:
    """Makes samples of the rows of some prepared files, which it numbers through."""

    files: list[PreparedFile]
    settings: SpeechSettings
    layout: Layout
    tokenizer: Tokenizer
    seq_len: int

    def __len__(self) -> int:
        return int(self._ends[-1])

    def locate(self, number: int) -> tuple[PreparedFile, int]:
        """Returns the file that has that sample, and its row there."""
        index = int(np.searchsorted(self._ends, number, "right"))
        return self.files[index], number - int(self._ends[index]) + self.files[index].rows

    def sample(self, number: int, ratio: float, seed: int) -> SpeechSample:
        """Reads a sample. `ratio` of its answer's words are text, and the `seed` chooses which."""
        file, row = self.locate(number)
        record = file.read(row)
        settings = self.settings
        with records.blaming(file.location(row)):
            features = records.features_of(record[records.FEATURES], settings)
            answer = records.answer_of(record, self.layout)
            is_text = choose_words(len(answer.words), ratio, seed)
            ids = interleaved(
                answer, is_text, self.layout, settings.audio_token_offset, self._encode
            )
            records.check_sample_length(len(features), answer.frames.size, settings, self.seq_len)
        room = self.seq_len + 1 - vectors_of(len(features), settings)  # Text may be the longer.
        return SpeechSample(features, np.append(ids, self.tokenizer.eos or 0)[:room])

    def batch(self, samples: Sequence[SpeechSample | None], after: Position) -> Batch:
        """Makes a batch of those samples, with a sequence of padding alone for each None.

        The adapter's vector n has the id -1 - n. A label's source is 0 for text and 1 for audio.
        """
        settings = self.settings
        shape = len(samples), self.seq_len
        most = vectors_of(settings.max_audio_len, settings)
        width = settings.downsample * encoder_width(settings)
        features = np.zeros((len(samples), most, width), np.float16)
        ids, labels, documents, kinds = (np.full(shape, x, np.int64) for x in (0, IGNORED, -1, 0))
        for row, sample in enumerate(samples):
            if sample is None:
                continue
            features[row] = records.stacked(sample.features, settings, most)
            count = vectors_of(len(sample.features), settings)
            end = count - 1 + len(sample.targets)
            answered = slice(count - 1, end)
            ids[row, :end] = np.r_[-1 - np.arange(count), sample.targets[:-1]]
            labels[row, answered] = sample.targets
            documents[row, :end] = 0
            is_audio = sample.targets[:-1] >= settings.audio_token_offset
            kinds[row, answered] = np.r_[is_audio, is_audio[-1:].any()]  # EOS is like the last.
        positions = np.tile(np.arange(self.seq_len), (len(samples), 1))
        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return Batch(arrays | {"document_ids": documents, INPUT_FEATURES: features}, after, kinds)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def _ends(self) -> Codes:
        return np.cumsum([each.rows for each in self.files])


@dataclass(frozen=True)
class SpeechDataset:
    """Is the `Dataset` of a job that trains on spoken questions and answers."""

    samples: SpeechSamples
    seed: int
    global_batch: int
    last_step: int
    epochs: float | None
    """If set, it decides the last step."""
    may_restart: bool
    """Other files than a checkpoint's are then read from their start, and else refused."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.samples.tokenizer

    @property
    def files(self) -> list[DataFile]:
        return [each.file for each in self.samples.files]

    @property
    def sources(self) -> list[str]:
        return ["text", "audio"]

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"the recordings": f"{derive_seed(*(each.digest for each in self.files)):x}"}

    def provenance(self, batch: Batch, rows: Iterable[int]) -> list[list[Provenance]]:
        names = list(dict.fromkeys(each.source for each in self.files))
        shorts = dict(zip(names, short_names(names), strict=True))
        found = (self.samples.locate(batch.origins[row][0]) for row in rows)
        return [[Provenance(shorts[x.file.source], x.file.path, row)] for x, row in found]

    def batches(
        self, start: Position, size: int, rank: int = 0, ranks: int = 1
    ) -> Generator[Batch, None, None]:
        def read(done: int) -> Batch:
            first = start.samples + done * size
            step = start.steps + done + 1
            ratio = self._ratio(step, first + size)
            numbers = own_samples(first, size, rank, ranks)
            rows = list(map(self._row, numbers))
            samples = [
                self.samples.sample(row, ratio, derive_seed(self.seed, "spans", number))
                for row, number in zip(rows, numbers, strict=True)
            ]
            batch = self.samples.batch(samples, Position(first + size, steps=step))
            return replace(batch, origins=[[row] for row in rows])

        return read_ahead(read)

    def tokens_left(self, epochs: float, position: Position, trained: int) -> float:
        return (epochs * len(self.samples) - position.samples) * self.samples.seq_len

    def metrics(self, position: Position, total: Callable[[Any], Any]) -> dict[str, float]:
        epochs = round(position.samples / len(self.samples), 6)
        return {"text_ratio": self._ratio(position.steps, position.samples), "data/epochs": epochs}

    def save(self, position: Position) -> dict[str, Any]:
        return {
            "version": POSITION_VERSION,
            "speech_version": FORMAT_VERSION,
            "samples": position.samples,
            "steps": position.steps,
            "seed": self.seed,
            "text_ratio": self._ratio(max(1, position.steps), position.samples),
            "recordings": self.fingerprints["the recordings"],
        }

    def restore(self, saved: dict[str, Any]) -> tuple[Position, list[str]]:
        if "recordings" not in saved:
            raise UserError("It was not training on recordings, and the config has [speech].")
        if saved["speech_version"] > FORMAT_VERSION:
            raise UserError("A later Maester has saved it. Upgrade Maester.")
        if self.seed != saved["seed"]:
            raise UserError(f"seed is {self.seed}, but was {saved['seed']}.")
        samples = saved["samples"]
        warnings = []
        changed = "The recordings have changed"
        if saved["recordings"] != self.fingerprints["the recordings"]:
            if not self.may_restart:
                raise UserError(
                    f"{changed}. dataset.restart_changed_sources = true starts them anew."
                )
            samples = 0
            warnings.append(f"{changed}, and are read from their start.")
        was = saved.get("text_ratio", 1)
        now = self._ratio(saved["steps"] + 1, samples + self.global_batch)
        if now > was:
            warnings.append(
                f"The text ratio rises from {was:g} to {now:g}, as its schedule or the run "
                "has changed. To keep it down, lower speech.initial_text_ratio."
            )
        return Position(samples, steps=saved["steps"]), warnings

    def settings(self) -> dict[str, Any]:
        return {}

    def summary(self, tokens: int) -> list[str]:
        return [
            f"{self._epochs(tokens):,.2f} epochs to come, of {len(self.samples):,} spoken answers"
        ]

    def _epochs(self, tokens: int) -> float:
        return tokens / self.samples.seq_len / len(self.samples)

    def inspect(self, tokens: int, warn: Callable[[str], None]) -> Iterator[str]:
        for number in range(len(self.samples)):
            self.samples.sample(number, 0, 0)
        yield f"That is {self._epochs(tokens):,.2f} epochs of {len(self.samples):,} spoken answers."

    def decoded(self, sample: Mapping[str, list[int]]) -> dict[str, Any]:
        layout = self.samples.layout
        offset = self.samples.settings.audio_token_offset

        def shown(is_audio: bool, ids: list[int]) -> str:
            seconds = len(ids) / len(layout.order) / layout.frame_rate
            return f"[{seconds:.2f} s of audio]" if is_audio else self.tokenizer.decode(ids)

        labels = (each for each in sample["labels"] if each != IGNORED)
        runs = groupby(labels, key=lambda label: label >= offset)
        answer = "".join(shown(is_audio, list(run)) for is_audio, run in runs)
        vectors = sum(each < 0 for each in sample["input_ids"])
        return {"text": f"[a question of {vectors} vectors]{answer}", "trained": [answer]}

    def _ratio(self, step: int, taken: int) -> float:
        """Returns the text ratio of a step after which that many samples have been `taken`."""
        left = math.ceil(((self.epochs or 0) * len(self.samples) - taken) / self.global_batch)
        return text_ratio(
            self.samples.settings, step, step + left if self.epochs else self.last_step
        )

    def _row(self, sample: int) -> int:
        rows = len(self.samples)
        epoch, turn = divmod(sample, rows)
        return shuffled(turn, rows, derive_seed(self.seed, "recordings", epoch))


@dataclass(frozen=True)
class HeldOutSpeech:
    """Is a `HeldOut` whose answers are all audio, unless the text ratio never falls."""

    name: str
    samples: SpeechSamples
    rows: list[int]
    is_complete: bool
    labels: int = 0
    text_bytes: int = 0
    """This is the size in UTF-8 of what the answers say."""

    def sequences(self) -> int:
        return len(self.rows)

    def sample(self, number: int) -> SpeechSample:
        settings = self.samples.settings
        ratio = settings.initial_text_ratio if settings.no_decay else 0.0
        return self.samples.sample(self.rows[number], ratio, self.rows[number])

    def batch(self, rows: range) -> Batch:
        found = [self.sample(n) if n < len(self.rows) else None for n in rows]
        return self.samples.batch(found, Position())


def open_speech(
    spec: DataSpec, saved: dict[str, Any], data_ranks: int | None
) -> tuple[SpeechDataset, list[str]]:
    warnings = pooling_warnings(spec.settings, "speech")
    samples, notes = _samples(spec, spec.settings.data_dirs, "dataset.data_dirs")
    for n in range(min(len(samples), _CHECKED_AT_THE_START)):
        samples.sample(shuffled(n, len(samples), 0), 0, 0)
    data = SpeechDataset(
        samples,
        seed=spec.seed,
        global_batch=spec.global_batch_size,
        last_step=spec.last_step,
        epochs=spec.epochs,
        may_restart=spec.settings.restart_changed_sources,
    )
    return data, [*warnings, *notes, *repeats(data.files)]


def hold_out(
    spec: DataSpec, short: str, name: str, most: int, trained: list[DataFile]
) -> tuple[HeldOutSpeech, list[str]]:
    """Takes all samples, or a fair draw of `most` tokens with their padding, and checks each."""
    samples, warnings = _samples(spec, [name], "dataset.eval_dirs")
    check_held_out([each.file for each in samples.files], trained)
    count = min(len(samples), most // spec.seq_len or 1)
    rows = sorted(shuffled(n, len(samples), 0) for n in range(count))
    held_out = HeldOutSpeech(short, samples, rows, count == len(samples))
    labels = sum(len(held_out.sample(n).targets) for n in range(count))
    texts = (file.read(row, [records.TEXT]) for file, row in map(samples.locate, rows))
    size = sum(len(each[records.TEXT].encode()) for each in texts)
    return replace(held_out, labels=labels, text_bytes=size), warnings


def _samples(spec: DataSpec, names: list[str], setting: str) -> tuple[SpeechSamples, list[str]]:
    assert spec.speech
    settings = spec.speech.changed(encoder_dim=encoder_width(spec.speech))
    files, warnings = [], []
    for name in names:
        own_files, own_warnings = open_prepared(name, setting, settings)
        files += own_files
        warnings += own_warnings
    return SpeechSamples(
        files, settings, layout_of(settings), spec.tokenizer, spec.seq_len
    ), warnings


RECORDINGS = DatasetKind(open_speech, hold_out, "`maester data speech` prepares its data.")
