"""Reading the chunks of a source for a process's lanes, each lane's in their order."""

import bisect
import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from maester.background import in_background
from maester.data.formats.base import Access, ChunkAddress, Document
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.text.stripes import Stripe
from maester.errors import UserError
from maester.seeds import derive_seed, permutation
from maester.storage.services import CONNECTIONS

_LEAST_ROOM = {Access.FREE: 2**16, Access.DECODE: 3 * 2**19, Access.STREAM: 2**62}
"""A lane may always hold this many characters of a chunk. The costlier a chunk is to reach, the
fewer times it may be read."""
_QUEUED_STRIPES = 8
"""A lane may lag this far behind others in an object's stream, before that is fetched again."""

_prefetching = threading.Semaphore(CONNECTIONS)


class Cursor(NamedTuple):
    """Points at a lane's next token in a source. Checkpoints store the fields in this order."""

    slice: int = 0
    """This counts the lane's slices, or its runs of them, through all epochs."""
    chunk: int = 0
    document: int = 0
    """This counts in the chunk's shuffled order."""
    token: int = 0
    tokens: int = 0
    """This and the next two count the tokens, empty records and bad records that it has passed."""
    empty: int = 0
    bad: int = 0
    progress: float = 0.0
    """This is `slice`, plus about the share of that slice which is done."""


class LaneChunk(NamedTuple):
    """Holds a chunk's shuffled documents from a cursor on, as many as the lane has room for."""

    start: Cursor
    documents: list[Document]
    origins: list[int]
    size: int
    """This counts the whole chunk's documents, and the next two count its other records."""
    empty: int
    bad: int
    done: float
    """About this share of the slice comes before the chunk."""
    span: float
    """The chunk is about this share of the slice."""
    following: Cursor
    """The lane goes on from here after these documents."""


class _LocatedCursor(NamedTuple):
    """Says where a cursor's chunk lies in the files."""

    cursor: Cursor
    seed: int
    """This shuffles the chunk's documents."""
    access: int
    file: int
    offset: int
    """This orders the chunks of a file. It is a byte in a stream, and else the slice's number."""
    slice: int
    """This is the slice's number in the source. It is not used if there is a `stripe`."""
    stripe: Stripe | None = None
    run: range | None = None
    """If the lane is dealt runs, the cursor's chunk counts these slices."""


class ChunkQueues:
    """Gives each lane its next chunk of one source.

    Reaching a chunk may mean decoding others' chunks on the way. Those are queued for their lanes,
    so that a file is decoded once for all of them.
    """

    def __init__(
        self,
        source: Source,
        seed: int,
        lanes: range,
        start_of: Callable[[int], Cursor],
        reader: SliceReader,
        room: int,
        most_ahead: int = 1,
    ):
        """`start_of` gives a lane's first cursor, and `room` the characters that it may hold.

        Of objects, a lane fetches up to `most_ahead` slices before it needs them.
        """
        self._source = source
        self._seed = seed
        self._start_of = start_of
        self._reader = reader
        self._room = room
        self._unread: dict[int, _LocatedCursor] = {}
        self._queues: dict[int, list[LaneChunk | UserError]] = {}
        self._most_ahead = most_ahead
        self._served = Counter[int]()
        self._prefetched: dict[int, set[tuple[int, int]]] = {}
        # Only where lanes share the cost of decoding or waiting must all be known before they read.
        if not source.whole and (source.objects or (source.access != Access.FREE).any()):
            for lane in lanes:
                self._add(lane)

    def next_of(self, lane: int) -> LaneChunk:
        if lane not in self._queues:
            self._add(lane)
        queue = self._queues[lane]
        while not queue:
            for each in self._lanes_on_the_way(lane):
                self._read_for(each)
        chunk = queue[0]
        if isinstance(chunk, UserError):
            raise chunk
        del queue[0]
        self._served[lane] += 1
        last = queue[-1] if queue else chunk
        if lane not in self._unread and isinstance(last, LaneChunk):
            self._expect(lane, last.following)
        return chunk

    def _add(self, lane: int) -> None:
        self._expect(lane, self._start_of(lane))
        self._queues[lane] = []

    def _expect(self, lane: int, cursor: Cursor) -> None:
        """Notes the chunk that the lane is to read next, and starts fetching it and some more."""
        located = self._unread[lane] = self._locate(lane, cursor)
        if self._source.whole or not self._source.objects:
            return
        coming = [located]
        # A lane that has read little may be slow, and then what it fetches early is wasted.
        count = min(self._most_ahead, 1 + self._served[lane] // 4)
        while len(coming) < count and not coming[-1].stripe:
            coming.append(self._locate(lane, _after_its_slice(coming[-1])))
        before = self._prefetched.get(lane, set())
        places = [(each.file, each.slice) for each in coming]
        self._prefetched[lane] = set(places)
        for file, index in places:
            if (file, index) not in before:  # The lane will meet any error itself.
                in_background(self._prefetch, file, index)

    def _prefetch(self, file: int, index: int) -> None:
        with _prefetching:
            self._reader.prefetch(self._source, file, index)

    def _read_for(self, lane: int) -> None:
        located = self._unread.pop(lane)
        queue = self._queues[lane]
        try:
            chunk = self._read(located)
        except UserError as error:  # It is raised at the sample that needs this chunk.
            queue.append(error)
            return
        queue.append(chunk)
        # A stream cannot come back for a lane that lags, or that resumes at the end of its chunk.
        most = _QUEUED_STRIPES if self._source.objects else 1 if self._served[lane] else 2
        if len(queue) < most and located.access == Access.STREAM:
            self._expect(lane, chunk.following)

    def _lanes_on_the_way(self, lane: int) -> list[int]:
        """Returns the lanes to read for next on the way to this one's chunk, in file order."""
        own = self._unread[lane]
        if own.access == Access.FREE:
            return [lane]
        if own.access == Access.STREAM:
            self._leave_ended_files()
            if own is not self._unread[lane]:
                return []
            offsets = self._reader.streams.passed(self._source.files[own.file], own.offset)
            return self._lanes_at(own.file, offsets)[:1]
        try:
            address = self._reader.address_of(self._source, own.slice)
        except UserError:
            return [lane]
        first_of_row_group = own.slice - address.number
        return self._lanes_at(
            own.file, range(first_of_row_group, first_of_row_group + address.parts)
        )

    def _lanes_at(self, file: int, offsets: range) -> list[int]:
        lanes = [
            lane
            for lane, located in self._unread.items()
            if located.file == file and located.offset in offsets
        ]
        return sorted(lanes, key=lambda lane: self._unread[lane].offset)

    def _leave_ended_files(self) -> None:
        """Moves on the lanes that wait beyond the end of a stream."""
        for lane, located in self._unread.items():
            while self._reader.streams.is_over(self._source.files[located.file], located.offset):
                located = self._unread[lane] = self._locate(lane, _after_its_file(located))

    def _locate(self, lane: int, cursor: Cursor) -> _LocatedCursor:
        source = self._source
        epoch, index = source.slice_at(lane, cursor.slice, self._seed)
        while source.runs and not source.runs.slices_of(index):
            cursor = Cursor(cursor.slice + 1)
            epoch, index = source.slice_at(lane, cursor.slice, self._seed)
        stripes = source.stripes_in(epoch, self._seed)
        seed = derive_seed(self._seed, epoch, index, cursor.chunk)
        if source.whole:
            return _LocatedCursor(cursor, seed, Access.FREE, file=0, offset=index, slice=index)
        if stripes and index < stripes.count:
            stripe = stripes.stripe(index, cursor.chunk)
            return _LocatedCursor(
                cursor, seed, Access.STREAM, stripe.file, stripe.start, slice=index, stripe=stripe
            )
        if stripes:
            file, index = stripes.other(index)
            index += int(source.first_slices[file])
        run = source.runs.slices_of(index) if source.runs else None
        if run:
            index = run[cursor.chunk]
        file = source.file_of(index)
        access = int(source.access[file])
        return _LocatedCursor(cursor, seed, access, file, offset=index, slice=index, run=run)

    def _read(self, located: _LocatedCursor) -> LaneChunk:
        source, cursor, stripe = self._source, located.cursor, located.stripe
        if stripe:
            address = ChunkAddress(source.files[located.file], stripe=(stripe.start, stripe.stop))
            chunk = self._reader.read_at(source, located.file, address)
            done, span = stripe.done, stripe.span
            is_last = chunk.is_last or stripe.is_last
        elif run := located.run:
            chunk = self._reader.read(source, located.slice)
            done, span = cursor.chunk / len(run), 1 / len(run)
            is_last = located.slice == run[-1]
        else:
            chunk = self._reader.read(source, located.slice, cursor.chunk)
            done, span = cursor.chunk * chunk.span, chunk.span
            is_last = chunk.is_last

        order = permutation(len(chunk.documents), located.seed)[cursor.document :]
        documents = [chunk.documents[number] for number in order]
        room = max(self._room, _LEAST_ROOM[Access(located.access)])
        if sum(map(len, chunk.documents)) > room:
            ends = list(itertools.accumulate(map(len, documents)))
            fitting = documents[: bisect.bisect(ends, room) or 1]
            # A view would keep the whole chunk's ids alive.
            documents = [each if isinstance(each, str) else each.copy() for each in fitting]

        if len(documents) < len(order):
            following = Cursor(cursor.slice, cursor.chunk, cursor.document + len(documents))
        elif is_last:
            following = _after_its_file(located)
        else:
            following = Cursor(cursor.slice, cursor.chunk + 1)
        marks = [chunk.marks[number] for number in order[: len(documents)]]
        return LaneChunk(
            start=cursor,
            documents=documents,
            origins=marks if source.whole else source.origins(located.file, marks),
            size=len(chunk.documents),
            empty=chunk.empty,
            bad=chunk.bad,
            done=done,
            span=span,
            following=following,
        )


def _after_its_slice(located: _LocatedCursor) -> Cursor:
    """Returns the start of the lane's next slice, which may be in the same run."""
    if located.run and located.slice != located.run[-1]:
        return Cursor(located.cursor.slice, located.cursor.chunk + 1)
    return Cursor(located.cursor.slice + 1)


def _after_its_file(located: _LocatedCursor) -> Cursor:
    """Returns the start of the slice's share of the next file, or else of the lane's next slice."""
    if located.stripe and located.stripe.next_share:
        return Cursor(located.cursor.slice, located.stripe.next_share)
    return Cursor(located.cursor.slice + 1)
