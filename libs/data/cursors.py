"""How far each source has been read, in a form that outlasts a change of the weights, the batch size or the row length.

A source is a range of positions: its tokens, or its examples. A run cuts it into items of `length` positions, and
reads them in a shuffled order. So what it has read of the current epoch is the start of a permutation, a `Stretch`.
A branch with the same items just counts on. Any other takes the positions that are still unread, in the order of the
files, cuts those into items of its own, and adds a second stretch to the cursor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from libs.data.shuffling import Indices, permute

Cursor = dict[str, Any]
"""`finished` epochs, the `stretches` of the current one, and both together as a number of `epochs`. It is JSON."""

_CHUNK = 2**20


class Stretch(NamedTuple):
    """The first `draws` of a shuffle of `pool` items. This source's are the `items` that begin at `first`."""

    length: int
    first: int
    items: int
    pool: int
    seed: int | None
    """None for the order of the files."""
    stream: int
    epoch: int
    draws: int

    def at(self, draws: Indices) -> Indices:
        return draws if self.seed is None else permute(draws, self.pool, self.seed, self.stream, self.epoch)


class Unread:
    """What `stretches` have left of `size` positions, numbered from 0. This takes 8 bytes for each item they read."""

    def __init__(self, size: int, stretches: Sequence[Stretch]) -> None:
        self.size, self.stretches, self._gaps = size, stretches, []
        for one in stretches:
            chunks = (one.at(np.arange(at, min(at + _CHUNK, one.draws))) for at in range(0, one.draws, _CHUNK))
            read = np.concatenate([items[(one.first <= items) & (items < one.first + one.items)] for items in chunks])
            read = np.sort(read - one.first)
            # A source is shorter than it was if more of its end is held out.
            self.size -= int(np.clip(self.size - read * one.length, 0, one.length).sum())
            self._gaps.append((one.length, read - np.arange(len(read))))  # The unread items before each read one.

    def positions(self, numbers: Indices) -> Indices:
        for length, gaps in reversed(self._gaps):
            numbers = numbers + length * np.searchsorted(gaps, numbers // length, side="right")
        return numbers


class Pool:
    """Sources that are shuffled together: one source of a weighted mix, or all of a list without weights."""

    def __init__(
        self, sizes: Mapping[str, int], cursors: Mapping[str, Cursor], length: int, seed: int | None, stream: int
    ) -> None:
        self._sizes, self._length, self._seed, self._stream = sizes, length, seed, stream
        self._finished = [cursors.get(key, {}).get("finished", 0) for key in sizes]
        read = [[Stretch(**one) for one in cursors.get(key, {}).get("stretches", ())] for key in sizes]

        def begin(closed: list[list[Stretch]], stream: int, epoch: int, draws: int) -> list[Stretch]:
            self.unread = [Unread(size, own) for size, own in zip(sizes.values(), closed, strict=True)]
            self._current = self._cut([unread.size for unread in self.unread], stream, epoch, draws)
            return self._current

        last = [own[-1] for own in read if own]
        if not last or begin([own[:-1] for own in read], last[0].stream, last[0].epoch, last[0].draws) != last:
            begin(read, stream, max(self._finished), 0)
        self.left = self._current[0].pool - self._current[0].draws
        """The draws until the current epoch ends."""
        self.items = sum(size // length for size in sizes.values())

    def take(self, draws: Indices) -> tuple[Indices, Indices]:
        """For draws counted from the cursors: each item's source, and its start.

        The start of an item that is cut from `unread` is its number there, plus the size of the source.
        """
        sources, starts = np.empty_like(draws), np.empty_like(draws)
        laps = np.where(draws < self.left, 0, 1 + (draws - self.left) // self.items)
        for lap in np.unique(laps).tolist():
            here = laps == lap
            stretches = self._after(int(draws[here][0]))[1]
            items = stretches[0].at(draws[here] - draws[here][0] + stretches[0].draws)
            firsts = np.array([one.first for one in stretches])
            sources[here] = own = np.searchsorted(firsts, items, side="right") - 1
            past = [
                size * bool(unread.stretches) for size, unread in zip(self._sizes.values(), self.unread, strict=True)
            ]
            starts[here] = (items - firsts[own]) * self._length + (0 if lap else np.array(past)[own])
        return sources, starts

    def cursors(self, draws: int) -> dict[str, Cursor]:
        """Where the sources are after this many more draws."""
        lap, stretches = self._after(draws)
        cursors = {}
        for (key, size), done, unread, one in zip(
            self._sizes.items(), self._finished, self.unread, stretches, strict=True
        ):
            read = [*([] if lap else unread.stretches), *([one] if one.draws else [])]
            epochs = done + lap + 1 - one.items * (1 - one.draws / one.pool) / (size // self._length)
            cursors[key] = {"epochs": epochs, "finished": done + lap, "stretches": [each._asdict() for each in read]}
        return cursors

    def _after(self, draws: int) -> tuple[int, list[Stretch]]:
        """How many epochs end within `draws`, and each source's stretch after them."""
        if draws < self.left:
            return 0, [one._replace(draws=one.draws + draws) for one in self._current]
        laps, rest = divmod(draws - self.left, self.items)
        return laps + 1, self._cut(list(self._sizes.values()), self._stream, self._current[0].epoch + laps + 1, rest)

    def _cut(self, sizes: list[int], stream: int, epoch: int, draws: int) -> list[Stretch]:
        ends = np.cumsum([size // self._length for size in sizes]).tolist()
        return [
            Stretch(self._length, first, end - first, ends[-1], self._seed, stream, epoch, draws)
            for first, end in zip([0, *ends], ends, strict=False)
        ]
