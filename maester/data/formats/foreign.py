"""Formats that Maester does not read, so that an error can name them."""

import re
from collections.abc import Collection
from pathlib import PurePath

from maester.data.formats.base import reading
from maester.errors import UserError
from maester.storage.paths import path_of

_BY_ENDING = {
    ending: name
    for name, endings in {
        "MosaicML Streaming (MDS) shards": ".mds",
        "tar archives, as of WebDataset": ".tar .tgz",
        "TFRecord files": ".tfrecord .tfrecords",
        "ArrayRecord files": ".array_record .arrayrecord",
        "Lance files": ".lance",
        "HDF5 files": ".h5 .hdf5",
        "ORC files": ".orc",
        "Avro files": ".avro",
        "Feather files": ".feather",
        "spreadsheets": ".xlsx .xls .ods",
        "databases": ".sqlite .db .duckdb .mdb",
        "pickles": ".pkl .pickle .pt .pth",
        "archives": ".zip .7z .rar",
        "files compressed with xz, bzip2 or LZ4": ".xz .bz2 .lz4",
        "CSV or TSV files, which are read only as conversations": ".csv .tsv",
    }.items()
    for ending in endings.split()
}
_DESCRIPTION = re.compile(r"(.*[-_.])?(index|manifest|meta|metadata|info|stats|features)\.json")


def refuse_foreign(source: str, data: Collection[str], others: Collection[str], known: str) -> None:
    """Refuses a source that is in another format, even if a file that describes it reads as data.

    `data` are the files with the `known` endings, and `others` the rest.
    """
    for path in data:
        if path.endswith("/index.json") and _is_of_litdata(path):  # Its chunks end in .bin.
            raise _refusal(source, "LitData chunks", path, known)
    if all(_DESCRIPTION.fullmatch(PurePath(path).name.lower()) for path in data):
        for path in sorted(others):
            for ending in PurePath(path.lower()).suffixes:
                if name := _BY_ENDING.get(ending.partition("-")[0]):
                    raise _refusal(source, name, path, known)


def _is_of_litdata(path: str) -> bool:
    with reading(path), path_of(path).open("rb") as file:
        return bool(re.match(rb'\s*\{\s*"chunks":\s*\[\s*\{\s*"chunk_bytes"', file.read(2**10)))


def _refusal(source: str, name: str, example: str, known: str) -> UserError:
    return UserError(
        f"{source} holds {name} (see {example}). Convert them to a format that Maester reads: "
        f"{known}."
    )
