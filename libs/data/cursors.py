"""How far each source has been read, in a form that outlasts a change of the weights, the batch size or the row length.

A source is a range of positions: its tokens, or its examples. A run cuts it into items of `length` positions, and
reads them in a shuffled order. So what it has read of the current epoch is the start of a permutation, a `Stretch`.
A branch with the same items just counts on. Any other takes the positions that are still unread, in the order of the
files, cuts those into items of its own, and adds a second stretch to the cursor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from libs.data.shuffling import Indices, permute, random_bits

Cursor = dict[str, Any]
"""`finished` epochs, the `stretches` of the current one, and both together as a number of `epochs`. It is JSON.

If a stretch is of examples in runs, the cursor also has the `offset` of their `ImageKeys`."""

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

    def read(self) -> Indices:
        """The items of this source that were drawn, numbered from 0 and sorted."""
        draws = (np.arange(at, min(at + _CHUNK, self.draws)) for at in range(0, self.draws, _CHUNK))
        chunks = (self.at(chunk) - self.first for chunk in draws)
        return np.sort(np.concatenate([items[(items >= 0) & (items < self.items)] for items in chunks]))


class Unread:
    """What `stretches` have left of `size` positions, numbered from 0. This takes 8 bytes for each item they read."""

    def __init__(self, size: int, stretches: Sequence[Stretch]) -> None:
        self.size, self.stretches, self._gaps = size, stretches, []
        for one in stretches:
            read = one.read()
            # A source is shorter than it was if more of its end is held out.
            self.size -= int(np.clip(self.size - read * one.length, 0, one.length).sum())
            self._gaps.append((one.length, read - np.arange(len(read))))  # The unread items before each read one.

    def positions(self, numbers: Indices) -> Indices:
        for length, gaps in reversed(self._gaps):
            numbers = numbers + length * np.searchsorted(gaps, numbers // length, side="right")
        return numbers


class ImageKeys(NamedTuple):
    """An image is computed once for its examples in a step. So an item is a *run* of a few examples of one image."""

    keys: np.ndarray
    """[examples] The key of an image in each of a source's examples, or 0."""
    offset: int
    """The examples in the sources before this one. The arrangement's random bits depend on it."""

    def runs(self, examples: Indices, length: int, seed: int | None) -> Indices:
        """[runs, length] First each image's whole runs, then what is left of each, and -1 to fill the last run."""
        if length == 1 or seed is None:
            return examples.reshape(-1, length)
        keys, indices = self.keys[examples], examples + self.offset
        bits = random_bits(np.where(keys == 0, indices, keys), seed)
        order = np.lexsort((random_bits(indices, seed), bits))
        first, stop = (np.searchsorted(bits[order], bits[order], side) for side in ("left", "right"))
        is_left_over = np.arange(len(order)) >= stop - (stop - first) % length
        arranged = examples[order[np.argsort(is_left_over, kind="stable")]]
        return np.append(arranged, np.full(-len(order) % length, -1)).reshape(-1, length)


class UnreadRuns:
    """`Unread` for examples, in runs of `length`. Each stretch had arranged them by its own length and seed."""

    def __init__(self, images: ImageKeys, stretches: Sequence[Stretch], length: int, seed: int | None) -> None:
        left = np.arange(len(images.keys))
        for one in stretches:
            runs = np.delete(images.runs(left, one.length, one.seed), one.read(), axis=0)
            left = np.sort(runs[runs >= 0])
        self._examples = images.runs(left, length, seed).ravel()
        self.size, self.stretches = len(self._examples), stretches

    def positions(self, numbers: Indices) -> Indices:
        return self._examples[numbers]


class Pool:
    """Sources that are shuffled together: one source of a weighted mix, or all of a list without weights.

    Each of `sources` is a number of positions, or the `ImageKeys` of its examples.
    """

    def __init__(
        self,
        sources: Mapping[str, int | ImageKeys],
        cursors: Mapping[str, Cursor],
        length: int,
        seed: int | None,
        stream: int,
    ) -> None:
        self._length, self._seed, self._stream = length, seed, stream
        self._finished = [cursors.get(key, {}).get("finished", 0) for key in sources]
        read = [[Stretch(**one) for one in cursors.get(key, {}).get("stretches", ())] for key in sources]
        self._offsets: dict[str, int] = {}

        def unread_of(key: str, stretches: list[Stretch]) -> Unread | UnreadRuns:
            if not isinstance(source := sources[key], ImageKeys):
                return Unread(source, stretches)
            self._offsets[key] = cursors.get(key, {}).get("offset", source.offset)  # A branch may move the source.
            return UnreadRuns(source._replace(offset=self._offsets[key]), stretches, length, seed)

        self.whole = [unread_of(key, []) for key in sources]
        self._sizes = {key: whole.size for key, whole in zip(sources, self.whole, strict=True)}

        def begin(closed: list[list[Stretch]], stream: int, epoch: int, draws: int) -> list[Stretch]:
            self.unread = [
                unread_of(key, own) if own else whole
                for key, own, whole in zip(sources, closed, self.whole, strict=True)
            ]
            self._current = self._cut([unread.size for unread in self.unread], stream, epoch, draws)
            return self._current

        last = [own[-1] for own in read if own]
        if not last or begin([own[:-1] for own in read], last[0].stream, last[0].epoch, last[0].draws) != last:
            begin(read, stream, max(self._finished), 0)
        self.left = self._current[0].pool - self._current[0].draws
        """The draws until the current epoch ends."""
        self.items = sum(size // length for size in self._sizes.values())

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
            if key in self._offsets and any(each.length > 1 for each in read):
                cursors[key]["offset"] = self._offsets[key]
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
