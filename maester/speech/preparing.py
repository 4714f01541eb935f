"""`maester data speech`: from recordings to features and codes, part by part."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
import xxhash

from maester.config import Config
from maester.data.formats.base import BadRecord, Rules, file_digest, reading, skip_or_refuse
from maester.data.formats.json_records import Record, json_records
from maester.data.formats.tables import arrow_input, open_arrow
from maester.data.listing import format_of, list_files
from maester.errors import UserError
from maester.files import read_json, write_json, writing
from maester.speech import prepared, records
from maester.speech.encoding import Encoding, recording_files
from maester.speech.identity import conflicts
from maester.speech.prepared import Recordings
from maester.speech.records import ANSWER, QUESTION
from maester.storage.paths import AnyPath, path_of
from maester.urls import absolute

PART_RECORDS = 128
_COLUMNS = (QUESTION, ANSWER, *records.PREPARED)


class Preparation:
    """Prepares one source in parts. A part's file appears only once it is done."""

    def __init__(self, name: str, setting: str, folder: Path, config: Config, encoding: Encoding):
        self.folder = folder
        self._encoding = encoding
        self._rules = Rules(config.dataset, vocab_size=0)
        paths, self.warnings = list_files(absolute(name), setting, json_is_data=True)
        for path in paths:
            prepared.check_made_with(path, encoding.made_with)
        self._counts = {path: self._count(path) for path in paths}
        self.records = sum(self._counts.values())
        if not self.records:
            raise UserError(f"{setting}: {name} has no records.")
        self._stamp = {
            "format_version": prepared.FORMAT_VERSION,
            "files": [file_digest(path, "sha256") for path in paths],
            "folders": [str(path_of(path).parent.resolve()) for path in paths],
            **encoding.made_with,
            "parts": [part.name for path in paths for part in self._parts(path)],
        }
        stamp = folder / prepared.STAMP_FILE
        before = read_json(stamp) if stamp.is_file() else {}
        is_used = folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*")))
        if is_used and (not before or conflicts(before, self._stamp)):
            raise UserError(
                f"{folder} holds other files, or those of other recordings, another folder, "
                "another encoder or another codec. Remove it, or give another OUT."
            )
        self._stamp = before | self._stamp  # Weights that are absent now keep their checksums.
        self.changed = 0
        """This counts the finished records whose recordings have changed since."""
        self._kept: dict[Path, dict[int, int]] = {}
        self._recordings: dict[Path, dict[int, Recordings]] = {}
        for path in paths:
            self._find_kept_rows(path)

    def check(self) -> None:
        """Refuses a bad record before hours have gone into those before it."""
        if self._rules.settings.skip_bad_records:
            return
        for path, _, missing in self._missing():
            for record in missing.values():
                try:
                    self._encoding.check(record.value(), path_of(path).parent)
                except BadRecord as error:
                    skip_or_refuse(self._rules, record.location, error)

    def run(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Encodes the records that no part has, and yields after each."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / prepared.STAMP_FILE, self._stamp)
        for path, part, missing in self._missing():
            rows = {}
            kept = self._kept[part]
            recordings = dict(self._recordings[part])
            folder = path_of(path).parent
            for number, record in missing.items():
                try:
                    # The checksums come first, so that a rerun sees a change during the encoding.
                    value = record.value()
                    recordings[number] = _checksums(recording_files(value), folder)
                    rows[number] = self._encoding.encode(value, folder)
                except BadRecord as error:
                    skip_or_refuse(self._rules, record.location, error)
                    warn(f"{record.location()} is left out: {error}.")
                yield
            if rows or not part.exists() or len(kept) < prepared.rows_in(part):
                settings = self._encoding.settings
                if kept:
                    rows |= prepared.read_rows(part, settings, kept)
                prepared.write_part(part, rows, recordings, settings)

    def done(self) -> int:
        """Returns how many records earlier runs have finished."""
        return sum(map(len, self._kept.values()))

    def left_out(self) -> int:
        """Returns how many records were left out. Call this once all parts are written."""
        if not (kept := sum(map(prepared.rows_in, self._kept))):
            raise UserError(f"All records of {self.folder} were left out. See the warnings.")
        return self.records - kept

    def _find_kept_rows(self, path: str) -> None:
        """Finds the finished rows of a file that are within the limits and still up to date.

        A recording that is gone does not count as changed, since its row may be all that is left.
        """
        folder = path_of(path).parent
        unread = enumerate(self._records(path))
        for index, part in enumerate(self._parts(path)):
            sizes, stored = prepared.sizes_in(part), prepared.recordings_in(part)
            self._kept[part], self._recordings[part] = {}, {}
            for row, (number, frames, tokens) in enumerate(sizes):
                if not self._encoding.fits(frames, tokens):
                    continue
                if stored is None:
                    record = next(x for at, x in unread if at == index * PART_RECORDS + number)
                    recordings = _checksums_unless_newer(record, folder, part)
                else:
                    recordings = stored[row]
                    if conflicts(recordings, _checksums(recordings, folder)):
                        self.changed += 1
                        continue
                self._kept[part][number] = row
                self._recordings[part][number] = recordings

    def _parts(self, path: str) -> list[Path]:
        file = list(self._counts).index(path)
        count = math.ceil(self._counts[path] / PART_RECORDS)
        return [self.folder / f"part-{file:05}-{number:06}.parquet" for number in range(count)]

    def _missing(self) -> Iterator[tuple[str, Path, dict[int, Record]]]:
        """Yields each unfinished part with its file, and its missing records by their numbers."""
        for path, count in self._counts.items():
            parts = {part: self._kept[part] for part in self._parts(path)}
            found = iter([]) if sum(map(len, parts.values())) == count else self._records(path)
            for part, kept in parts.items():
                batch = enumerate(islice(found, PART_RECORDS))
                if missing := {number: x for number, x in batch if number not in kept}:
                    yield path, part, missing

    def _count(self, path: str) -> int:
        if format_of(path) == "parquet":
            return prepared.rows_in(path_of(path))
        return sum(1 for _ in self._records(path))

    def _records(self, path: str) -> Iterator[Record]:
        if (kind := format_of(path)) not in ("jsonl", "parquet", "arrow"):
            raise UserError(f"{path} cannot hold records. Give JSON Lines, JSON, Parquet or Arrow.")
        with reading(path):
            if kind == "jsonl":
                yield from json_records(path, self._rules)
                return
            is_arrow = kind == "arrow"
            number = 0
            tables = (
                [open_arrow(path).read_all()]
                if is_arrow
                else pq.ParquetFile(arrow_input(path)).iter_batches(16)
            )
            for table in tables:
                own = table.select([x for x in table.schema.names if x in _COLUMNS])
                for row in range(len(table)):
                    number += 1
                    location = partial("{}, row {}".format, path, number)
                    yield Record(location, partial(records.row_of, own, row))


def _checksums(names: Iterable[str], folder: AnyPath) -> Recordings:
    """Returns the checksums of those recordings that can be read."""
    found = {}
    for name in names:
        with suppress(OSError, ValueError), (folder / name).open("rb") as file:
            found[name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return found


def _checksums_unless_newer(record: Record, folder: AnyPath, part: Path) -> Recordings:
    """Returns the checksums of a record's recordings for a part that has none.

    Only the files' times can show a change then, and a mere copy changes those too. Writing the
    part again would keep the jobs that read it from going on, so the user has to decide.
    """
    found = _checksums(recording_files(record.value()), folder)
    for name in found:
        file = folder / name
        if isinstance(file, Path) and file.stat().st_mtime_ns > part.stat().st_mtime_ns:
            raise UserError(
                f"{record.location()}: {folder / name} is newer than {part}, which was made from "
                "it. If the recording has changed, remove that part or give another OUT. If the "
                f"recordings were only copied, run `touch {part.parent}/*.parquet`."
            )
    return found
