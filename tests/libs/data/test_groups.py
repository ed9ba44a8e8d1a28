import json
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from libs.data import Batching, Branch, Forest, Group, GroupBatches, pack_groups
from libs.data.order import Position, Supply
from libs.errors import UserError


def random_groups(seed, count):
    """Groups of one to four answers to a prompt. Prompts start alike, and some groups have the same one."""
    random, groups = np.random.default_rng(seed), []
    for index in range(count):
        prompt = [7] * 40 + np.random.default_rng(random.integers(5)).integers(50, size=40).tolist()[: index % 41]
        answers = [random.integers(3, size=random.integers(1, 30)).tolist() for _ in range(random.integers(1, 5))]
        branches = [Branch(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers]
        groups.append(Group(branches, {"advantage": [index + 0.5] * len(answers), "answer": answers}))
    return groups


@pytest.mark.parametrize("share", [True, False])
def test_each_group_is_whole_in_exactly_one_micro_batch_with_its_values(share):
    for seed in range(30):
        groups, ranks = random_groups(seed, 1 + seed), 1 + seed % 4
        batching = Batching(len(groups), 1 + seed % 3, 120, ranks=ranks)
        batches = [pack_groups(groups, replace(batching, rank=rank), share) for rank in range(ranks)]
        assert len({len(batch.micro_batches) for batch in batches}) == 1
        placed, computed = [], 0
        for micro_batch in (micro_batch for batch in batches for micro_batch in batch.micro_batches):
            forest, members = micro_batch["forest"], micro_batch["group_ids"].unique_consecutive().tolist()
            placed, computed = placed + members, computed + len(forest) * bool(members)
            assert len(members) == 1 or len(forest) <= batching.micro_batch_size * batching.seq_len
            answers = [answer for index in members for answer in groups[index].values["answer"]]
            assert forest.target_ids[forest.trained_targets].tolist() == [id for answer in answers for id in answer]
            assert torch.equal(micro_batch["answer"], forest.target_ids[forest.trained_targets])
            assert torch.equal(micro_batch["advantage"], micro_batch["group_ids"] + 0.5)
            assert forest.sum_per_branch(micro_batch["answer"]).tolist() == [sum(answer) for answer in answers]
            assert forest.trained_counts.tolist() == [len(answer) for answer in answers]
        assert sorted(placed) == list(range(len(groups)))
        tokens = sum(len(answer) for group in groups for answer in group.values["answer"])
        assert {(b.tokens, b.examples, b.computed_tokens) for b in batches} == {(tokens, len(groups), computed)}


def test_groups_share_a_prompt_and_fill_rows_as_if_it_were_there_once():
    groups = [Group([Branch([1] * 90 + [id], [0] * 90 + [1]) for id in (2 * n, 2 * n + 1)]) for n in range(1, 11)]
    batch = pack_groups(groups, Batching(10, 1, 100))
    assert [len(micro_batch["forest"]) for micro_batch in batch.micro_batches] == [100, 100]


def test_each_epoch_has_every_group_once_in_a_new_order():
    batches = GroupBatches(random_groups(0, 10), Batching(4, 1, 500, seed=3))
    first, second = ([index for step in steps for index in batches.indices(step)] for steps in ([1, 2, 3], [4, 5, 6]))
    assert len(batches) == 3 and sorted(first) == sorted(second) == list(range(10)) and first != second
    advantages = torch.cat([micro_batch["advantage"] for micro_batch in batches[3].micro_batches])
    assert set(advantages.tolist()) == {index + 0.5 for index in first[8:]}


def test_the_fingerprint_follows_tokens_and_labels_but_not_computed_floats():
    def fingerprint(ids=(1, 2), trained=(0, 1), label=1, reference=0.5):
        group = Group([Branch(ids, trained)], {"label": [label], "reference": [reference]})
        return GroupBatches([group], Batching(1, 1, 8)).fingerprint

    assert fingerprint() == fingerprint(reference=0.5000001) == fingerprint(ids=np.array([1, 2], np.uint32))
    assert len({fingerprint(), fingerprint(ids=(1, 3)), fingerprint(trained=(0, 0)), fingerprint(label=0)}) == 4


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Group([Branch([1, 2], [0, 1])] * 2, {"label": 1}), "one entry for each of its 2"),
        (Group([Branch([1, 2], [0, 1])] * 2, {"label": [1]}), "one entry for each of its 2"),
        (Group([Branch([1, 2], [0, 1])]), r"Group 1 has the values \[\]"),
        (Group([Branch([1, 2], [1])], {"label": [1]}), "one `trained` flag for each"),
        (Group([], {"label": []}), "Group 1 needs branches"),
    ],
)
def test_a_malformed_group_is_refused_by_its_index(second, message):
    with pytest.raises(UserError, match=message):
        GroupBatches([Group([Branch([1, 2], [0, 1])], {"label": [1]}), second], Batching(1, 1, 8))


def test_a_long_branchs_sum_keeps_its_digits():
    forest = Forest.of([Branch(np.arange(100_001), np.ones(100_001, bool))])
    assert forest.sum_per_branch(torch.full((100_000,), 0.1)).item() == pytest.approx(10_000, rel=1e-6)


def albums(*sizes, weights=None):
    """What `GroupBatches` reads of `Examples`, for sources of these sizes. Five or six examples share an image."""
    keys = np.concatenate([np.where(np.arange(size) % 7, -size - np.arange(size) // 6, 0) for size in sizes])
    supplies = [Supply(str(size), str(size), size, weights and weights[at]) for at, size in enumerate(sizes)]
    names = [(size, index) for size in sizes for index in range(size)]
    return SimpleNamespace(pack=None, images=keys.any(), image_keys=keys, supplies=supplies, names=names)


def read_in_turn(*legs):
    """The examples that each leg of (examples, batching, steps) reads. It is a branch of the leg before it."""
    position, read = Position(), []
    for examples, batching, count in legs:
        batches = GroupBatches(examples, batching)
        batches.order.seek(position)
        steps = [batches.indices(position.step + 1 + step) for step in range(count)]
        assert all(0 < len(step) <= batching.global_batch_size for step in steps)
        read += [examples.names[index] for step in steps for index in step]
        position = Position(*json.loads(json.dumps(batches.order.position(position.step + count))))
    return read


BATCHINGS = [Batching(size, 1, 1) for size in (16, 8, 6, 1)] + [Batching(8, 1, 1, seed=1), Batching(8, 1, 1, 0, False)]


@pytest.mark.parametrize("sizes", [(203,), (101, 102)])
def test_a_branch_reads_every_example_of_shared_images_before_it_repeats_one(sizes):
    examples = albums(*sizes)
    for first, second, third in permutations(BATCHINGS, 3):
        last = (examples, third, 2 * 203 // third.global_batch_size + 2)
        read = read_in_turn((examples, first, 3), (examples, second, 3), last)
        assert sorted(read[:203]) == sorted(read[203:406]) == sorted(examples.names)


@pytest.mark.parametrize("weights", [None, (1, 1)])
def test_a_branch_that_moves_a_source_of_shared_images_repeats_none_of_it(weights):
    batching = Batching(8, 1, 1)
    read = read_in_turn(
        (albums(101, 102, weights=weights), batching, 10), (albums(102, 101, weights=weights), batching, 20)
    )
    for size in (101, 102):
        assert sorted([index for source, index in read if source == size][:size]) == list(range(size))
