"""From a batch's origins to each document's source, file and row."""

from collections import defaultdict
from collections.abc import Iterable

from maester.data.dataset import Batch, Provenance
from maester.data.formats.base import reading
from maester.data.text.lanes import Corpus
from maester.data.text.slices import SliceReader


def trace(
    corpus: Corpus, names: list[str], batch: Batch, rows: Iterable[int]
) -> list[list[Provenance]]:
    """Says where the documents of those sequences come from. `names` are the sources' in metrics.

    A file without an index is counted from its start, once for all its documents.
    """
    assert batch.sources is not None
    samples: list[list[tuple[str, str, int]]] = []
    marks_by_file = defaultdict[str, set[int]](set)
    for row in rows:
        source = int(batch.sources[row, 0])
        files = corpus.sources[source].files
        # A further document may give the sample only its last label.
        document_count = int(batch["document_ids"][row, -1]) + 1
        documents = []
        for origin in batch.origins[row][:document_count]:
            mark, file = divmod(origin, len(files))
            documents.append((names[source], files[file], mark))
            marks_by_file[files[file]].add(mark)
        samples.append(documents)

    reader = SliceReader(corpus.rules)
    row_at = {}
    for path, marks in marks_by_file.items():
        ordered = sorted(marks)
        with reading(path):
            row_at[path] = dict(
                zip(ordered, reader.reader_of(path).rows(path, ordered), strict=True)
            )
    return [
        [Provenance(name, path, row_at[path][mark]) for name, path, mark in documents]
        for documents in samples
    ]
