"""Packing pairs of a chosen and a rejected answer, whose samples stay together in one sequence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from maester.data.chat.conversations import read_records
from maester.data.chat.packing import Kept, Packer, PackingTally, Waiting
from maester.data.chat.pairs import PAIR_COLUMNS, SIDES, pair_of
from maester.data.chat.template import Rendered
from maester.data.chat.tokens import Encoded
from maester.data.copies import DataFile
from maester.data.formats.base import BadRecord, skip_or_refuse
from maester.data.formats.json_records import Record
from maester.errors import UserError


@dataclass(frozen=True)
class PairPacker(Packer):
    """Turns files of pairs into a packed file. A pair is kept whole or not at all."""

    has_pairs: ClassVar[bool] = True
    _verdict_keys: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if self.settings.overlong == "truncate":
            raise UserError(
                'sft.overlong = "truncate" does not apply to pairs, as a cut answer is not the one '
                'that was judged. Remove it, or set it to "drop".'
            )

    @property
    def _overlong(self) -> str:
        return self.settings.overlong

    def _records(self, path: str, columns: set[str]) -> Iterator[Record]:
        return read_records(path, columns, self.rules, texts=PAIR_COLUMNS)

    def _written(self, value: Any) -> Rendered:
        """Writes out both sides. The chosen one's samples come first."""
        sides = pair_of(value, self.settings.conversation_column, self.template.arguments)
        chosen, rejected = map(self.template.render_conversation, sides)
        return Rendered(
            [*chosen.samples, *(replace(each, is_rejected=True) for each in rejected.samples)],
            chosen.losses | rejected.losses,
            chosen.unused | rejected.unused,
        )

    def _kept(self, files: list[DataFile], tally: PackingTally) -> Iterator[Kept]:
        overlong: list[tuple[int, Callable[[], str]]] = []
        for _, group in groupby(self._encoded(files, tally), lambda x: x[0].record.origin):
            samples = list(group)
            record, rendered, _ = samples[0][0]
            try:
                pair = _checked_pair(samples)
            except BadRecord as problem:
                skip_or_refuse(self.rules, record.location, problem)
                tally.counts["bad"] += 1
                continue
            if (length := sum(len(each.tokens.ids) for each in pair)) > self.seq_len:
                overlong.append((length, record.location))
                continue
            tally.lose(rendered.losses, record)
            tally.unused |= rendered.unused
            tally.stops.update(*(each.ends for each in rendered.samples))
            tally.counts["split"] += len(pair) > 2
            yield from pair
        if overlong:
            self._leave_out(overlong, tally)

    def _leave_out(
        self, overlong: list[tuple[int, Callable[[], str]]], tally: PackingTally
    ) -> None:
        """Counts or refuses the pairs that are too long, given their lengths and locations."""
        if self._overlong == "drop":
            tally.counts["dropped"] += len(overlong)
            return
        length, location = overlong[0]
        problem = (
            f"the pair has {length:,} tokens with the prompt before each answer, more than seq_len "
            f"({self.seq_len}). {len(overlong):,} pair(s) are too long, and seq_len = "
            f"{max(size for size, _ in overlong)} fits all. Raise that, or set sft.overlong = "
            '"drop"'
        )
        if self._overlong == "refuse":
            raise UserError(f"{location()}: {problem}.")
        skip_or_refuse(self.rules, location, BadRecord(problem))
        tally.counts["bad"] += len(overlong)


def _checked_pair(samples: list[tuple[Waiting, Encoded | BadRecord]]) -> list[Kept]:
    """Returns a pair's samples that have labels, or raises `BadRecord` if it can teach nothing."""
    pair = []
    for waiting, tokens in samples:
        if isinstance(tokens, BadRecord):
            raise tokens
        if tokens.trained.any():
            pair.append(Kept(waiting.record.origin, tokens, waiting.sample.is_rejected))
    chosen, rejected = (
        [_up_to_last_label(each.tokens) for each in pair if each.is_rejected == is_rejected]
        for is_rejected in (False, True)
    )
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if not side:
            raise BadRecord(f"all of the pair's {name!r} is switched off")
    if chosen == rejected:
        raise BadRecord("'chosen' and 'rejected' are the same once the template has written them")
    return pair


def _up_to_last_label(tokens: Encoded) -> list[int]:
    return tokens.ids[: np.flatnonzero(tokens.trained)[-1] + 1].tolist()
