"""Dealing a source to the lanes so that a rank reads little more than it uses.

Reading any part of a row group, a record batch or a stream costs as much as reading all of it. So a
lane takes a *run* of neighbouring slices at a time. Where there are too few row groups or streams
for that, neighbouring runs go to lanes that are on the same rank, at the same time.

All this decides the order of the data, and so is part of the stored format.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from maester.divisors import divisors
from maester.seeds import derive_seed, shuffled

_SLICES_OF_A_RUN = 32
_FEWEST_RUNS = 4
"""A lane has at least this many runs in an epoch, so that their tokens per byte even out."""
_FEWEST_PLACES = 16
"""The lanes read at no fewer places of a source at a time."""
_UNITS_OF_A_BUNDLE = 4


@dataclass(frozen=True)
class Dealing:
    """Gives each lane `rows` equal parts of a source in an epoch.

    The parts of a row lie in bundles of neighbours, which are spread evenly over the source.
    """

    lanes: int
    rows: int
    units: int
    """The source has this many row groups or streams."""

    @property
    def count(self) -> int:
        return self.lanes * self.rows

    def part_at(self, turn: int, seed: int) -> int:
        """Returns the part of that turn in an epoch, in which lane n has turn n mod `lanes`."""
        row, lane = divmod(turn, self.lanes)
        wanted = _UNITS_OF_A_BUNDLE * self.count // self.units
        size = _largest_divisor(self.lanes, min(wanted, self.lanes // _FEWEST_PLACES))
        bundle, within = divmod(_seats(self.lanes)[lane], size)
        region = shuffled(bundle, self.lanes // size, derive_seed(seed, "row", row))
        in_region = shuffled(row, self.rows, derive_seed(seed, "region", region))
        return (region * self.rows + in_region) * size + within


@dataclass(frozen=True)
class Runs:
    """Cuts a source's slices into runs of about equal bytes."""

    dealing: Dealing
    first_slices: NDArray[np.int64]
    first_bytes: NDArray[np.int64]
    """These two have each file's start, and then the source's end."""

    @classmethod
    def of(
        cls, first_slices: NDArray[np.int64], sizes: NDArray[np.int64], lanes: int, units: int
    ) -> "Runs | None":
        """Returns None if there are too few slices to join any."""
        of_a_lane = int(first_slices[-1]) // lanes
        if of_a_lane < 2 * _FEWEST_RUNS:
            return None
        rows = max(_FEWEST_RUNS, of_a_lane // _SLICES_OF_A_RUN)
        return cls(Dealing(lanes, rows, units), first_slices, np.r_[0, sizes.cumsum()])

    def slices_of(self, run: int) -> range:
        """Returns a run's slices. Beside a slice that is longer than a run, there may be none."""
        return range(self._start_of(run), self._start_of(run + 1))

    def _start_of(self, run: int) -> int:
        if run in (0, self.dealing.count):
            return int(self.first_slices[-1]) if run else 0
        byte = run * int(self.first_bytes[-1]) // self.dealing.count
        file = int(self.first_bytes.searchsorted(byte, side="right")) - 1
        start, stop = self.first_bytes[file : file + 2].tolist()
        first, end = self.first_slices[file : file + 2].tolist()
        return first + ((byte - start) * (end - first) + (stop - start) // 2) // (stop - start)


@cache
def _largest_divisor(number: int, most: int) -> int:
    return max(each for each in divisors(number) if each <= max(1, most))


@cache
def _seats(lanes: int) -> list[int]:
    """Seats the lanes in a row, so that those of a rank sit together.

    Rank r of R has the lanes r mod R. Sorting the lanes by their last bit, then by the one before
    and so on puts these side by side, whatever power of two R is.
    """
    order = sorted(range(lanes), key=lambda lane: f"{lane:064b}"[::-1])
    return np.argsort(order).tolist()
