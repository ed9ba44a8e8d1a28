import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data.order import Order, permute

SIZES = st.lists(st.integers(1, 1500), min_size=1, max_size=3)


def pairs(taken):
    return list(zip(*(part.tolist() for part in taken), strict=True))


@given(SIZES, st.integers(0, 2**40), st.integers(50, 400))
def test_each_epoch_visits_every_item_once(sizes, seed, batch_size):
    order = Order(sizes, seed=seed)
    steps = order.steps_per_epoch(batch_size)
    everything = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    for first in (1, steps + 1):
        seen = [pair for step in range(first, first + steps) for pair in pairs(order.step(step, batch_size))]
        assert sorted(seen) == everything


@pytest.mark.parametrize("size", [50, 5000])
def test_each_epoch_and_seed_has_its_own_order(size):
    orders = [Order([size], seed=seed).take(epoch * size, (epoch + 1) * size)[1] for seed in (0, 1) for epoch in (0, 1)]
    correlations = np.corrcoef([np.arange(size), *orders]) - np.eye(5)
    assert np.abs(correlations).max() < 4 / size**0.5


def test_neighbours_are_not_kept_together():
    order = permute(np.arange(100_000), 100_000, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.015


def test_without_shuffling_items_come_in_file_order():
    assert pairs(Order([2, 1], shuffle=False).take(0, 5)) == [(0, 0), (0, 1), (1, 0), (0, 0), (0, 1)]


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 9)), min_size=1, max_size=4), st.integers(0, 300))
def test_a_mix_keeps_its_shares_and_exhausts_a_source_before_repeating_it(sources, cut):
    sizes, weights = zip(*sources, strict=True)
    order = Order(sizes, weights)
    drawn, indices = order.take(0, 300)
    assert pairs(order.take(0, cut)) + pairs(order.take(cut, 300)) == pairs((drawn, indices))
    for source, size in enumerate(sizes):
        share = weights[source] / sum(weights)
        assert np.abs(np.cumsum(drawn == source) - share * np.arange(1, 301)).max() <= len(sizes) / 2
        own = indices[drawn == source].tolist()
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


def test_a_late_step_of_a_trillion_items_needs_no_table():
    sources, indices = Order([10**12, 10**11], [3, 1]).step(10**10, 64)
    assert np.bincount(sources).tolist() == [48, 16] and len(set(indices)) == 64


def test_the_order_never_changes_under_a_stored_run():
    assert Order([10], seed=1).take(0, 5)[1].tolist() == [1, 8, 2, 6, 0]
    assert Order([10**6], seed=1).take(0, 3)[1].tolist() == [477532, 493443, 490611]
