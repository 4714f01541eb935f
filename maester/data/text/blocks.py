"""The blocks of a source that a process's lanes read, each lane's in their order.

Each epoch shuffles the slices and deals them out to the lanes, and a block's documents are
shuffled. Checkpoints hold places in this order, so it is part of the stored format.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import NamedTuple

from maester.data.formats.base import Access, Document, Piece
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.text.stripes import Stripe
from maester.errors import UserError
from maester.seeds import derive_seed, permutation, shuffled

_LEAST_ROOM = {Access.FREE: 2**16, Access.DECODE: 3 * 2**19, Access.STREAM: 2**62}
"""In characters. The costlier a block is to reach, the fewer times it may be read."""


class Place(NamedTuple):
    slice: int
    """Counts the lane's slices through all epochs."""
    block: int = 0
    document: int = 0


class Held(NamedTuple):
    """A block's documents from a place on, as many as there is room for."""

    place: Place
    documents: list[Document]
    origins: list[int]
    size: int
    """How many the whole block has. The next two count its other records."""
    empty: int
    bad: int
    done: float
    span: float
    """About how much of the slice comes before the block, and how much it is."""
    following: Place


class _Spot(NamedTuple):
    """Where a place lies in the files."""

    place: Place
    seed: int
    access: int
    file: int
    offset: int
    """In a stream. Else the same as `number`."""
    number: int
    """Of the slice in the source, unless it is a stripe."""
    stripe: Stripe | None = None


class Blocks:
    """What is decoded on the way to one lane's block is kept for the lanes that need it next."""

    def __init__(
        self,
        source: Source,
        seed: int,
        lanes: range,
        start_of: Callable[[int], Place],
        reader: SliceReader,
        room: int,
    ):
        self._source, self._seed, self._reader, self._room = source, seed, reader, room
        self._start_of = start_of
        self._unread: dict[int, _Spot] = {}
        self._ahead: dict[int, list[Held | UserError]] = {}
        self._fresh: set[int] = set()
        # Only where lanes share the cost of decoding must all be known before they read.
        if not source.whole and (source.access != Access.FREE).any():
            for lane in lanes:
                self._add(lane)

    def _add(self, lane: int) -> None:
        self._unread[lane], self._ahead[lane] = self._find(lane, self._start_of(lane)), []
        self._fresh.add(lane)

    def next_of(self, lane: int) -> Held:
        if lane not in self._ahead:
            self._add(lane)
        while not (ahead := self._ahead[lane]):
            for each in self._on_the_way(lane):
                self._read_for(each)
        if isinstance(held := ahead[0], UserError):
            raise held
        del ahead[0]
        self._fresh.discard(lane)
        if not ahead:
            self._unread[lane] = self._find(lane, held.following)
        return held

    def _read_for(self, lane: int) -> None:
        spot, ahead = self._unread.pop(lane), self._ahead[lane]
        try:
            ahead.append(held := self._read(spot))
        except UserError as error:  # It is for the sample that needs it.
            return ahead.append(error)
        # A resumed lane may be at the end of its block, and a stream cannot come back for the next.
        if lane in self._fresh and len(ahead) == 1 and spot.access == Access.STREAM:
            self._unread[lane] = self._find(lane, held.following)

    def _on_the_way(self, lane: int) -> list[int]:
        """The lanes to read for next, in the order of the file."""
        source, own = self._source, self._unread[lane]
        if own.access == Access.FREE:
            return [lane]
        if own.access == Access.STREAM:
            for each, spot in self._unread.items():  # So that none waits at the end of a file.
                while self._reader.streams.is_over(source.files[spot.file], spot.offset):
                    spot = self._unread[each] = self._find(each, _after_its_file(spot))
            if own is not self._unread[lane]:
                return []
            offsets = self._reader.streams.passed(source.files[own.file], own.offset)
        else:
            try:
                piece = self._reader.piece(source, own.number)
            except UserError:
                return [lane]
            offsets = range(own.number - piece.number, own.number - piece.number + piece.parts)
        near = (x for x in self._unread.items() if x[1].file == own.file and x[1].offset in offsets)
        lanes = [each for each, _ in sorted(near, key=lambda x: x[1].offset)]
        return lanes[:1] if own.access == Access.STREAM else lanes

    def _find(self, lane: int, place: Place) -> _Spot:
        source, stripes = self._source, self._source.stripes
        epoch, turn = divmod(place.slice * source.cut.lanes + lane, count := source.epoch_slices)
        order = derive_seed(self._seed, epoch)
        index = stripes.shuffled(turn, order) if stripes else shuffled(turn, count, order)
        seed = derive_seed(self._seed, epoch, index, place.block)
        if source.whole:
            return _Spot(place, seed, Access.FREE, 0, index, index)
        if stripes and index < stripes.count:
            stripe = stripes.stripe(index, place.block)
            return _Spot(place, seed, Access.STREAM, stripe.file, stripe.start, index, stripe)
        if stripes:
            file, index = stripes.other(index)
            index += int(source.first_slices[file])
        access, offset = int(source.access[file := source.file_of(index)]), index
        if access == Access.STREAM:
            offset = self._reader.piece(source, index, place.block).window[0]
        return _Spot(place, seed, access, file, offset, index)

    def _read(self, spot: _Spot) -> Held:
        source, place = self._source, spot.place
        if stripe := spot.stripe:
            piece = Piece(source.files[spot.file], 0, 0, 1, stripe=(stripe.start, stripe.stop))
            block = self._reader.read_piece(source, spot.file, piece)
            done, span, is_last = stripe.done, stripe.span, block.is_last or stripe.is_last
        else:
            block = self._reader.read(source, spot.number, place.block)
            done, span, is_last = place.block * block.span, block.span, block.is_last
        order = permutation(size := len(block.documents), spot.seed)[place.document :]
        documents = [block.documents[number] for number in order]
        room = max(self._room, _LEAST_ROOM[Access(spot.access)])
        if sum(map(len, block.documents)) > room:
            ends = list(itertools.accumulate(map(len, documents)))
            fitting = documents[: bisect.bisect(ends, room) or 1]
            # A view would keep the whole block's ids alive.
            documents = [each if isinstance(each, str) else each.copy() for each in fitting]
        if len(documents) < len(order):
            following = place._replace(document=place.document + len(documents))
        else:
            following = _after_its_file(spot) if is_last else Place(place.slice, place.block + 1)
        marks = [block.marks[number] for number in order[: len(documents)]]
        origins = marks if source.whole else source.origins(spot.file, marks)
        return Held(place, documents, origins, size, block.empty, block.bad, done, span, following)


def _after_its_file(spot: _Spot) -> Place:
    if spot.stripe and spot.stripe.next_share:
        return Place(spot.place.slice, spot.stripe.next_share)
    return Place(spot.place.slice + 1)
