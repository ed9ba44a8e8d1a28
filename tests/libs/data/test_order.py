import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data import Batching
from libs.data.order import Order, Position, Supply
from libs.data.shuffling import permute

SIZES = st.lists(st.integers(1, 1500), min_size=1, max_size=3)


def order_of(sizes, weights=None, batch_size=1, **options):
    mix = [Supply(str(at), str(at), size, weights and weights[at]) for at, size in enumerate(sizes)]
    return Order(mix, Batching(batch_size, 1, 1, **options))


def pairs(order, *steps):
    return [
        pair for step in steps for pair in zip(*(part.tolist() for part in order.phase(step).step(step)), strict=True)
    ]


def items(order, step):
    return [index for _, index in pairs(order, step)]


@given(SIZES, st.integers(0, 2**40), st.integers(50, 400))
def test_each_epoch_visits_every_item_once(sizes, seed, batch_size):
    order = order_of(sizes, batch_size=batch_size, seed=seed)
    steps = order.steps_per_epoch
    everything = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    for first in (1, steps + 1):
        assert sorted(pairs(order, *range(first, first + steps))) == everything


@pytest.mark.parametrize("size", [50, 5000])
def test_each_epoch_and_seed_has_its_own_order(size):
    orders = [items(order_of([size], batch_size=size, seed=seed), step) for seed in (0, 1) for step in (1, 2)]
    correlations = np.corrcoef([np.arange(size), *orders]) - np.eye(5)
    assert np.abs(correlations).max() < 4 / size**0.5


def test_neighbours_are_not_kept_together():
    order = permute(np.arange(100_000), 100_000, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.015


def test_without_shuffling_items_come_in_file_order():
    assert pairs(order_of([2, 1], shuffle=False), 1, 2, 3, 4, 5) == [(0, 0), (0, 1), (1, 0), (0, 0), (0, 1)]


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 9)), min_size=2, max_size=4))
def test_a_mix_keeps_its_shares_and_exhausts_a_source_before_repeating_it(sources):
    sizes, weights = zip(*sources, strict=True)
    order = order_of(sizes, weights, 100)
    drawn, indices = np.array(pairs(order, 1, 2, 3)).T
    assert pairs(order, 1, 2, 3) == pairs(order_of(sizes, weights, 300), 1)
    for source, size in enumerate(sizes):
        share = weights[source] / sum(weights)
        assert np.abs(np.cumsum(drawn == source) - share * np.arange(1, 301)).max() <= len(sizes) / 2
        own = indices[drawn == source].tolist()
        assert order.epochs(3)[str(source)] == pytest.approx(len(own) / size)
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


@st.composite
def branches(draw):
    """A run's settings: its sources in any order, with or without weights, and its sizes, seed and steps."""
    keys = draw(st.lists(st.sampled_from("abc"), min_size=1, unique=True))
    weights = [draw(st.integers(1, 5)) for _ in keys] if draw(st.booleans()) else [None] * len(keys)
    batching = Batching(
        draw(st.integers(1, 9)), 1, 1, draw(st.integers(0, 1)), draw(st.sampled_from([True, True, False]))
    )
    return keys, weights, batching, draw(st.sampled_from([1, 2, 3, 4, 8])), draw(st.integers(1, 6))


@given(st.fixed_dictionaries(dict.fromkeys("abc", st.integers(8, 300))), st.lists(branches(), min_size=2, max_size=5))
def test_no_token_repeats_before_its_source_is_used_up_whatever_a_branch_changes(sizes, runs):
    position, seen = Position(), {key: set() for key in sizes}
    for keys, weights, batching, length, steps in runs:
        order = Order([Supply(k, k, sizes[k], w) for k, w in zip(keys, weights, strict=True)], batching, length=length)
        order.seek(position)
        for step in range(position.step + 1, position.step + steps + 1):
            phase = order.phase(step)
            sources, starts = phase.step(step)
            assert len(starts) == batching.global_batch_size or not (weights[0] and len(keys) > 1)
            for source, start in zip(sources, starts, strict=True):
                key, row = keys[source], set(phase.positions(source, start + np.arange(length)).tolist())
                assert len(row) == length and max(row) < sizes[key]
                if len(row & seen[key]):
                    assert sizes[key] - len(seen[key]) < 8  # Less than the longest row is left.
                    seen[key].clear()
                seen[key] |= row
            for key, cursor in order.position(step).cursors.items():
                if not cursor["stretches"]:  # Its epoch has ended just now.
                    assert not seen[key] or sizes[key] - len(seen[key]) < 8
                    seen[key].clear()
        position = Position(**json.loads(json.dumps(order.position(step)._asdict())))


@pytest.mark.parametrize("weights", [None, [3, 1]])
@pytest.mark.parametrize("stop", [1, 4, 9])
def test_a_branch_that_changes_nothing_reads_what_the_run_would_have(weights, stop):
    whole, branch = order_of([11, 5], weights, 5), order_of([11, 5], weights, 5)
    branch.seek(whole.position(stop))
    assert pairs(branch, *range(stop + 1, 20)) == pairs(whole, *range(stop + 1, 20))
    assert branch.position(19) == whole.position(19)


def test_a_late_step_of_a_trillion_items_needs_no_table_even_with_other_weights():
    first, branch = order_of([10**12, 10**11], [1, 1], 32), order_of([10**12, 10**11], [3, 1], 64)
    branch.seek(first.position(10**10))
    sources, indices = np.array(pairs(branch, 10**10 + 1)).T
    assert np.bincount(sources).tolist() == [48, 16] and len(set(indices)) == 64


def test_the_order_never_changes_under_a_stored_run():
    assert items(order_of([10], None, 5, seed=1), 1) == [1, 8, 2, 6, 0]
    assert items(order_of([10**6], None, 3, seed=1), 1) == [477532, 493443, 490611]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, ["a1 a2 b2", "a0 b0 a3", "b1", "a1 b1 a3", "b2 b0 a0", "a2"]),
        ([1, 2], ["b1 a1 b0", "b2 a2 b0", "b2", "a0 b1 b2", "a3 b0 b1", "a1"]),
    ],
)
def test_the_runs_of_earlier_releases_keep_their_order_and_their_short_steps(weights, expected):
    order = order_of([4, 3], weights, 3, seed=1)
    order.seek(Position(short_steps=True))
    assert [
        " ".join("ab"[source] + str(index) for source, index in pairs(order, step)) for step in range(1, 7)
    ] == expected
