"""`maester data speech`: from recordings to features and codes, part by part."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq

from maester.config import Config
from maester.data.formats.base import BadRecord, Rules, file_digest, reading, skip_or_refuse
from maester.data.formats.json_records import Record, json_records
from maester.data.formats.tables import open_arrow
from maester.data.listing import format_of, list_files
from maester.errors import UserError
from maester.files import read_json, write_json, writing
from maester.speech import prepared, records
from maester.speech.encoding import Encoding
from maester.speech.identity import conflicts
from maester.speech.records import ANSWER, QUESTION

PART_RECORDS = 128
_COLUMNS = (QUESTION, ANSWER, *records.PREPARED)


class Preparation:
    """One source's. A part is named last, and so is there only when it is done."""

    def __init__(self, name: str, setting: str, folder: Path, config: Config, encoding: Encoding):
        self.folder, self._encoding, self._skips = folder, encoding, config.dataset.skip_bad_records
        self._rules = Rules(config.dataset, vocab_size=0)
        paths, self.warnings = list_files(str(Path(name).absolute()), setting, json_is_data=True)
        for path in paths:
            prepared.check_made_with(path, encoding.made_with)
        self._counts = {path: self._count(path) for path in paths}
        self.records = sum(self._counts.values())
        if not self.records:
            raise UserError(f"{setting}: {name} has no records.")
        self._stamp = {
            "format_version": prepared.FORMAT_VERSION,
            "files": [file_digest(path, "sha256") for path in paths],
            "folders": [str(Path(path).parent.resolve()) for path in paths],
            **encoding.made_with,
            "parts": [part.name for path in paths for part in self._parts(path)],
        }
        stamp = folder / prepared.STAMP_FILE
        limits = [encoding.seq_len, encoding.settings.max_audio_len]
        before = read_json(stamp) if stamp.is_file() else {}
        self._stay_out = before.pop("limits", None) == limits and self._skips
        """Else the records that an earlier run has left out get another try."""
        is_used = folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*")))
        if is_used and (not before or conflicts(before, self._stamp)):
            raise UserError(
                f"{folder} holds other files, or those of other recordings, another folder, "
                "another encoder or another codec. Remove it, or give another OUT."
            )
        self._stamp["limits"] = limits

    def check(self) -> None:
        """Refuse a bad record before hours have gone into those before it."""
        for path, _, batch in self._missing() if not self._skips else []:
            for record in batch:
                try:
                    self._encoding.check(record.value(), Path(path).parent)
                except BadRecord as error:
                    skip_or_refuse(self._rules, record.place, error)

    def run(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Write the missing parts. Yields after each record."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            # First, as under the new limits a later run would take them for done.
            for part, count in self._all_parts().items():
                if not self._is_done(part, count):
                    part.unlink(missing_ok=True)
            write_json(self.folder / prepared.STAMP_FILE, self._stamp)
        for path, part, batch in self._missing():
            rows = []
            for record in batch:
                try:
                    rows.append(self._encoding.encode(record.value(), Path(path).parent))
                except BadRecord as error:
                    skip_or_refuse(self._rules, record.place, error)
                    warn(f"{record.place()} is left out: {error}.")
                yield
            prepared.write_part(part, rows, self._encoding.settings)

    def done(self) -> int:
        """The records of the parts that need no more work."""
        return sum(count for part, count in self._all_parts().items() if self._is_done(part, count))

    def left_out(self) -> int:
        """Once all parts are there."""
        if not (kept := sum(map(_rows_in, self._all_parts()))):
            raise UserError(f"All records of {self.folder} were left out. See the warnings.")
        return self.records - kept

    def _is_done(self, part: Path, records: int) -> bool:
        return part.exists() and (self._stay_out or _rows_in(part) == records)

    def _all_parts(self) -> dict[Path, int]:
        return {x: count for path in self._counts for x, count in self._parts(path).items()}

    def _parts(self, path: str) -> dict[Path, int]:
        """Each with its number of records."""
        file, count = list(self._counts).index(path), self._counts[path]
        return {
            self.folder / f"part-{file:05}-{number:06}.parquet": min(PART_RECORDS, count - first)
            for number, first in enumerate(range(0, count, PART_RECORDS))
        }

    def _missing(self) -> Iterator[tuple[str, Path, list[Record]]]:
        for path in self._counts:
            parts = {part: self._is_done(part, count) for part, count in self._parts(path).items()}
            found = iter([]) if all(parts.values()) else self._records(path)
            for part, is_done in parts.items():
                if (batch := list(islice(found, PART_RECORDS))) and not is_done:
                    yield path, part, batch

    def _count(self, path: str) -> int:
        with reading(path):
            if format_of(path) == "parquet":
                return pq.read_metadata(path).num_rows
        return sum(1 for _ in self._records(path))

    def _records(self, path: str) -> Iterator[Record]:
        if (kind := format_of(path)) not in ("jsonl", "parquet", "arrow"):
            raise UserError(f"{path} cannot hold records. Give JSON Lines, JSON, Parquet or Arrow.")
        with reading(path):
            if kind == "jsonl":
                yield from json_records(path, self._rules)
                return
            is_arrow, number = kind == "arrow", 0
            tables = (
                [open_arrow(path).read_all()] if is_arrow else pq.ParquetFile(path).iter_batches(16)
            )
            for table in tables:
                own = table.select([x for x in table.schema.names if x in _COLUMNS])
                for row in range(len(table)):
                    place = partial("{}, row {}".format, path, number := number + 1)
                    yield Record(place, partial(records.row_of, own, row))


def _rows_in(part: Path) -> int:
    with reading(str(part)):
        return pq.read_metadata(part).num_rows
