"""Opening a setting's sources, and what may be amiss in them."""

import math
import posixpath
from collections.abc import Collection
from contextlib import closing
from typing import Literal

import numpy as np

from maester.data.copies import repeats
from maester.data.formats.base import Rules, reading
from maester.data.formats.lines import Lines
from maester.data.formats.streams import FEW_STREAMS, OPEN_BYTES
from maester.data.listing import list_files
from maester.data.text.lanes import Corpus
from maester.data.text.pretokenize import check_tokenized
from maester.data.text.scan import scan_files
from maester.data.text.shares import Mix
from maester.data.text.source import Source
from maester.data.text.survey import require_tokens
from maester.data.text.token_files import check_named_tokenizers
from maester.data.tokenizer import Tokenizer
from maester.errors import Outage, UserError
from maester.storage import catalog
from maester.urls import absolute

_SHORT_TOKENS = 256
"""A document of this length counts as read, as does one of a few sequences."""
_SPLIT_DOCUMENTS = (
    'Give it more documents, as dataset.text_documents = "paragraph" does for text files, or lower '
    "dataset.num_lanes."
)


def open_sources(
    setting: Literal["data_dirs", "eval_dirs"],
    rules: Rules,
    tokenizer: Tokenizer,
    lanes: int,
    begun: Collection[str] = (),
    accepted: Collection[str] = (),
) -> list[Source]:
    """Opens and checks each source.

    `begun` has the fingerprints of sources that are half read, and `accepted` the paths of those
    with which the job has started before. The tokenizer of neither is questioned again.
    """
    sources = []
    label = f"dataset.{setting}"
    for name in getattr(rules.settings, setting):
        path = catalog.pinned(absolute(name))
        check_tokenized([path], rules, tokenizer)  # It may have no part yet.
        if (source := _begun_source(path, label, rules, lanes, begun)) is None:
            files, warnings = list_files(path, label)
            if not (rules.settings.allow_tokenizer_mismatch or path in accepted):
                check_named_tokenizers(files, rules, tokenizer)
            source = scan_files(path, files, warnings, rules, lanes)
        check_tokenized({posixpath.dirname(each) for each in source.files}, rules, tokenizer)
        require_tokens(source, rules, tokenizer, label)
        sources.append(source)
    return sources


def _begun_source(
    path: str, setting: str, rules: Rules, lanes: int, begun: Collection[str]
) -> Source | None:
    """Returns the source with the files that a checkpoint has, even if some are held out."""
    if not begun:
        return None
    try:
        files, warnings = list_files(path, setting, as_begun=True)
        source = scan_files(path, files, warnings, rules, lanes)
    except Outage:
        raise
    except UserError:  # Then these are not the files that the job has read.
        return None
    return source if source.fingerprint in begun else None


def _decoder_memory(source: Source) -> int:
    """Returns the bytes that a decoder holds at the end of the source's first stream."""
    first = source.streams[0]
    path = source.files[first]
    with reading(path), closing(Lines(path)) as lines:
        lines.offset = int(source.decoded[first])
        return lines.memory


def corpus_warnings(corpus: Corpus, data_ranks: int | None = None) -> list[str]:
    warnings = [warning for source in corpus.sources for warning in source.warnings]
    warnings += repeats(corpus.files)
    workers = (data_ranks or math.inf) * (corpus.rules.settings.num_data_workers or 1)
    memory = [_decoder_memory(each) for each in corpus.sources if each.streams]
    open_streams = len(memory) * corpus.lanes / workers
    if open_streams > FEW_STREAMS and sum(memory) * corpus.lanes / workers > OPEN_BYTES:
        warnings.append(
            f"A data worker reads compressed files at {open_streams:.0f} "
            "places, more than it can keep open. Raise dataset.num_data_workers, or run `maester "
            "data tokenize`."
        )
    if few := [each for each in corpus.sources if each.epoch_slices < corpus.lanes]:
        more = f" So can {len(few) - 1:,} more source(s)." if few[1:] else ""
        warnings.append(
            f"{few[0].name} can only be read in {few[0].epoch_slices} part(s), fewer than the "
            f"{corpus.lanes} lanes, so a step repeats samples.{more} {_SPLIT_DOCUMENTS}"
        )
    return warnings


def require_reachable(corpus: Corpus, mix: Mix, run_tokens: float) -> None:
    """Refuses a source whose documents are so long that the run would only read their beginnings.

    A lane reads a document from its start, and takes only its own share of the run's tokens.
    """
    for source, share, size in zip(corpus.sources, mix.shares, mix.sizes, strict=True):
        per_lane = max(4 * corpus.seq_len, _SHORT_TOKENS, share * run_tokens / corpus.lanes)
        if source.whole:
            lengths = np.array(list(map(len, source.whole.documents)))
            reached = np.minimum(lengths * size / max(1, lengths.sum()), per_lane).sum()
        else:
            reached = source.epoch_slices * per_lane
        if reached < min(size, share * run_tokens) / 2:
            raise UserError(
                f"{source.name} has few and long documents, and each of the {corpus.lanes} lanes "
                f"would read one from its start. The run would repeat those beginnings, and see "
                f"only about {reached / size:.0%} of the source. {_SPLIT_DOCUMENTS}"
            )
