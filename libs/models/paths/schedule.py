"""Which tokens of a packed row each call of a mixer runs on. This is planned on the host, from the row's segments."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from libs.data.forest import common_prefix


class Call(NamedTuple):
    tokens: np.ndarray
    """[sequences, length] Indices into the row. A shorter sequence is padded by repeating its last token."""
    after: int | None
    """The earlier call whose one sequence all of these continue. None if they start at position 0."""


def schedule(segments: np.ndarray, call_cost: int, continuing: bool) -> list[Call]:
    """Calls that cover every token of the row. `call_cost` is what one more call costs, in tokens.

    With `continuing`, a long shared prefix gets a call of its own. Otherwise every sequence is run from its start.
    """
    sequences = list(root_to_leaf(segments))
    shared = np.array([common_prefix(first, second) for first, second in pairwise(sequences)], dtype=np.int64)
    calls: list[Call] = []
    rests: dict[int | None, list[np.ndarray]] = {}
    # Each subtree is a range of the sequences, with how many of their tokens are done, and by which call.
    subtrees: list[tuple[int, int, int, int | None]] = [(0, len(sequences), 0, None)]
    while subtrees:
        start, stop, done, after = subtrees.pop()
        if stop - start == 1 or not continuing:
            rests.setdefault(after, []).extend(tokens[done:] for tokens in sequences[start:stop])
            continue
        common = int(shared[start : stop - 1].min())
        # A prefix costs a call for itself, and usually one more for what follows it.
        if common - done > 1 and (common - done) * (stop - start - 1) > 2 * call_cost:
            calls.append(Call(sequences[start][None, done:common], after))
            done, after = common, len(calls) - 1
        forks = start + 1 + np.flatnonzero(shared[start : stop - 1] == common)
        subtrees += [(first, last, done, after) for first, last in pairwise([start, *forks.tolist(), stop])]
    for after, rest in rests.items():
        for batch in _by_length(sorted(rest, key=len, reverse=True), call_cost):
            length = max(len(batch[0]), 2)  # A mixer takes one token for a step of generation, which has no backward.
            calls.append(Call(np.stack([np.pad(tokens, (0, length - len(tokens)), "edge") for tokens in batch]), after))
    return calls


def root_to_leaf(segments: np.ndarray) -> Iterator[np.ndarray]:
    """The row's indices along each sequence that is not the start of a longer one."""
    ancestors: list[tuple[np.ndarray, int]] = []
    for start, stop, subtree_end in segments.tolist():
        ancestors = [*(each for each in ancestors if each[1] > start), (np.arange(start, stop), subtree_end)]
        if stop == subtree_end:
            yield np.concatenate([tokens for tokens, _ in ancestors])


def _by_length(sequences: list[np.ndarray], call_cost: int) -> list[list[np.ndarray]]:
    """Cuts `sequences`, longest first, into the batches that cost least in padding and calls."""
    lengths, count = np.array([len(tokens) for tokens in sequences]), len(sequences)
    costs, starts = np.zeros(count + 1), [0] * (count + 1)
    for stop in range(1, count + 1):
        options = costs[:stop] + call_cost + lengths[:stop] * (stop - np.arange(stop))
        starts[stop], costs[stop] = int(options.argmin()), options.min()
    batches = []
    while count:
        batches.append(sequences[starts[count] : count])
        count = starts[count]
    return batches[::-1]
