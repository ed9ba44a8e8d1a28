"""How many tokens any two of a step's sequences start with in common.

A large step has thousands of sequences, and every rank looks at all of them. So this file works on whole arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WINDOW = 64
"""How many tokens of each pair of sequences are compared at a time."""


@dataclass(frozen=True)
class SortedTrie:
    """Sequences in sorted order, which lists their prefix tree depth first. Each array has one entry for each place."""

    order: np.ndarray
    """Which sequence is at this place."""
    lengths: np.ndarray
    shared: np.ndarray
    """How many tokens the sequence has in common with the one before it."""

    @staticmethod
    def of(sequences: Sequence[np.ndarray], share_prefixes: bool = True) -> "SortedTrie":
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        if not share_prefixes:
            return SortedTrie(np.arange(len(lengths)), lengths, np.zeros_like(lengths))
        # Any lexicographic order keeps a subtree together, and bytes compare at C speed.
        # The low half of an image's key is enough for a plan. `Forest.of` compares whole ids.
        keys = [np.asarray(ids).astype(np.uint32, copy=False).tobytes() for ids in sequences]
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        starts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]

        windows = sliding_window_view(np.frombuffer(b"".join([*keys, bytes(4 * _WINDOW)]), np.uint32), _WINDOW)
        shared, shorter = np.zeros_like(lengths), np.append(0, np.minimum(lengths[:-1], lengths[1:]))
        places, offset = np.flatnonzero(shorter), 0
        while len(places):  # The places whose first `offset` tokens equal those of the place before.
            differs = windows[starts[places] + offset] != windows[starts[places - 1] + offset]
            first = differs.argmax(1)
            all_equal = ~differs[np.arange(len(places)), first]
            shared[places] = offset + np.where(all_equal, _WINDOW, first)
            offset += _WINDOW
            places = places[all_equal & (shorter[places] > offset)]
        return SortedTrie(order, lengths, np.minimum(shared, shorter))

    @property
    def shared_by_all(self) -> int:
        return int(self.shared[1:].min()) if len(self.shared) > 1 else 0

    @cached_property
    def minima(self) -> np.ndarray:
        """[levels, places] `minima[k, a]` is what places a and a + 2**k have in common.

        Two sequences have in common the minimum of `shared` over the places between them. Any such range is covered
        by two ranges of this table, which may overlap.
        """
        table = np.zeros((len(self.shared).bit_length(), len(self.shared)), np.int64)
        table[0, :-1] = self.shared[1:]
        for level in range(1, len(table)):
            half = 2 ** (level - 1)
            np.minimum(table[level - 1, :-half], table[level - 1, half:], out=table[level, :-half])
        return table

    def common(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """How many tokens each place in `first` has in common with the later place in `second`."""
        level = np.frexp(second - first)[1].astype(np.int64) - 1
        return np.minimum(self.minima[level, first], self.minima[level, second - 2**level])

    def tokens(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For sets of sequences: each set's tokens after sharing, its first place, and its common prefix's length.

        sets: [sequences] The number of each sequence's set, in the order that the sequences were given.
        """
        places = np.argsort(sets[self.order], kind="stable")
        is_first = np.diff(sets[self.order][places], prepend=-1) != 0
        firsts, later = np.flatnonzero(is_first), np.flatnonzero(~is_first)
        lengths, overlaps = self.lengths[places], np.zeros_like(places)
        overlaps[later] = self.common(places[later - 1], places[later])
        prefixes = np.minimum.reduceat(np.where(is_first, lengths, overlaps), firsts)
        return np.add.reduceat(lengths - overlaps, firsts), places[firsts], prefixes
