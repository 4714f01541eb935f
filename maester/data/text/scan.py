"""From a source's name to its slices. The constants here are part of the stored format."""

import hashlib
import heapq
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from maester.data.copies import empty_files, sample_of
from maester.data.file_cache import cached_map, known_objects, spread
from maester.data.formats.base import Access, Chunk, ChunkAddress, Document, Rules, reading
from maester.data.formats.custom import FORMATS
from maester.data.formats.lines import codec_of
from maester.data.listing import format_of, list_files
from maester.data.text.slices import SliceReader, filled, kind_of
from maester.data.text.source import FEW_SLICES, SLICES_PER_LANE, Numbers, Slicing, Source

SMALL_BYTES = 2**24
"""A source of up to this size is read whole at the start."""
_USUAL_BATCH_BYTES = 2**22


class _Summary(NamedTuple):
    """Describes a file in a way that holds for any number of lanes, so that it can be cached."""

    size: int
    digest: str
    is_empty: bool
    decoded: int
    most_slices: int
    access: int
    row_groups: int
    largest: int
    """This is the size of its largest row group."""
    fewest_slices: int


def scan_source(name: str, rules: Rules, lanes: int) -> Source:
    """Lists a source's files as a new job would, and scans them."""
    files, warnings = list_files(name, "dataset.data_dirs")
    return scan_files(name, files, warnings, rules, lanes)


def scan_files(
    name: str, files: list[str], warnings: list[str], rules: Rules, lanes: int
) -> Source:
    """Returns the source of those files. Only a small source has its records read for that."""
    reader = SliceReader(rules)
    kinds = set(map(kind_of, files))
    key = "summary", name, sorted(map(str, kinds)), rules.cache_key
    found = [_Summary(*x) for x in cached_map(partial(_summary, reader, rules), files, key)]
    empty = list(compress(files, (each.is_empty for each in found)))
    warnings = [*warnings, *empty_files(name, empty)]
    decoded, access = np.array([(each.decoded, each.access) for each in found], np.int64).T
    slicing = Slicing(int(decoded.sum()), lanes)
    slices = _slice_counts(dict(zip(files, found, strict=True)), slicing, reader)
    if slicing.total > SMALL_BYTES and (slices[access == Access.STREAM] > 2 * FEW_SLICES).any():
        warnings.append(
            f"{name} has too few compressed files or JSON arrays for {lanes} lanes, so each is "
            "decoded many times. If that is too slow, split them, or run `maester data tokenize`."
        )
    # Of the settings, only the one that the files need counts.
    how = dict.fromkeys(["megatron", *FORMATS], "")
    how |= {"text": rules.settings.text_documents, "flat": "flat"}
    needed = {how.get(kind or "", rules.settings.text_column) for kind in kinds}
    digests = bytes.fromhex("".join(each.digest for each in found))
    source = Source(
        name,
        fingerprint=hashlib.sha256(repr(sorted(needed)).encode() + digests).hexdigest()[:16],
        files=files,
        sizes=[each.size for each in found],
        digests=["" if each.is_empty else each.digest[:16] for each in found],
        decoded=decoded,
        access=access,
        first_slices=np.r_[0, slices.cumsum()],
        slicing=slicing,
        warnings=warnings,
        units=_units(files, found),
        objects=known_objects(files),
    )
    return source if slicing.total > SMALL_BYTES else _read_whole(source, reader, rules, lanes)


def _units(files: list[str], found: list[_Summary]) -> int:
    """Counts the row groups of Parquet files, and about the record batches of Arrow files."""
    kinds = zip(map(format_of, files), found, strict=True)
    return sum(
        each.row_groups if kind == "parquet" else each.size // _USUAL_BATCH_BYTES + 1
        for kind, each in kinds
        if kind in ("parquet", "arrow")
    )


def _summary(reader: SliceReader, rules: Rules, path: str) -> _Summary:
    with reading(path):
        size, digest = sample_of(path)
    numbers, table = filled(reader.describe(path, size))
    sizes, most, access = table.T
    has_several = len(numbers) > 1
    return _Summary(
        size,
        digest.hex(),
        _is_empty(rules, path, size, numbers.tolist()),
        decoded=int(sizes.sum()),
        most_slices=int(most.sum()),
        access=int(access.max(initial=0)),
        row_groups=len(numbers),
        largest=int(sizes.max(initial=0)),
        fewest_slices=int(Slicing(0, 0).slice_counts(sizes, most, access).sum())
        if has_several
        else 0,
    )


def _is_empty(rules: Rules, path: str, size: int, row_groups: list[int]) -> bool:
    """Tells whether a file has no records. Only a tiny file is read for that."""
    is_plain = format_of(path) in ("jsonl", "text") and not codec_of(path)
    if row_groups and size > (16 if is_plain else 2**12):
        return False
    reader = SliceReader(rules, open_streams=0).reader_of(path)  # Threads cannot share streams.
    with reading(path):
        chunks = [reader.read(ChunkAddress(path, each)) for each in row_groups]
    return all(each.is_last and not (each.documents or each.bad) for each in chunks)


def _slice_counts(files: dict[str, _Summary], slicing: Slicing, reader: SliceReader) -> Numbers:
    """Returns how many slices each file gives.

    A file is opened again only if the lanes may need its row groups cut finer than usual.
    """
    counts = {path: each.fewest_slices for path, each in files.items()}
    single = {path: each for path, each in files.items() if each.row_groups == 1}
    table = np.array([(x.decoded, x.most_slices, x.access) for x in single.values()], np.int64)
    counts |= zip(single, slicing.slice_counts(*table.reshape(-1, 3).T).tolist(), strict=True)

    def count(path: str) -> int:
        return int(
            slicing.slice_counts(*filled(reader.describe(path, files[path].size))[1].T).sum()
        )

    finer = [
        path
        for path, each in files.items()
        if each.row_groups > 1 and each.largest * slicing.lanes * SLICES_PER_LANE >= slicing.total
    ]
    counts |= zip(finer, spread(count, finer), strict=True)
    return np.array(list(counts.values()), np.int64)


def _read_whole(source: Source, reader: SliceReader, rules: Rules, lanes: int) -> Source:
    """Returns the source with all its documents in memory, and known by their digest."""
    whole = Chunk(rules)
    digest = hashlib.sha256()
    size = 0
    files = np.flatnonzero(source.decoded).tolist()
    chunks = ((file, chunk) for file in files for chunk in reader.all_of(source, file))
    for file, chunk in chunks:
        chunk.strip_delimiters()
        whole.documents += chunk.documents
        whole.marks += source.origins(file, chunk.marks)
        whole.empty += chunk.empty
        whole.bad += chunk.bad
        for content in map(_content, chunk.documents):
            digest.update(b"%d %b" % (len(content), content))
            size += len(content)
        if size > 4 * SMALL_BYTES:  # It was far more compressed than most.
            return source
    if whole.bad:
        source.warnings.append(f"{source.name} has {whole.bad:,} bad record(s), which are skipped.")
    dealt = _deal(list(map(len, whole.documents)), lanes)
    return replace(source, fingerprint=digest.hexdigest()[:16], whole=whole, dealt=dealt)


def _deal(lengths: list[int], lanes: int) -> list[list[int]]:
    """Deals documents into slices of about equal length, and as many slices for each lane.

    The longest document goes first, each into the slice that is shortest so far.
    """
    per_lane = np.clip(len(lengths) // (lanes * SLICES_PER_LANE), 1, SLICES_PER_LANE)
    dealt: list[list[int]] = [[] for _ in range(min(len(lengths), lanes * per_lane) or 1)]
    shortest = [(0, number) for number in range(len(dealt))]
    for document in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        length, number = shortest[0]
        heapq.heapreplace(shortest, (length + lengths[document], number))
        dealt[number].append(document)
    return dealt


def _content(document: Document) -> bytes:
    return document.encode() if isinstance(document, str) else document.astype("<i4").tobytes()
