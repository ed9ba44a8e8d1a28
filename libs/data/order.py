"""Which items a step reads, computed from the seed, the step, and the position at which the run began.

Mixing by weight uses a formula for how many of the first n draws come from each source.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from libs.data.batches import Batching
from libs.data.cursors import Cursor, ImageKeys, Pool
from libs.data.shuffling import Indices


class Supply(NamedTuple):
    """One source, as the order sees it."""

    name: str
    key: str
    """A digest of the content. It finds the source's cursor, whatever the source's path or its place in the list."""
    size: int
    """The tokens to predict, or the examples."""
    weight: float | None = None
    images: ImageKeys | None = None
    """For examples, whose items are then runs. `Phase.positions` gives -1 for the places that fill the last run."""


class Position(NamedTuple):
    """Where the data is after `step`. Checkpoints store it. Nothing in it depends on the ranks or the micro-batches."""

    step: int = 0
    draws: int = 0
    cursors: Mapping[str, Cursor] = {}
    short_steps: bool = False
    """Whether each epoch of a weighted mix ends in a short step, as it does in the runs of earlier releases."""


class Phase:
    """The steps after `start` that read from one mix, in items of `length` positions.

    Without weights, an epoch has every item once, and its last step may be short. With weights, each source gets its
    share of the draws, evenly spread, and goes through all of its own items before it repeats one.
    """

    def __init__(self, mix: Sequence[Supply], start: Position, batching: Batching, length: int, endless: bool) -> None:
        self.mix, self.start, self._batch_size = mix, start, batching.global_batch_size
        keys = [source.key for source in mix]
        self.keys = [key + "+" * keys[:index].count(key) for index, key in enumerate(keys)]  # A source may come twice.
        sources = {key: source.images or source.size for key, source in zip(self.keys, mix, strict=True)}
        weights = [Fraction(str(source.weight)) for source in mix if source.weight] or [Fraction(1)]
        groups = [{key: source} for key, source in sources.items()] if len(weights) > 1 else [sources]
        seed = batching.seed if batching.shuffle else None
        self._pools = [Pool(group, start.cursors, length, seed, stream) for stream, group in enumerate(groups)]
        self._sources = [pair for pool in self._pools for pair in zip(pool.whole, pool.unread, strict=True)]
        # Each pool's share of the draws that the pools before it left.
        self._shares = [weight / sum(weights[pool:]) for pool, weight in enumerate(weights)]
        self._endless = endless or (len(weights) > 1 and not start.short_steps)
        self.items = sum(pool.items for pool in self._pools)

    def draws_after(self, step: int) -> int:
        size, steps = self._batch_size, step - self.start.step
        left = sum(pool.left for pool in self._pools)
        if self._endless or steps * size < left:
            return self.start.draws + steps * size
        epochs, steps = divmod(steps - -(-left // size), -(-self.items // size))
        return self.start.draws + left + epochs * self.items + steps * size

    def step(self, step: int) -> tuple[Indices, Indices]:
        """For each item of the step, over all ranks: its source's index in `mix`, and its start, for `positions`."""
        first, stop = self.draws_after(step - 1), self.draws_after(step)
        sources, starts = np.empty(stop - first, np.int64), np.empty(stop - first, np.int64)
        left, before = np.arange(stop - first), self._counts(self.start.draws)
        for index, (pool, share) in enumerate(zip(self._pools, self._shares, strict=True)):
            taken = np.array(_taken(range(first, first + len(left) + 1), share))
            here = np.diff(taken) > 0
            within, starts[left[here]] = pool.take(taken[:-1][here] - before[index])
            sources[left[here]] = index + within
            left, first = left[~here], first - int(taken[0])
        return sources, starts

    def positions(self, source: int, numbers: Indices) -> Indices:
        """The places in the source of `start + offset`. For tokens they are the same, until a branch cuts anew."""
        whole, unread = self._sources[source]
        if not unread.stretches:
            return whole.positions(numbers)
        is_cut, places = numbers >= whole.size, np.empty_like(numbers)
        places[is_cut] = unread.positions(numbers[is_cut] - whole.size)
        places[~is_cut] = whole.positions(numbers[~is_cut])
        return places

    def position(self, step: int) -> Position:
        """The cursors of sources that this phase does not read stay as they were."""
        draws, cursors = self.draws_after(step), dict(self.start.cursors)
        for pool, now, before in zip(self._pools, self._counts(draws), self._counts(self.start.draws), strict=True):
            cursors |= pool.cursors(now - before)
        return Position(step, draws, cursors)

    def _counts(self, draws: int) -> list[int]:
        counts: list[int] = []
        for share in self._shares:
            counts += _taken([draws - sum(counts)], share)
        return counts


class Order:
    """Every step's items from `mix`. With `endless`, no step is short. `anneal` is the mix of a last phase."""

    def __init__(
        self,
        mix: Sequence[Supply],
        batching: Batching,
        *,
        length: int = 1,
        endless: bool = False,
        anneal: Sequence[Supply] = (),
    ) -> None:
        self._mix, self._anneal = mix, anneal
        self._phase = partial(Phase, batching=batching, length=length, endless=endless)
        self._phases = [self._phase(mix, Position())]
        self.steps_per_epoch = -(-self._phases[0].items // batching.global_batch_size)

    def seek(self, start: Position, anneal_after: int | None = None) -> None:
        """Let the steps after `start` go on from its cursors, and those after `anneal_after` read the last mix."""
        self._phases[1:] = []
        if anneal_after is None or not self._anneal or start.step < anneal_after:
            self._phases.append(self._phase(self._mix, start))
        if anneal_after is not None and self._anneal:
            start = start if start.step >= anneal_after else self.position(anneal_after)
            self._phases.append(self._phase(self._anneal, start))

    def phase(self, step: int) -> Phase:
        return next(phase for phase in reversed(self._phases) if phase.start.step < max(step, 1))

    def position(self, step: int) -> Position:
        return self.phase(step).position(step)

    def epochs(self, step: int) -> dict[str, float]:
        """By name, how many times each source has been read after `step`. Empty if there is only one source."""
        names = {source.name: source.key for source in (*self._mix, *self._anneal)}
        if len(names) < 2:
            return {}
        phase = self.phase(step)
        names |= {source.name: key for source, key in zip(phase.mix, phase.keys, strict=True)}
        cursors = phase.position(step).cursors
        return {name: cursors[key]["epochs"] if key in cursors else 0.0 for name, key in names.items()}


def _taken(counts: Sequence[int], share: Fraction) -> list[int]:
    """Of the first n draws that get as far as a pool, it takes round(n * share)."""
    top, bottom = share.numerator, share.denominator
    return [(2 * n * top + bottom) // (2 * bottom) for n in counts]
