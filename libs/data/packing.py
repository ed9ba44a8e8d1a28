"""Which rank computes which of a step's sequences, and in which pass.

Sizes are tokens after sharing: a sequence costs a row only what the row does not hold already. Every rank
works out the same plan from the same sequences, with no communication.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from libs.data.forest import trie_order

_WORTH_KEEPING_TOGETHER = 32
"""Sequences that share fewer tokens than this, beyond what all of them share, are placed one by one."""
_PIECES_PER_ROW = 4


@dataclass(frozen=True)
class Packing:
    rows: list[list[list[int]]]
    """rows[rank][pass] lists indices of sequences. Every rank has equally many rows; some may be empty."""
    tokens: int
    """Over all rows, after sharing."""


def pack(sequences: Sequence[np.ndarray], capacity: int, ranks: int, share_prefixes: bool = True) -> Packing:
    """Places `sequences`, none of them longer than `capacity`, in rows of at most that many tokens."""
    order, shared = trie_order(sequences, share_prefixes)
    trie = _SortedTrie(np.array([len(sequences[index]) for index in order]), np.array(shared), capacity)
    total = trie.size(np.arange(len(order)))
    if ranks == 1 and total <= capacity:
        return Packing([[order]], total)

    rows = trie.place(trie.families(grain=capacity))
    passes = -(-len(rows) // ranks)
    sizes = [trie.size(row) for row in rows]
    if ranks > 1:
        # First fit leaves the last rows nearly empty, and a pass is as slow as its fullest row.
        grain = total // (passes * ranks * _PIECES_PER_ROW)
        even_rows = trie.place(trie.families(grain), spread_over=passes * ranks)
        even_sizes = [trie.size(row) for row in even_rows]
        if len(even_rows) <= passes * ranks and _duration(even_sizes, ranks) < _duration(sizes, ranks):
            rows, sizes = even_rows, even_sizes

    plan: list[list[list[int]]] = [[[] for _ in range(passes)] for _ in range(ranks)]
    for place, row in enumerate(sorted(range(len(rows)), key=lambda row: -sizes[row])):
        pass_, rank = divmod(place, ranks)
        # Back and forth, so that rank 0 does not get the largest row of every pass.
        plan[ranks - 1 - rank if pass_ % 2 else rank][pass_] = [order[index] for index in rows[row].tolist()]
    return Packing(plan, sum(sizes))


def _duration(sizes: list[int], ranks: int) -> int:
    return sum(sorted(sizes, reverse=True)[::ranks])


@dataclass
class _Row:
    size: int
    members: list[int]
    held: list[int]
    """For each family, how much of its prefix the row has."""


class _Family(NamedTuple):
    """Neighbours in trie order that go into one row."""

    start: int
    stop: int
    size: int
    common: int
    """The length of the prefix that all of them have."""


@dataclass(frozen=True)
class _SortedTrie:
    """Sequences in depth-first order. Two of them share the least of `shared` between their places."""

    lengths: np.ndarray
    shared: np.ndarray
    capacity: int

    def size(self, members: np.ndarray) -> int:
        """The tokens in the trie of `members`, which ascend."""
        overlaps = np.minimum.reduceat(self.shared[1 : members[-1] + 1], members[:-1]) if len(members) > 1 else 0
        return int(self.lengths[members].sum() - np.sum(overlaps))

    def families(self, grain: int) -> list[_Family]:
        """Joins neighbours, closest first, while they fit a row and differ in at most `grain` tokens."""
        by_start = {at: _Family(at, at + 1, size, size) for at, size in enumerate(self.lengths.tolist())}
        by_stop = {family.stop: family for family in by_start.values()}
        worthwhile = self.shared[1:].min(initial=self.capacity) + _WORTH_KEEPING_TOGETHER
        for boundary in np.argsort(-self.shared, kind="stable").tolist():
            common = int(self.shared[boundary])
            if common < worthwhile:
                break
            left, right = by_stop[boundary], by_start[boundary]
            size = left.size + right.size - common
            if size <= self.capacity and size - common <= grain:
                del by_start[boundary]
                by_start[left.start] = by_stop[right.stop] = _Family(left.start, right.stop, size, common)
        return list(by_start.values())

    def place(self, families: list[_Family], spread_over: int = 0) -> list[np.ndarray]:
        """Largest family first: into the first row with room, or the least full of `spread_over` rows."""
        links = [min(int(self.shared[b.start]), a.common, b.common) for a, b in pairwise(families)]
        rows = [_Row(0, [], [0] * len(families)) for _ in range(spread_over)]
        for index in sorted(range(len(families)), key=lambda index: -families[index].size):
            family = families[index]
            fitting = (row for row in rows if row.size + family.size - row.held[index] <= self.capacity)
            if spread_over:
                row = min(fitting, key=lambda row: row.size - row.held[index], default=None)
            else:
                row = next(fitting, None)
            if row is None:
                rows.append(row := _Row(0, [], [0] * len(families)))
            row.size += family.size - row.held[index]
            row.members += range(family.start, family.stop)
            # The prefix in common only shrinks with distance, so stop where the row has that much already.
            for direction in (1, -1):
                other, common = index + direction, family.common
                while 0 <= other < len(families):
                    common = min(common, links[min(other, other - direction)])
                    if common <= row.held[other]:
                        break
                    row.held[other] = common
                    other += direction
        return [np.sort(row.members) for row in rows if row.members]
