"""Seeds and shuffles that are the same on every machine and with every library version.

Checkpoints store positions in these shuffles, so their results are part of the stored format.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on all of `parts`."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(index: int, size: int, seed: int) -> int:
    """Returns element `index` of a random permutation of `range(size)`, without building the rest.

    A Feistel network permutes the next power of four; results beyond `size` go round again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(6):
            left, right = right, left ^ (_mix(seed + (right << 3) + turn) & low)
        index = (left << half) | right
        if index < size:
            return index


def permutation(size: int, seed: int) -> list[int]:
    """Returns a random permutation of `range(size)`."""
    return _mix(np.arange(size, dtype=np.uint64) + np.uint64(seed)).argsort(kind="stable").tolist()


def odd_numbers(counters: Any, seed: int) -> NDArray[np.int32]:
    """Returns a random odd number below 2**30 for each of the whole numbers in `counters`."""
    return (_mix(np.asarray(counters, np.uint64) + np.uint64(seed)) >> 34 | 1).astype(np.int32)


def _mix(value: Any) -> Any:
    """Scrambles 64 bits with SplitMix64's output function."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)
