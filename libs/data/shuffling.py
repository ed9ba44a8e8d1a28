"""Seeded permutations and random bits that can be evaluated at any index, so that data of any size costs no memory.

They do not use NumPy's or torch's random generator, because a new version could change its output under a resumed run.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_FEISTEL_ROUNDS = 6
_SORTED_UP_TO = 1024


def permute(indices: Indices, size: int, *key: int) -> Indices:
    """`permutation[indices]`, for the random permutation of range(size) that `key` names."""
    if size <= _SORTED_UP_TO:  # A Feistel network over a few bits reaches too few of the permutations.
        return np.argsort(random_bits(np.arange(size), *key))[indices]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    round_keys = random_bits(np.arange(_FEISTEL_ROUNDS), *key)
    values = np.array(indices, np.uint64)
    pending = np.arange(len(values))
    # The network permutes a power of four. Going round again from a value past `size` permutes range(size).
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def random_bits(counters: Indices, *key: int) -> NDArray[np.uint64]:
    """64 random bits for each counter, always the same for the same `key`."""
    digest = hashlib.sha256(",".join(str(int(part)) for part in key).encode()).digest()
    offset = np.uint64(int.from_bytes(digest[:8], "little"))
    return _scramble(counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + offset)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
