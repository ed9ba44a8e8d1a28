"""Packing: which rank computes each of a step's sequences, and in which row (one row is one micro-batch).

Sizes count a shared prefix once, so adding a sequence to a row costs only the tokens that the row does not hold yet.
Every rank works out the same plan from the same sequences, with no communication.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from libs.data.forest import trie_order

_WORTH_KEEPING_TOGETHER = 32
"""Sequences are kept together if they share at least this many tokens, beyond those that all sequences share."""
_PIECES_PER_ROW = 4


@dataclass(frozen=True)
class Packing:
    rows: list[list[list[int]]]
    """rows[rank][pass] lists indices of sequences. Every rank has equally many rows; some may be empty."""
    tokens: int
    """Over all rows, after sharing."""


def pack(sequences: Sequence[np.ndarray], capacity: int, ranks: int, share_prefixes: bool = True) -> Packing:
    """Places `sequences` in rows of at most `capacity` tokens. A longer sequence gets a row to itself."""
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
    """How long the step takes, in tokens: each pass is as slow as its fullest row."""
    return sum(sorted(sizes, reverse=True)[::ranks])


@dataclass
class _Row:
    size: int
    members: list[int]
    held: list[int]
    """For each family, how many tokens of its common prefix the row already holds."""


class _Family(NamedTuple):
    """Sequences `start` to `stop` of the sorted order, which share a long prefix and so go into the same row."""

    start: int
    stop: int
    size: int
    common: int
    """The length of the prefix that all of them have."""


@dataclass(frozen=True)
class _SortedTrie:
    """Sequences in sorted order. `shared[i]` is how many tokens sequence i has in common with sequence i - 1.

    So any two sequences have in common the minimum of `shared` over the places between them.
    """

    lengths: np.ndarray
    shared: np.ndarray
    capacity: int

    def size(self, members: np.ndarray) -> int:
        """The tokens in a row that holds the sequences `members`, which must be in ascending order."""
        overlaps = np.minimum.reduceat(self.shared[1 : members[-1] + 1], members[:-1]) if len(members) > 1 else 0
        return int(self.lengths[members].sum() - np.sum(overlaps))

    def families(self, grain: int) -> list[_Family]:
        """Joins neighbours into families, starting with those that share the longest prefix.

        A family stops growing when it would not fit in a row, or would have over `grain` tokens after its prefix.
        """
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
        """Puts each family, largest first, into the first row with room, or the emptiest of `spread_over` rows."""
        links = [min(int(self.shared[b.start]), a.common, b.common) for a, b in pairwise(families)]
        rows = [_Row(0, [], [0] * len(families)) for _ in range(spread_over)]
        for index in sorted(range(len(families)), key=lambda index: -families[index].size):
            family = families[index]
            fitting = (
                row for row in rows if row.size + family.size - row.held[index] <= self.capacity or not row.members
            )
            if spread_over:
                row = min(fitting, key=lambda row: row.size - row.held[index], default=None)
            else:
                row = next(fitting, None)
            if row is None:
                rows.append(row := _Row(0, [], [0] * len(families)))
            row.size += family.size - row.held[index]
            row.members += range(family.start, family.stop)
            # Tell the other families how much of their prefix this row now holds. That amount only shrinks with
            # distance, so stop at the first family for which the row held as much before.
            for direction in (1, -1):
                other, common = index + direction, family.common
                while 0 <= other < len(families):
                    common = min(common, links[min(other, other - direction)])
                    if common <= row.held[other]:
                        break
                    row.held[other] = common
                    other += direction
        return [np.sort(row.members) for row in rows if row.members]
