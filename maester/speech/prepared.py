"""Parquet files of features and codes: writing them, and reading any row."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from maester.config.speech import SpeechSettings
from maester.data.copies import DataFile, sample_of
from maester.data.formats.base import reading
from maester.data.formats.tables import arrow_input
from maester.data.listing import format_of, list_files
from maester.errors import UserError
from maester.files import pop_format_version, read_stored, replacing, writing
from maester.speech.identity import MODELS, checksum_key, conflicts, identity
from maester.speech.records import (
    CODES,
    FEATURES,
    PREPARED,
    TEXT,
    TIMES,
    Answer,
    Features,
    answer_of,
    features_of,
    row_of,
)
from maester.speech.sizes import layout_of
from maester.storage import catalog
from maester.storage.paths import AnyPath, path_of
from maester.urls import absolute

FORMAT_VERSION = 1
STAMP_FILE = ".maester-speech.json"
"""Each folder that `maester data speech` writes has this file, which lists its parts."""
_KEY = b"maester-speech"
_GROUP_BYTES, _LARGE_GROUP_BYTES = 2**20, 2**26

Row = tuple[Features, Answer]
Recordings = dict[str, str]
"""This has the checksum of each of a row's audio files, by the path that its record gives."""


def made_with(settings: SpeechSettings) -> dict[str, Any]:
    return identity(settings) | {"codes in a frame": len(layout_of(settings).order)}


def write_part(
    path: Path,
    by_record: dict[int, Row],
    recordings: dict[int, Recordings],
    settings: SpeechSettings,
) -> None:
    """Writes rows by their records' numbers, in row groups so small that one is quick to read."""
    rows = [by_record[number] for number in sorted(by_record)]
    sizes = sorted(
        [number, len(question), answer.frames.size]
        for number, (question, answer) in by_record.items()
    )
    frame = pa.list_(pa.float16(), settings.encoder_dim or 1)
    features = [pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), type=frame) for x, _ in rows]
    ends = pa.array(np.cumsum([0, *map(len, features)]), pa.int32())
    columns = {
        FEATURES: pa.ListArray.from_arrays(
            ends, pa.concat_arrays([pa.array([], frame), *features])
        ),
        CODES: pa.array([x.frames.ravel() for _, x in rows], pa.list_(pa.int32())),
        TEXT: pa.array([" ".join(x.words) for _, x in rows], pa.string()),
        TIMES: pa.array([x.times.tolist() for _, x in rows], pa.list_(pa.list_(pa.float64()))),
    }
    stamp = {"format_version": FORMAT_VERSION, **made_with(settings), "sizes": sizes}
    stamp["recordings"] = [recordings[number] for number in sorted(by_record)]
    table = pa.table(columns, metadata={_KEY: json.dumps(stamp)})
    size = max(1, _GROUP_BYTES * len(rows) // max(1, table.nbytes))
    with writing(path), replacing(path) as partial:
        pq.write_table(table, partial, size, use_dictionary=False, write_page_checksum=True)


def sizes_in(part: Path) -> list[list[int]]:
    """Returns each row's record number within the part, encoder frames and audio tokens."""
    if not part.exists():
        return []
    sizes = _stamp_of(str(part)).get("sizes", [])
    if len(sizes) != rows_in(part):
        raise UserError(f"{part} has been changed. Remove it, or give another OUT.")
    return sizes


def recordings_in(part: Path) -> list[Recordings] | None:
    """Returns each row's audio files, or None if the part was written without their checksums."""
    return _stamp_of(str(part)).get("recordings") if part.exists() else []


def rows_in(part: AnyPath) -> int:
    with reading(str(part)):
        return pq.read_metadata(arrow_input(str(part))).num_rows


def read_rows(part: Path, settings: SpeechSettings, wanted: dict[int, int]) -> dict[int, Row]:
    """Reads the rows whose numbers are the values of `wanted`, and returns them under its keys."""
    with reading(str(part)), pq.ParquetFile(part, page_checksum_verification=True) as file:
        table = file.read()
    layout = layout_of(settings)
    found = {key: row_of(table, row) for key, row in wanted.items()}
    return {
        key: (features_of(x[FEATURES], settings), answer_of(x, layout)) for key, x in found.items()
    }


@dataclass(frozen=True)
class PreparedFile:
    file: DataFile
    rows: int
    checksums: dict[str, str] = field(hash=False)
    """These are of the weights of the `encoder` and the `codec`, if local folders made the file."""

    def read(self, row: int, columns: Sequence[str] = PREPARED) -> dict[str, Any]:
        with reading(self.file.path):
            ends = _footer(self.file)[1]
            group = int(np.searchsorted(ends, row, "right"))
            table = _group(self.file, group, tuple(columns))
        return row_of(table, row - int(ends[group]) + len(table))

    def location(self, row: int) -> str:
        return f"{self.file.path}, row {row + 1}"


@lru_cache(64)
def _footer(file: DataFile) -> tuple[Any, Any]:
    """Returns a file's metadata, and the row at which each of its groups ends."""
    metadata = pq.read_metadata(arrow_input(file.path))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return metadata, np.cumsum([each.num_rows for each in groups])


@lru_cache(2)
def _group(file: DataFile, number: int, columns: tuple[str, ...]) -> Any:
    metadata = _footer(file)[0]
    with pq.ParquetFile(
        arrow_input(file.path), metadata=metadata, page_checksum_verification=True
    ) as parquet:
        return parquet.read_row_group(number, list(columns))


def open_prepared(
    name: str, setting: str, settings: SpeechSettings
) -> tuple[list[PreparedFile], list[str]]:
    """Returns those of a source's files that have rows, and warnings."""
    source = catalog.pinned(absolute(name))
    wanted = made_with(settings)
    if (path_of(source) / STAMP_FILE).exists():
        _require_all_parts(path_of(source))
    paths, warnings = list_files(source, setting, json_is_data=True)
    for folder in {path_of(path).parent for path in paths} - {path_of(source)}:
        if (folder / STAMP_FILE).exists():
            _require_all_parts(folder)
    found = []
    largest = 0
    for path in paths:
        with reading(path):
            metadata = pq.read_metadata(arrow_input(path)) if format_of(path) == "parquet" else None
            digest = sample_of(path)[1]
        if not (metadata and {*PREPARED} <= {*metadata.schema.to_arrow_schema().names}):
            raise UserError(
                f"{setting}: {path} is no Parquet file with {', '.join(PREPARED)}. Run `maester "
                "data speech CONFIG OUT`, and train on what that writes."
            )
        stamp = check_made_with(path, wanted)
        if any(recordings := stamp.get("recordings", [])):
            # The bytes that were sampled may not show that one row was encoded again.
            digest = hashlib.sha256(digest + json.dumps(recordings).encode()).digest()
        file = DataFile(path, digest[:8].hex(), source=source)
        checksums = {x: stamp[checksum_key(x)] for x in MODELS if checksum_key(x) in stamp}
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        largest = max([largest, *(each.total_byte_size for each in groups)])
        if metadata.num_rows:
            found.append(PreparedFile(file, metadata.num_rows, checksums))
    if not found:
        raise UserError(f"{setting}: {name} has no records.")
    if largest > _LARGE_GROUP_BYTES:
        warnings.append(
            f"Each sample of {name} is read with its row group, of up to {largest >> 20} MiB. "
            "`maester data speech` writes it in small ones."
        )
    return found, warnings


def check_made_with(path: str, wanted: dict[str, Any]) -> dict[str, Any]:
    """Refuses a file that names another encoder or codec, and returns what it says of itself."""
    stamp = _stamp_of(path)
    if differences := conflicts(wanted, stamp):
        key, (ours, theirs) = next(iter(differences.items()))
        raise UserError(
            f"{path}, row 1: its {key} is {theirs}, and that of [speech] is {ours}. "
            "Change that setting, or run `maester data speech` on the recordings again."
        )
    return stamp


def _stamp_of(path: str) -> dict[str, Any]:
    with reading(path):
        metadata = (
            pq.read_schema(arrow_input(path)).metadata if format_of(path) == "parquet" else None
        )
    if not (metadata and _KEY in metadata):
        return {}
    stamp = json.loads(metadata[_KEY])
    pop_format_version(stamp, FORMAT_VERSION, path_of(path))
    return stamp


def _require_all_parts(folder: AnyPath) -> None:
    parts = read_stored(folder / STAMP_FILE, FORMAT_VERSION)["parts"]
    if not all((folder / name).exists() for name in parts):
        raise UserError(f"{folder} is not complete. Run its `maester data speech` again.")
