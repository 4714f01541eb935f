"""Token ids end to end: nanoGPT's and llm.c's `.bin`, OLMo's `.npy` and datatrove's `.ds`.

datatrove's index says where documents end. In the other files BOS and EOS do.
"""

import bisect
import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from maester.data.formats.arrays import mapped_bytes, prefetch_values, view_of
from maester.data.formats.base import Chunk, ChunkAddress, Ids, RowGroupInfo, Rules
from maester.errors import UserError, first_line
from maester.storage.paths import path_of

METADATA = ".metadata"
_LLM_C_HEADER = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
"""The keys are the first number of an llm.c header. Its third number counts the tokens."""
_LLM_C_TOKENIZERS = {
    20240520: "GPT-2 (by its llm.c header)",
    20240801: "Llama 3 (by its llm.c header)",
}
_LARGEST_VOCABULARY = 2**19
_STRIDE = 2**14
"""This many tokens are searched at a time. Without BOS and EOS, they make one document."""


class FlatReader:
    def __init__(self, rules: Rules):
        self._rules = rules
        self._has_documents = False
        self._delimiters = [each for each in (rules.bos, rules.eos) if each is not None]
        self._mapped = lru_cache(4)(self._map)

    def describe(self, path: str, size: int) -> list[RowGroupInfo]:
        ids, ends = self._mapped(path)
        self._check(path, ids, ends)
        return [RowGroupInfo(ids.nbytes, len(ids))]

    def read(self, address: ChunkAddress) -> Chunk:
        """Returns the documents that begin in the slice."""
        chunk = Chunk(self._rules)
        ids, ends = self._mapped(address.path)
        start, stop = address.share_of(len(ids))
        prefetch_values(ids, start - 1, stop + _STRIDE)
        bounds = self._starts(ids, ends, start, stop)
        if bounds:
            bounds.append(self._next_start(ids, ends, stop))
            own = ids[bounds[0] : bounds[-1]]
            chunk.take_ids(
                own.copy() if own.nbytes <= self._rules.most_bytes else own,  # To unmap the file.
                [each - bounds[0] for each in bounds],
                bounds,
                lambda start: f"{address.path}, the document at token {start:,}",
            )
        return chunk

    def prefetch(self, address: ChunkAddress) -> None:
        ids, ends = self._mapped(address.path)
        start, stop = address.share_of(len(ids))
        prefetch_values(ids, start - 1, stop + _STRIDE)
        if ends is not None:  # This reads the parts of the index that the search needs.
            self._starts(ids, ends, start, stop)

    def first_ids(self, path: str, count: int) -> list[int]:
        """Returns the ids at the file's start, whether or not the vocabulary has them."""
        return self._mapped(path)[0][:count].tolist()

    def rows(self, path: str, marks: list[int]) -> list[int]:
        ids, ends = self._mapped(path)
        if ends is not None:
            return [bisect.bisect_right(ends, mark) for mark in marks]
        counts = (
            sum(
                len(self._starts(ids, None, x, min(stop, x + 2**22)))
                for x in range(start, stop, 2**22)
            )
            for start, stop in pairwise([0, *marks])
        )
        return list(accumulate(counts))

    def _starts(self, ids: Ids, ends: Ids | None, start: int, stop: int) -> list[int]:
        """Returns the tokens from `start` to `stop` at which a document begins."""
        if ends is not None:
            first, last = (bisect.bisect_left(ends, each) for each in (start, stop))
            inner = set(ends[first:last].tolist())
            return sorted(inner | {0} if start == 0 < stop else inner)
        if not self._delimiters:
            return list(range(start + -start % _STRIDE, stop, _STRIDE))
        before = max(0, start - 1)
        is_end = np.isin(ids[before:stop], self._delimiters)
        # A run of delimiters ends a document, so that an EOS and a BOS count once.
        starts = (np.flatnonzero(is_end[:-1] & ~is_end[1:]) + before + 1).tolist()
        return [0, *starts] if start == 0 < stop and not is_end[0] else starts

    def _next_start(self, ids: Ids, ends: Ids | None, token: int) -> int:
        """Returns the first document's start from that token on, as far as a record may reach."""
        limit = min(len(ids), token + self._rules.most_bytes // 4 + 1)
        for start in range(token, limit, _STRIDE):
            if found := self._starts(ids, ends, start, min(limit, start + _STRIDE)):
                return found[0]
        return limit

    def _check(self, path: str, ids: Ids, ends: Ids | None) -> None:
        """Refuses a first file without BOS or EOS. A later one may be the rest of a document."""
        if ends is not None or self._has_documents or not (self._delimiters and len(ids)):
            return
        if not np.isin(ids[: self._next_start(ids, ends, 1)], self._delimiters).any():
            restore = ""
            if path.lower().endswith(".bin"):
                restore = f"restore {path_of(path).with_suffix('.idx')} if it is Megatron's, "
            raise UserError(
                f"{path} has no BOS or EOS ({', '.join(map(str, self._delimiters))}) between its "
                f"documents. So {restore}set dataset.eos_token to the "
                "id that parts them, or set that and dataset.bos_token to -1 for one running text."
            )
        self._has_documents = True

    def _map(self, path: str) -> tuple[Ids, Ids | None]:
        """Returns a file's ids, and where its documents end if an index says so."""
        content = mapped_bytes(path_of(path))
        index = path_of(f"{path}.index")
        head = content[:_LLM_C_HEADER].tobytes()
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _array(path, content), None
        if path.lower().endswith(".ds") and index.exists():
            ends = mapped_bytes(index)
            count = int.from_bytes(ends[-8:].tobytes(), "little")
            if len(ends) % 8 or len(content) not in (2 * count, 4 * count):
                raise _cut_short(path, content, "its index")
            kind = "<u2" if len(content) == 2 * count else "<u4"
            return view_of(content, kind), view_of(ends, "<u8")
        if kind := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"), ""):
            count = int.from_bytes(head[8:12], "little")
            if len(content) != _LLM_C_HEADER + count * np.dtype(kind).itemsize:
                raise _cut_short(path, content, "its header")
            return view_of(content, kind, _LLM_C_HEADER), None
        kind = self._type_of(content)
        if len(content) % np.dtype(kind).itemsize:
            raise _cut_short(path, content, f"ids of {np.dtype(kind).itemsize} bytes")
        return view_of(content, kind), None

    def _type_of(self, content: Any) -> str:
        """Returns the widest type in which the first values can be ids.

        Two narrower ids read as one make a huge number.
        """
        sample = content[: min(len(content), 2**16) // 8 * 8]
        limit = max(_LARGEST_VOCABULARY, self._rules.vocab_size)
        fitting = (x for x in ("<u8", "<u4") if len(sample) and sample.view(x).max() < limit)
        return next(fitting, "<u2")


def named_tokenizer(path: str) -> str | None:
    """Returns the tokenizer that datatrove's `.metadata` or llm.c's header names, if any."""
    if (metadata := path_of(path + METADATA)).is_file():
        line = next(iter(metadata.read_bytes().decode("utf-8-sig", "replace").splitlines()), "")
        name = line.rsplit("|", 1)[0].strip()  # The bytes of an id follow the bar.
        return name if name and not name.isdecimal() else None
    with path_of(path).open("rb") as file:
        return _LLM_C_TOKENIZERS.get(int.from_bytes(file.read(4), "little"))


def _array(path: str, content: Any) -> Ids:
    npy = np.lib.format
    try:
        with path_of(path).open("rb") as file:
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, is_by_column, dtype = read_header(file)
            offset = file.tell()
    except ValueError as error:
        raise OSError(first_line(error)) from None
    is_in_order = len(shape) == 1 or (len(shape) == 2 and (not is_by_column or 1 in shape))
    if dtype.kind not in "iu" or not is_in_order:
        raise UserError(
            f"{path} holds {dtype} of the shape {shape}, not token ids end to end. Choose the "
            "data with a glob."
        )
    if len(content) < offset + math.prod(shape) * dtype.itemsize:
        raise _cut_short(path, content, "its header")
    return view_of(content, dtype, offset, math.prod(shape))


def _cut_short(path: str, content: Any, expected: str) -> UserError:
    return UserError(
        f"{path} has {len(content):,} bytes, which does not fit {expected}. It may have been cut "
        "short: copy it again."
    )
