"""Text as a job's samples, in an order that does not depend on the ranks or the workers.

- A *source* is one entry of `dataset.data_dirs`: some files of documents.
- A *slice* is a part of a source that can be read on its own. Each document is in exactly one.
- A *chunk* holds the documents that are read at one time. Most slices are one chunk. A compressed
  file or a JSON array can only be read forwards, so its slices have many chunks, which lie in
  stripes: three slices A, B and C share a file as A B C A B C ..., so one pass serves them all.
- A *run* is some neighbouring slices of Parquet or Arrow. A lane is dealt it like one slice, whose
  chunks they are, so that a row group is not read for a small part of it.
- A *lane* is one of `dataset.num_lanes` independent readers. A rank runs some of them.
- A *cursor* says where a lane is in a source: at which slice, chunk, document and token.

Sample n of a job comes from lane n mod `num_lanes`. Its source follows from n, the seed and the
weights (`Corpus.source_of`). The sample is the next `seq_len` tokens at that lane's cursor in that
source, and one more as the last label (`Sampler.make`). The cursor runs through the shuffled
documents of a chunk, then the slice's next chunk, and then the lane's next slice: each epoch
shuffles a source's slices and deals them out to the lanes in turn (`Source.slice_at`).

A checkpoint holds n and the cursors, so this order is part of the stored format.
"""
