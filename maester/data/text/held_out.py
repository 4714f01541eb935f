"""A validation source as samples."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from maester.config.settings import IGNORED
from maester.data.dataset import Batch, Position
from maester.data.formats.base import Document, Ids, Rules
from maester.data.text.source import Source
from maester.data.text.stream import make_batch
from maester.data.text.survey import FileOrder, draw_documents
from maester.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class HeldOutText:
    """Is a `HeldOut` of documents joined end to end. Every token but the first is a label once."""

    name: str
    tokens: Ids
    starts: Ids
    """Each document begins at one of these tokens."""
    text_bytes: int
    """This is the size of the documents in UTF-8, without their delimiters."""
    is_complete: bool
    seq_len: int
    document_masking: bool

    @property
    def labels(self) -> int:
        return len(self.tokens) - 1

    def sequences(self) -> int:
        return -(-self.labels // self.seq_len)

    def batch(self, rows: range) -> Batch:
        indices = np.array(rows)[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        documents = self.starts.searchsorted(indices, side="right")
        tokens = self.tokens[indices.clip(max=self.labels)]
        batch = make_batch(tokens, documents - documents[:, :1], self.document_masking, Position())
        batch["labels"][indices[:, 1:] > self.labels] = IGNORED
        return batch


def hold_out(
    name: str,
    source: Source,
    rules: Rules,
    tokenizer: Tokenizer,
    most: int,
    seq_len: int,
    document_masking: bool,
) -> HeldOutText:
    """Takes all of a source's documents, or a fair draw that has `most` labels."""
    found: list[tuple[FileOrder, Document, Ids]] = []
    drawn = draw_documents(source, rules, most)
    count = 0
    while count <= most and (run := list(islice(drawn, 64))):
        for (index, document), ids in zip(run, tokenizer.encode([x for _, x in run]), strict=True):
            if len(ids) and count <= most:
                kept = ids[: most + 1 - count]
                found.append((index, document if len(kept) == len(ids) else kept, kept))
            count += len(ids)
    is_complete = count <= most + 1 and next(drawn, None) is None
    found.sort(key=lambda each: each[0])
    texts = (x if isinstance(x, str) else tokenizer.text_of(ids) for _, x, ids in found)
    lengths = np.array([len(ids) for *_, ids in found])
    tokens = np.concatenate([ids for *_, ids in found], dtype=np.int32)
    size = sum(len(text.encode()) for text in texts)
    return HeldOutText(
        name,
        tokens,
        starts=lengths.cumsum() - lengths,
        text_bytes=size,
        is_complete=is_complete,
        seq_len=seq_len,
        document_masking=document_masking,
    )
