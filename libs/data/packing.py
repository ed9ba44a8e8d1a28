"""Packing: which rank computes each of a step's sequences, and in which row (one row is one micro-batch).

Sizes count a shared prefix once, so adding a sequence to a row costs only the tokens that the row does not hold yet.
Every rank works out the same plan from the same sequences, with no communication. So placing a sequence must not
take longer when there are more rows: nothing here looks through all of them.
"""

import sys
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from heapq import heappush, heapreplace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from libs.data.trie import SortedTrie

_WORTH_KEEPING_TOGETHER = 32
"""Sequences are kept together if they share at least this many tokens, beyond those that all sequences share."""
_WORTH_A_LOOK = 8
"""Sequences that share this many, beyond those that all share, go into the same row if that is convenient."""
_PIECES_PER_ROW = 4
_LIKELY_TO_FIT, _NEARLY_PERFECT = 0.95, 1.02
"""Even rows are tried first if they would be at most that full, and kept if they take at most that times the ideal."""


@dataclass(frozen=True)
class Packing:
    rows: list[list[list[int]]]
    """rows[rank][pass] lists indices of sequences. Every rank has equally many rows; some may be empty."""
    tokens: int
    """Over all rows, after sharing."""


def pack(sequences: Sequence[np.ndarray], capacity: int, ranks: int, share_prefixes: bool = True) -> Packing:
    """Places `sequences` in rows of at most `capacity` tokens. A longer sequence gets a row to itself."""
    return pack_trie(SortedTrie.of(sequences, share_prefixes), capacity, ranks)


def pack_trie(trie: SortedTrie, capacity: int, ranks: int) -> Packing:
    total = int(trie.lengths.sum() - trie.shared.sum())
    if ranks == 1 and total <= capacity:
        return Packing([[trie.order.tolist()]], total)

    @cache
    def spread(passes: int) -> _Rows | None:
        grain = total // (passes * ranks * _PIECES_PER_ROW)
        return _Families(trie, capacity, grain).spread(passes * ranks) if ranks > 1 else None

    # Even rows are best, because a pass is as slow as its fullest row. First fit packs more tightly and shares more.
    passes = -(-total // (capacity * ranks))
    least_tokens = total + (passes * ranks - 1) * trie.shared_by_all
    rows = spread(passes) if least_tokens <= _LIKELY_TO_FIT * capacity * passes * ranks else None
    if rows is None or rows.duration(ranks) > _NEARLY_PERFECT * least_tokens / ranks:
        rows = _Families(trie, capacity, grain=capacity).first_fit()
        passes = -(-len(rows.sizes) // ranks)
        if (even_rows := spread(passes)) and even_rows.duration(ranks) < rows.duration(ranks):
            rows = even_rows

    plan: list[list[list[int]]] = [[[] for _ in range(passes)] for _ in range(ranks)]
    for place, row in enumerate(sorted(range(len(rows.sizes)), key=rows.sizes.__getitem__, reverse=True)):
        pass_, rank = divmod(place, ranks)
        # Back and forth, so that rank 0 does not get the largest row of every pass.
        plan[ranks - 1 - rank if pass_ % 2 else rank][pass_] = rows.sequences[row]
    return Packing(plan, sum(rows.sizes))


class _Rows(NamedTuple):
    sequences: list[list[int]]
    sizes: list[int]

    def duration(self, ranks: int) -> int:
        """How long the step takes, in tokens: each pass is as slow as its fullest row."""
        return sum(sorted(self.sizes, reverse=True)[::ranks])


class _Families:
    """A family is a run of neighbours in the sorted order, which share a long prefix and so go into the same row.

    It is named by its first place, which is also its index in `last`, `size` and `prefix`. Neighbours are joined
    starting with those that share the most. A family stops growing when it would not fit in a row, or would have
    over `grain` tokens after its prefix.
    """

    def __init__(self, trie: SortedTrie, capacity: int, grain: int) -> None:
        self._trie, self._capacity, count = trie, capacity, len(trie.lengths)
        self._minima = [level.data for level in trie.minima]  # A memoryview gives plain ints, and is quicker to index.
        self._shared_by_all = trie.shared_by_all
        self.last, self.size, self.prefix = list(range(count)), trie.lengths.tolist(), trie.lengths.tolist()
        last, size, first_of, is_first = self.last, self.size, list(range(count)), np.ones(count, bool)
        boundaries = np.flatnonzero(trie.shared >= self._shared_by_all + _WORTH_KEEPING_TOGETHER)
        boundaries = boundaries[np.argsort(-trie.shared[boundaries], kind="stable")]
        for right, common in zip(boundaries.tolist(), trie.shared[boundaries].tolist(), strict=True):
            left = first_of[right - 1]
            joined = size[left] + size[right] - common
            if joined <= capacity and joined - common <= grain:
                last[left], size[left], self.prefix[left] = last[right], joined, common
                first_of[last[right]], is_first[right] = left, False
        firsts = np.flatnonzero(is_first)
        self._family_of = firsts[np.cumsum(is_first) - 1]
        self._largest_first: list[int] = firsts[np.argsort(-np.array(size)[firsts], kind="stable")].tolist()
        # A clan is a run of relatives: sequences that share more than all sequences do.
        starts_clan = trie.shared < self._shared_by_all + _WORTH_A_LOOK
        self._clans: list[int] = (np.cumsum(starts_clan) - 1).tolist()
        links = np.where(starts_clan, trie.lengths, trie.shared)
        self._clan_prefixes: list[int] = np.minimum.reduceat(links, np.flatnonzero(starts_clan)).tolist()

    def first_fit(self) -> _Rows:
        """Fills one row after another with the largest family that is sure to fit, and prefers the last one's clan."""
        rows: list[list[int]] = []
        placed, size_of = set(), self.size.__getitem__
        left, left_of_clan = self._largest_first[::-1], defaultdict(list)
        for first in left:
            left_of_clan[self._clans[first]].append(first)

        def take(families: list[int], room: int) -> int | None:
            at = bisect(families, room, key=size_of)
            while at:
                at -= 1
                if (family := families.pop(at)) not in placed:
                    placed.add(family)
                    return family
            return None

        while (family := take(left, sys.maxsize)) is not None:
            members, size = [family], size_of(family)
            while True:
                room, clan = self._capacity - size, self._clans[family]
                family = take(left_of_clan[clan], room + self._clan_prefixes[clan])
                if family is None and (family := take(left, room + self._shared_by_all)) is None:
                    break
                size += self._added(members, family)
                insort(members, family)
            rows.append(members)
        return self._rows(rows)

    def spread(self, count: int) -> _Rows | None:
        """Puts each family, largest first, into the one of `count` rows that it leaves smallest. None if they overflow.

        That is the emptiest row, or the emptiest of those that hold a family of the same clan.
        """
        openers = self._largest_first[:count]
        members, sizes = [[family] for family in openers], [self.size[family] for family in openers]
        clans = self._clans
        # Heaps of (size, row). An entry is brought up to date only when it reaches the top.
        every_row = sorted((size, row) for row, size in enumerate(sizes))
        rows_of_clan: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for size, row in every_row:
            rows_of_clan[clans[openers[row]]].append((size, row))

        def emptiest(heap: list[tuple[int, int]]) -> int:
            while heap[0][0] != sizes[row := heap[0][1]]:
                heapreplace(heap, (sizes[row], row))
            return row

        for family in self._largest_first[count:]:
            row, relatives = emptiest(every_row), rows_of_clan[clans[family]]
            size, other = sizes[row] + self.size[family] - self._shared_by_all, None  # At most that.
            if relatives:
                size, other = sizes[row] + self._added(members[row], family), emptiest(relatives)
                if other != row and (there := sizes[other] + self._added(members[other], family)) <= size:
                    row, size = other, there
            if size > self._capacity:
                return None
            if row != other:
                heappush(relatives, (size, row))
            sizes[row] = size
            insort(members[row], family)
        return self._rows(members)

    def _rows(self, members: list[list[int]]) -> _Rows:
        row_of_family, row_of_sequence = np.zeros((2, len(self.last)), np.int64)
        row_of_family[list(chain.from_iterable(members))] = np.repeat(np.arange(len(members)), list(map(len, members)))
        row_of_sequence[self._trie.order] = row_of_place = row_of_family[self._family_of]
        sequences = self._trie.order[np.argsort(row_of_place, kind="stable")].tolist()
        bounds = pairwise([0, *np.cumsum(np.bincount(row_of_place)).tolist()])
        return _Rows([sequences[start:stop] for start, stop in bounds], self._trie.tokens(row_of_sequence)[0].tolist())

    def _added(self, members: list[int], family: int) -> int:
        """The tokens that `family` adds to a row. It shares the most with the members just before and after it."""
        at = bisect(members, family)
        before = self._common(self.last[members[at - 1]], family) if at else 0
        after = self._common(self.last[family], members[at]) if at < len(members) else 0
        return self.size[family] - before - after + min(before, after, self.prefix[family])

    def _common(self, first: int, second: int) -> int:
        """`SortedTrie.common` for one pair."""
        level = (second - first).bit_length() - 1
        one, other = self._minima[level][first], self._minima[level][second - (1 << level)]
        return one if one < other else other
