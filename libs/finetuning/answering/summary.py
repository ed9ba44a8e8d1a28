"""What the rows of `ladle generate` add up to: mean rewards, pass@k, and the difference from a baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from libs.training.run.metrics import Row

BASELINE = "baseline_"
"""The start of each key, in a row and in the summary, that is about the baseline."""


def summarize(rows: Iterable[Row]) -> dict[str, Any]:
    """Each figure is a mean over records, so a record counts once however many of its samples have a reward."""
    counts = Counter(examples=0, skipped=0, new_tokens=0)
    values: dict[str, list[float]] = defaultdict(list)
    differences = []
    for row in rows:
        counts["examples" if row["completions"] else "skipped"] += 1
        sides = [side for side in ("", BASELINE) if row.get(f"{side}completions")]
        for side in sides:
            counts[f"{side}new_tokens"] += sum(row[f"{side}new_tokens"])
            for name, value in _figures(row, side).items():
                values[side + name].append(value)
        if (difference := difference_of(row)) is not None:
            differences.append(difference)
    summary: dict[str, Any] = dict(counts) | {name: fmean(each) for name, each in values.items()}
    if differences:
        summary |= {"reward_difference": fmean(differences), "reward_difference_ci95": mean_interval(differences)}
        summary |= {"better": sum(each > 0 for each in differences), "worse": sum(each < 0 for each in differences)}
    return summary


def difference_of(row: Row) -> float | None:
    """The record's mean reward less the baseline's, if both have one."""
    ours, theirs = (_given(row.get(f"{side}rewards", [])) for side in ("", BASELINE))
    return fmean(ours) - fmean(theirs) if ours and theirs else None


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed.

    This is the unbiased estimator of Chen et al. (2021), "Evaluating Large Language Models Trained on Code".
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% confidence interval for the mean. None for a single value."""
    if len(values) < 2:
        return None
    # With t = sqrt(df) tan(angle), Student's density is proportional to cos(angle) ** (df - 1).
    df = min(len(values) - 1, 100_000)
    edges = np.linspace(0, math.pi / 2, 200_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (df - 1))
    t = math.sqrt(df) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    margin = t * stdev(values) / math.sqrt(len(values))
    return [fmean(values) - margin, fmean(values) + margin]


def _figures(row: Row, side: str) -> dict[str, float]:
    prefix = f"{side}rewards"
    rewards = {key.removeprefix(prefix): _given(row[key]) for key in row if key.partition("/")[0] == prefix}
    figures = {f"reward{name}": fmean(given) for name, given in rewards.items() if given}
    # A sample passes if the first reward function gives it at least 1. Later ones usually judge its form.
    first = next((given for name, given in rewards.items() if name), [])
    if (samples := len(row["completions"])) > 1:
        for k in dict.fromkeys([*(k for k in (1, 2, 4, 5, 8, 10, 16, 32, 64, 100) if k < samples), samples]):
            if k <= len(first):
                figures[f"pass@{k}"] = pass_at_k(len(first), sum(reward >= 1 for reward in first), k)
    figures |= {name: fmean(row[side + name]) for name in ("turns", "tool_calls", "tool_errors") if side + name in row}
    return figures | {"truncated": 1 - fmean(row[f"{side}stopped"])}


def _given(rewards: Iterable[Any]) -> list[float]:
    return [reward for reward in rewards if isinstance(reward, int | float)]
