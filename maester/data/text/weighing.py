"""How many tokens each stream has, estimated from its start."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from maester.data.file_cache import cached_map
from maester.data.formats.base import Access, ChunkAddress, Document, Rules, reading
from maester.data.formats.json_array import bytes_of_entries
from maester.data.formats.lines import measured_size
from maester.data.listing import format_of
from maester.data.text.slices import SliceReader
from maester.data.text.source import Source
from maester.data.text.stripes import Stripes, Weight
from maester.data.tokenizer import Tokenizer

_SAMPLED_BYTES, _SAMPLED_SNIPPETS = 2**26, 2**13
"""These are for a whole source. The fewer its files, the more each one's estimate counts."""
_SNIPPET = 512
_MOST_TOKENIZED_FILES = 512
"""Among more files than this, a lane reads so many that their bytes per token even out."""


def with_stripes(
    source: Source, rules: Rules, tokenizer: Tokenizer, saved: list[list[int]] | None = None
) -> Source:
    """Returns the source with its streams cut into slices for the lanes.

    `saved` are the streams' weights, if a job has begun with some.
    """
    if not source.streams:
        return source
    measured = saved or _weigh(source, rules, tokenizer)
    weights = [Weight(tokens, size, bool(is_exact)) for tokens, size, is_exact in measured]
    others = np.diff(source.first_slices) * (source.access != Access.STREAM)
    earlier = np.r_[0, others.cumsum()]
    stripes = Stripes(source.streams, weights, earlier, source.slicing.lanes, source.in_runs)
    return replace(source, stripes=stripes)


def _weigh(source: Source, rules: Rules, tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the fields of each stream's `Weight`."""
    files = [source.files[number] for number in source.streams]
    # A bad record is for the lane that meets it to report.
    rules = replace(rules, settings=rules.settings.changed(skip_bad_records=True))
    sampled = int(np.clip(_SAMPLED_BYTES // len(files), 2**20, 2**23))
    snippets = int(np.clip(_SAMPLED_SNIPPETS // len(files), 32, 1024))
    if not 1 < len(files) <= _MOST_TOKENIZED_FILES:
        snippets = 0
    key = "weights", source.name, sampled, snippets, rules.cache_key, tokenizer.fingerprint
    found = cached_map(partial(_measure, rules, tokenizer, sampled, snippets), files, key)
    sizes, is_exact, densities, errors = np.array(found, float).T
    # Differences that the sampling alone explains are left out, as shards are often alike.
    spread, usual = densities.var(), densities.mean()
    trust = max(0, 1 - np.mean(errors**2) / spread) if spread else 0
    tokens = sizes * (usual + trust * (densities - usual))
    return np.array([tokens.round().clip(min=1), sizes, is_exact], np.int64).T.tolist()


def _measure(
    rules: Rules, tokenizer: Tokenizer, sampled: int, snippets: int, path: str
) -> tuple[int, bool, float, float]:
    """Returns a stream's size, whether that is exact, its tokens per byte, and their error."""
    with reading(path):
        reader = SliceReader(rules, open_streams=0).reader_of(path)
        chunk = reader.read(ChunkAddress(path, stripe=(0, sampled // 4 if snippets else 0)))
        if chunk.is_last:
            size, is_exact = chunk.reached, True
        else:
            size, is_exact = measured_size(path, sampled)
            is_exact &= chunk.counts_bytes
            if not chunk.counts_bytes and format_of(path) == "jsonl" and chunk.reached:
                count = len(chunk.documents) + chunk.empty + chunk.bad
                size = size * chunk.reached // bytes_of_entries(path, count, rules.most_bytes)
    if not (snippets and chunk.documents):
        return size, is_exact, float(not snippets), 0.0
    ends = list(itertools.accumulate(map(len, chunk.documents)))
    offsets = np.linspace(0, ends[-1], snippets, endpoint=False).astype(int)
    excerpts: list[Document] = []
    for offset, number in zip(offsets, np.searchsorted(ends, offsets, side="right"), strict=True):
        document = chunk.documents[number]
        start = max(0, min(offset - ends[number], -_SNIPPET) + len(document))
        excerpts.append(document[start : start + _SNIPPET])
    counts = np.array([len(ids) for ids in tokenizer.encode(excerpts)]) - tokenizer.delimiter_count
    rates = counts.clip(min=0) / [len(each) for each in excerpts]
    tokens = rates.mean() * ends[-1] + tokenizer.delimiter_count * len(ends)
    error = rates.std() / snippets**0.5 * ends[-1]
    return size, is_exact, tokens / chunk.reached, error / chunk.reached
