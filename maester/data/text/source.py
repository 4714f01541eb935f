"""A source: data files, cut into slices of bounded size that can be read in any order.

Every rank and worker holds it, so it describes each file and no single row group. The constants
here decide the order of the data, and so are part of the stored format.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maester.data.copies import DataFile
from maester.data.formats.base import CHUNK_BYTES, Access, Chunk
from maester.data.text.runs import Runs
from maester.data.text.stripes import Stripes
from maester.seeds import derive_seed, shuffled
from maester.storage.services import Info

Numbers = NDArray[np.int64]

SLICES_PER_LANE = 16
# Each slice of a row group or stream costs a pass over it, so they get few, and larger ones.
FEW_SLICES, _LARGEST_SLICE = 8, 2**22


class Slicing(NamedTuple):
    """Decides into how many slices files are cut, so that each lane has a fair part of an epoch."""

    total: int
    """These are the source's bytes, once decoded."""
    lanes: int

    def slice_counts(self, sizes: Numbers, most: Numbers, access: Numbers) -> Numbers:
        """Returns the slices of each row group, given the fields of their `RowGroupInfo`.

        All of a source's streams must be given in one call.
        """
        is_group = access == Access.DECODE
        fewer = np.where(is_group, 2, 1)
        of_groups = (sizes * fewer // FEW_SLICES).clip(CHUNK_BYTES, _LARGEST_SLICE)
        usual = np.where(is_group, of_groups, CHUNK_BYTES)
        shares = sizes / max(1, self.total) * self.lanes
        wanted = np.ceil(np.maximum(shares * SLICES_PER_LANE / fewer, sizes / usual))
        if (streams := access == Access.STREAM).any():
            # A lane gets few of these, so all get as many, of about one size.
            total = math.ceil(FEW_SLICES * streams.sum() / self.lanes) * self.lanes
            ends = (sizes[streams].cumsum() / sizes[streams].sum() * total).round()
            limit = np.maximum(2 * FEW_SLICES, np.ceil(shares[streams]))
            wanted[streams] = np.minimum(np.diff(ends, prepend=0), limit)
        return wanted.astype(np.int64).clip(1, most)


@dataclass(frozen=True)
class Source:
    """Describes one entry of `dataset.data_dirs` or `eval_dirs`. Lists and arrays go by file."""

    name: str
    fingerprint: str
    files: list[str]
    sizes: list[int]
    digests: list[str]
    """An empty file has "" as its digest."""
    decoded: Numbers
    """These are the files' bytes once decoded. For a stream that is a guess."""
    access: Numbers
    first_slices: Numbers
    """These are the number of each file's first slice, and then the number of slices."""
    slicing: Slicing
    warnings: list[str] = field(default_factory=list)
    whole: Chunk | None = None
    """A small source is held here in full, with its documents' origins as their marks."""
    dealt: list[list[int]] = field(default_factory=list)
    """These are the documents in each of a small source's slices, whatever their files."""
    stripes: Stripes | None = None
    """The lanes read streams in these slices, and not in those of `first_slices`."""
    units: int = 0
    """It has about this many row groups and record batches."""
    in_runs: bool = True
    """The lanes are dealt runs (`runs.py`). A job that began without them goes on so."""
    objects: dict[str, Info | None] = field(default_factory=dict)
    """This is what rank 0 has found in a bucket or on the hub, so that no other need ask."""

    @cached_property
    def runs(self) -> Runs | None:
        """Returns the runs that the lanes are dealt in the place of single slices, if any."""
        if not (self.in_runs and self.units) or self.whole or self.streams:
            return None
        return Runs.of(self.first_slices, self.decoded, self.slicing.lanes, self.units)

    @property
    def slice_count(self) -> int:
        return len(self.dealt) or int(self.first_slices[-1])

    @property
    def epoch_slices(self) -> int:
        """Returns how many slices the lanes read in an epoch. A run counts as one."""
        if self.runs:
            return self.runs.dealing.count
        return self.stripes.with_others if self.stripes else self.slice_count

    @property
    def streams(self) -> list[int]:
        """Returns the numbers of the files that can only be read from their start."""
        return [] if self.whole else np.flatnonzero(self.access == Access.STREAM).tolist()

    @property
    def data_files(self) -> list[DataFile]:
        """Returns the files to check for copies. A small source also counts by its documents."""
        pairs = zip(self.files, self.digests, strict=True)
        files = [DataFile(path, digest) for path, digest in pairs if digest]
        if self.whole:
            files.append(DataFile(self.name, self.fingerprint, is_exact=True))
        return files

    def slice_at(self, lane: int, count: int, seed: int) -> tuple[int, int]:
        """Returns the epoch and the number of the slice or run that a lane reads after `count`."""
        epoch, turn = divmod(count * self.slicing.lanes + lane, self.epoch_slices)
        epoch_seed = derive_seed(seed, epoch)
        if self.runs:
            return epoch, self.runs.dealing.part_at(turn, epoch_seed)
        if self.stripes:
            return epoch, self.stripes.shuffled(turn, epoch_seed)
        return epoch, shuffled(turn, self.epoch_slices, epoch_seed)

    def stripes_in(self, epoch: int, seed: int) -> Stripes | None:
        """Returns the stripes that the slices of that epoch stand for."""
        return self.stripes and self.stripes.in_epoch(derive_seed(seed, epoch))

    def origins(self, file: int, marks: list[int]) -> list[int]:
        """Returns one number for each document, which says both its file and its mark."""
        return [mark * len(self.files) + file for mark in marks]

    def file_of(self, index: int) -> int:
        """Returns the number of the file that has slice `index`."""
        return int(self.first_slices.searchsorted(index, side="right")) - 1
