"""Which items a step reads, computed from the seed and the step alone.

Nothing is stored per item, so a data set of any size costs no memory. Shuffling uses a seeded permutation that can be
evaluated at any index. Mixing by weight uses a formula for how many of the first n draws come from each source.
Neither uses NumPy's or torch's random generator, because a new version could change its output under a resumed run.
"""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_FEISTEL_ROUNDS = 6
_SORTED_UP_TO = 1024


class Order:
    """An endless order over the items of one or more sources, with `sizes[s]` items in source s.

    An epoch is `sum(sizes)` draws. Without weights it has every item once, in a new order each time. With
    weights, each source gets its share of the draws, evenly spread, and goes through all of its own items
    before it repeats one.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float] | None = None,
        *,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        if not sum(sizes) or (weights and (len(weights) != len(sizes) or not all(sizes))):
            raise ValueError(f"Cannot draw from sources of sizes {sizes} with weights {weights}.")
        self.sizes, self.seed, self.shuffle = [int(size) for size in sizes], seed, shuffle
        exact = [Fraction(str(weight)) for weight in weights or ()]
        # Each source's share of the draws that the sources before it left.
        self._shares = [weight / sum(exact[source:]) for source, weight in enumerate(exact)]

    def __len__(self) -> int:
        return sum(self.sizes)

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def step(self, step: int, batch_size: int) -> tuple[Indices, Indices]:
        """The (sources, indices) of a step, counted from 1. An epoch's last step may be short."""
        epoch, within = divmod(step - 1, self.steps_per_epoch(batch_size))
        start = epoch * len(self) + within * batch_size
        return self.take(start, min(start + batch_size, (epoch + 1) * len(self)))

    def take(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """For each draw from `start` to before `stop`: its source, and the item's index in that source."""
        if not self._shares:
            items = self._visit(np.arange(start, stop), len(self), stream=0)
            ends = np.cumsum(self.sizes)
            sources = np.searchsorted(ends, items, side="right")
            return sources, items - (ends - self.sizes)[sources]
        sources, indices = np.empty(stop - start, np.int64), np.empty(stop - start, np.int64)
        left = np.arange(stop - start)
        for source, share in enumerate(self._shares):
            # Of the first n draws that get this far, this source takes round(n * share).
            top, bottom = 2 * share.numerator, 2 * share.denominator
            taken = np.array([(n * top + share.denominator) // bottom for n in range(start, start + len(left) + 1)])
            here = np.diff(taken) > 0
            sources[left[here]] = source
            indices[left[here]] = self._visit(taken[:-1][here], self.sizes[source], stream=source)
            left, start = left[~here], start - int(taken[0])
        return sources, indices

    def _visit(self, draws: Indices, size: int, stream: int) -> Indices:
        epochs, items = np.divmod(draws, size)
        if self.shuffle:
            for epoch in np.unique(epochs):
                items[epochs == epoch] = permute(items[epochs == epoch], size, self.seed, stream, int(epoch))
        return items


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
