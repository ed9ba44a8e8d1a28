from itertools import combinations
from statistics import fmean, stdev

import pytest

from libs.finetuning.answering.summary import mean_interval, pass_at_k, summarize


def row(rewards, baseline):
    def side(prefix, values):
        lists = {"completions": ["a"] * len(values), "stopped": [True] * len(values), "new_tokens": [2] * len(values)}
        return {prefix + name: each for name, each in (lists | {"rewards": values, "rewards/f": values}).items()}

    return side("", rewards) | side("baseline_", baseline)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed in range(7):
        for k in range(1, 7):
            subsets = combinations([True] * passed + [False] * (6 - passed), k)
            assert pass_at_k(6, passed, k) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (5, 2.7764), (31, 2.0423), (1001, 1.9623)])
def test_the_interval_is_students(count, t):
    values = [index % 3 for index in range(count)]
    margin = t * stdev(values) / count**0.5
    assert mean_interval(values) == pytest.approx([fmean(values) - margin, fmean(values) + margin], rel=1e-4)


def test_the_difference_is_paired_by_record_and_leaves_out_none():
    rows = [row([1, 0], [0, 0]), row([1, None], [0.5, 0.5]), row([None, None], [1, 1]), row([], [])]
    summary = summarize(rows)
    assert (summary["examples"], summary["skipped"], summary["new_tokens"]) == (3, 1, 12)
    assert (summary["reward"], summary["baseline_reward"]) == (0.75, 0.5)
    assert (summary["pass@1"], summary["pass@2"], summary["baseline_pass@2"]) == (0.75, 1, pytest.approx(1 / 3))
    assert summary["reward_difference_ci95"] == [0.5, 0.5] and (summary["better"], summary["worse"]) == (2, 0)
    assert summarize(rows[:1])["reward_difference_ci95"] is None
