"""Best-fit bin packing: which samples share a sequence."""

import bisect
from collections import defaultdict

import numpy as np

from maester.data.formats.base import Ids
from maester.seeds import permutation


def best_fit(lengths: Ids, capacity: int) -> Ids:
    """Returns each sample's row. The longest go first, each into the fullest row with room."""
    # Shuffled, so that neighbours in a sorted file do not become neighbours in a row.
    order = np.array(permutation(len(lengths), 0))
    order = order[np.argsort(-lengths[order], kind="stable")]
    by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # The keys with any rows, sorted.
    chosen = []
    row_count = 0
    for length in lengths[order].tolist():
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row, room = row_count, capacity
            row_count += 1
        else:
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        if not by_room[room - length]:
            bisect.insort(rooms, room - length)
        by_room[room - length].append(row)
        chosen.append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = chosen
    return rows
