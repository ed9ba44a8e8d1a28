from collections import Counter

import numpy as np
import pytest
import torch

from libs.data.forest import Branch, Forest, branch_of_tokens, tokens_of_branch
from libs.data.packing import pack
from libs.data.trie import SortedTrie


def random_branches(seed, longest=12, most=20, vocabulary=3):
    """Branches grown from one another, so with duplicates, and with some that are a prefix of another."""
    rng = np.random.default_rng(seed)
    sequences = []
    for _ in range(rng.integers(1, most)):
        stem = sequences[rng.integers(len(sequences))] if sequences and rng.random() < 0.8 else []
        stem = stem if rng.random() < 0.3 else stem[: rng.integers(len(stem) + 1)]
        tail = rng.integers(0, vocabulary, rng.integers(longest) * (rng.random() < 0.7)) * 40_000
        sequences.append((stem + tail.tolist())[: 2 * longest] or [1])
    return [Branch(np.array(ids), rng.random(len(ids)) < 0.6) for ids in sequences]


def prefixes(sequences):
    return Counter(tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids) + 1))


def common_length(sequences):
    return sum(count == len(sequences) for count in prefixes(sequences).values())


def seen_by(forest, query):
    """What the attention rule shows the query."""
    ids, ends = forest.input_ids.tolist(), forest.subtree_end.tolist()
    return tuple(ids[key] for key in range(query + 1) if query < ends[key])


def family(stem, prefix, count, length):
    return [np.array([stem] * prefix + [1000 + index] * length) for index in range(count)]


def row_sizes(packing, sequences):
    return [[len(prefixes(sequences[at].tolist() for at in row)) for row in rows] for rows in packing.rows]


@pytest.mark.parametrize("share", [True, False])
def test_forest_holds_exactly_the_contexts_and_targets_of_its_branches(share):
    for seed in range(60):
        branches = random_branches(seed)
        forest = Forest.of(branches, share)
        contexts = [seen_by(forest, query) for query in range(len(forest))]
        expected = prefixes(ids.tolist() for ids, *_ in branches)
        assert len(forest) == (len(expected) if share else expected.total())
        assert forest.position_ids.tolist() == [len(context) - 1 for context in contexts]
        assert Counter(c for c, n in zip(contexts, forest.token_counts, strict=True) for _ in range(n)) == expected
        assert [contexts[end] for end in forest.branch_ends] == [tuple(ids) for ids, *_ in branches]

        targets = Counter()
        for position, token, count in zip(
            forest.target_positions, forest.target_ids.tolist(), forest.target_counts.tolist(), strict=True
        ):
            targets[contexts[position], token] += count
        assert +targets == Counter(
            (tuple(ids[:at]), ids[at]) for ids, trained, _ in branches for at in range(1, len(ids)) if trained[at]
        )


def test_sums_along_branches_are_those_of_each_branch_alone():
    branches = random_branches(3)
    forest = Forest.of(branches)
    sums = forest.sum_along_branches(forest.input_ids[:, None].double())
    assert sums[:, 0].tolist() == [ids.sum() for ids, *_ in branches]
    assert forest.branch_lengths.tolist() == [len(ids) for ids, *_ in branches]


@pytest.mark.parametrize("seed", range(4))
def test_the_linear_maps_agree_with_the_mask_of_branches_and_tokens(seed):
    forest = Forest.of(random_branches(seed))
    mask, values = forest.branch_mask(), torch.randn(len(forest), 3, dtype=torch.float64, requires_grad=True)
    sums, expected = forest.sum_along_branches(values), mask.double() @ values
    torch.testing.assert_close(sums, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), values) for x in (sums, expected)))
    assert mask[branch_of_tokens(forest), torch.arange(len(forest))].all()
    assert all(tokens_of_branch(forest, at).equal(row.nonzero()[:, 0]) for at, row in enumerate(mask))


def test_a_row_of_many_branches_is_summed_without_their_mask(monkeypatch):
    forest = Forest.of([Branch([1, 2, 3 + index], [False] * 3) for index in range(500)])
    monkeypatch.delattr(Forest, "branch_mask")
    assert forest.sum_along_branches(torch.ones(len(forest), 1)).unique().tolist() == [3]


def test_padding_row_weighs_nothing_but_has_a_target():
    forest = Forest.of([])
    assert forest.target_counts.tolist() == forest.token_counts.tolist() == [0]
    assert forest.sum_along_branches(torch.ones(1, 4)).shape == (0, 4)


@pytest.mark.parametrize("share", [True, False])
def test_every_sequence_is_placed_once_in_a_row_that_fits(share):
    for seed in range(150):
        sequences = [ids for ids, *_ in random_branches(seed, longest=[12, 100][seed % 2], most=40)]
        ranks, capacity = 1 + seed % 5, max(map(len, sequences)) * (1 + seed % 3)
        packing = pack(sequences, capacity, ranks, share)
        assert len(packing.rows) == ranks and len({len(rows) for rows in packing.rows}) == 1
        rows = [row for rows in packing.rows for row in rows if row]
        assert sorted(index for row in rows for index in row) == list(range(len(sequences)))
        sizes = [len(Forest.of([Branch(sequences[at], [0]) for at in row], share)) for row in rows]
        assert max(sizes) <= capacity and sum(sizes) == packing.tokens


def test_first_fit_decreasing_fills_rows():
    sequences = [np.full(length, length) for length in (10, 20, 30, 40, 60, 70, 80, 90)]
    assert row_sizes(pack(sequences, 100, 1), sequences) == [[100, 100, 100, 100]]


def test_a_row_counts_a_shared_prefix_once():
    sequences = family(0, 90, 20, 1)
    assert row_sizes(pack(sequences, 100, 1), sequences) == [[100, 100]]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_questions_stay_with_their_document(ranks):
    sequences = [ids for document in range(8) for ids in family(document, 200, 5, 10)]
    assert pack(sequences, 600, ranks).tokens == 8 * 250


def test_ranks_get_even_shares_even_when_one_row_would_hold_everything():
    lengths = np.random.default_rng(0).integers(20, 200, 64)
    sequences = [np.array([0] * 30 + [1 + index] * length) for index, length in enumerate(lengths)]
    sizes = np.array(row_sizes(pack(sequences, 10_000, 4), sequences))
    assert sizes.shape == (4, 1) and sizes.max() <= 1.02 * sizes.mean()


def test_the_trie_knows_what_any_two_sequences_and_any_set_have_in_common():
    for seed in range(10):
        sequences = [ids for ids, *_ in random_branches(seed, longest=150, most=12)]
        trie = SortedTrie.of(sequences)
        first, second = np.triu_indices(len(sequences), 1)
        pairs = zip(trie.order[first], trie.order[second], strict=True)
        expected = [common_length([sequences[a].tolist(), sequences[b].tolist()]) for a, b in pairs]
        assert trie.common(first, second).tolist() == expected
        sets = [[ids.tolist() for ids in sequences[start::3]] for start in range(min(3, len(sequences)))]
        tokens, _, common = trie.tokens(np.arange(len(sequences)) % 3)
        assert tokens.tolist() == [len(prefixes(members)) for members in sets]
        assert common.tolist() == [common_length(members) for members in sets]


def test_the_rows_of_a_large_job_seldom_mix_long_system_prompts():
    random = np.random.default_rng(0)
    lengths = random.integers(20, 200, 2048)
    sequences = [np.array([index % 4] * 500 + [9 + index] * length) for index, length in enumerate(lengths)]
    packing = pack(sequences, 4096, 128)
    sizes = [len(Forest.of([Branch(sequences[at], [0]) for at in row])) for (row,) in packing.rows]
    assert sum(sizes) == packing.tokens <= 140 * 500 + lengths.sum()  # Rows that mixed all four would hold 512 prompts.
