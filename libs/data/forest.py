"""Several token sequences packed into one row, with the tokens that they start with in common stored once.

    sequences   a b c d     input_ids      a b c d e f g
                a b e       position_ids   0 1 2 3 2 0 1
                f g         subtree_end    5 5 4 4 5 7 7

Sequences that start alike form a prefix tree (a trie), and each sequence is a *branch* of it. A row holds several
trees, so it is called a *forest*. The trees are laid out depth first. Query q attends to key k when
`k <= q < subtree_end[k]`, which means that k is an earlier token of q's own sequence. So every token gets the hidden
state that it would get in its sequence alone. Ordinary packing is the special case in which nothing is shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Branch(NamedTuple):
    """One token sequence to train on. Most examples are a single branch."""

    ids: np.ndarray
    trained: np.ndarray
    """Whether each token is in the loss. The first token has nothing to be predicted from, so it never is."""
    parts: int = 1
    """The number of branches in this branch's example. A conversation needs several when its chat template renders
    a turn differently once later turns follow it."""


@dataclass(frozen=True)
class Forest:
    """One packed row. Every tensor is int64, so that no mixed-precision wrapper rounds a count.

    A *target* is one prediction: a position in the row, and the id that should come next. Branches that share a
    trained token share its target. The *trained tokens* are listed without that sharing: all of the first branch's,
    then all of the second's, and so on.
    """

    input_ids: Tensor
    """[tokens] The tokens of an image have its key, which is negative: see images/processor.py."""
    position_ids: Tensor
    """[tokens] The token's position in its own sequence."""
    subtree_end: Tensor
    """[tokens] One past the index of the last token that attends to this one."""
    token_counts: Tensor
    """[tokens] How many branches pass through the token. Weight a statistic over tokens by this."""
    target_positions: Tensor
    """[targets] The token whose hidden state makes the prediction. Ascending, and repeated where branches part."""
    target_ids: Tensor
    """[targets] The id that it should predict."""
    target_counts: Tensor
    """[targets] How many branches train this prediction. Weight a loss over targets by this."""
    branch_ends: Tensor
    """[branches] The index of each branch's last token, in the order that the branches were given."""
    branch_parts: Tensor
    """[branches] The number of branches in this branch's example. In a mean over examples, weight it by 1 / this."""
    segments: np.ndarray
    """[segments, 3] Start, stop and subtree end of each stretch of tokens without a fork. It stays on the host, so
    that planning attention never waits for the GPU."""
    trained_targets: Tensor
    """[trained tokens] Each trained token's target. `per_target[trained_targets]` has one value for each token."""
    trained_branches: Tensor
    """[trained tokens] Each trained token's branch. `per_branch[trained_branches]` has one value for each token."""
    trained_counts: Tensor
    """[branches] How many trained tokens each branch has."""
    ids_with_images: np.ndarray | None = None
    """`input_ids` on the host, if the row has an image."""

    def __len__(self) -> int:
        return self.input_ids.shape[0]

    @property
    def branch_lengths(self) -> Tensor:
        """[branches] All of each branch's tokens, trained or not."""
        return self.position_ids[self.branch_ends] + 1

    def sum_per_branch(self, values: Tensor) -> Tensor:
        """values: [trained tokens, ...] -> [branches, ...]. The sums are in fp32 or wider, and differentiable."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        # Added one by one in fp32, a long answer's log-probabilities would lose the digits that a margin is made of.
        wide = values.to(dtype if values.is_mps else torch.float64)
        sums = wide.new_zeros(len(self.branch_ends), *values.shape[1:])
        return sums.index_add(0, self.trained_branches, wide).to(dtype)

    def branch_mask(self) -> Tensor:
        """[branches, tokens] Whether the token lies on the branch. This is large for a long row of short branches."""
        ends = self.branch_ends[:, None]
        return (torch.arange(len(self), device=ends.device) <= ends) & (ends < self.subtree_end)

    def sum_along_branches(self, values: Tensor) -> Tensor:
        """values: [tokens, n] -> [branches, n], over all of each branch's tokens. In fp32 or wider."""
        # With the branches in the order of their ends, a token lies on a range of them. Its value is added where that
        # range starts and subtracted where it stops, so a running sum over the branches gives each one's total.
        dtype = torch.promote_types(values.dtype, torch.float32)
        wide = values.to(dtype if values.is_mps else torch.float64)
        ends = self.branch_ends.sort().values
        changes = wide.new_zeros(len(ends) + 1, wide.shape[1])
        starts, stops = (
            changes.scatter_add(0, torch.searchsorted(ends, bound)[:, None].expand_as(wide), wide)
            for bound in (torch.arange(len(self), device=ends.device), self.subtree_end)
        )
        return (starts - stops).cumsum(0)[torch.searchsorted(ends, self.branch_ends)].to(dtype)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Forest":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Forest":
        return self._map(Tensor.pin_memory)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Forest":
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        changed: dict[str, Any] = {name: function(x) for name, x in values.items() if isinstance(x, Tensor)}
        return replace(self, **changed)

    @staticmethod
    def padding() -> "Forest":
        """A one-token row with no branches. It has one target of loss weight 0, so backward reaches the weights."""
        zero, one, none = (torch.tensor(values, dtype=torch.int64) for values in ([0], [1], []))
        return Forest(zero, zero, one, zero, zero, zero, zero, none, none, np.array([[0, 1, 1]]), none, none, none)

    @staticmethod
    def of(branches: Sequence[Branch], share_prefixes: bool = True) -> "Forest":
        """Packs `branches`, none of them empty, into one row. Their fields may be lists."""
        if not branches:
            return Forest.padding()
        sequences = [np.asarray(branch.ids, dtype=np.int64) for branch in branches]
        order, shared = _trie_order(sequences, share_prefixes)
        size = sum(map(len, sequences)) - sum(shared)
        input_ids, position_ids, subtree_end, token_counts = np.zeros((4, size), dtype=np.int64)
        branch_ends = np.zeros(len(branches), dtype=np.int64)
        path = np.zeros(max(map(len, sequences)), dtype=np.int64)  # Where the branch lies in the row.
        targets = [np.zeros(0, np.int64)] * len(branches)  # Position << 32 | id, for each trained token.
        stop = 0
        for index, common in zip(order, shared, strict=True):
            ids = sequences[index]
            start, stop = stop, stop + len(ids) - common
            input_ids[start:stop] = ids[common:]
            position_ids[start:stop] = np.arange(common, len(ids))
            path[common : len(ids)] = np.arange(start, stop)
            tokens = path[: len(ids)]
            subtree_end[tokens] = stop
            token_counts[tokens] += 1
            branch_ends[index] = tokens[-1]
            predictors = np.flatnonzero(np.asarray(branches[index].trained)[1:])
            targets[index] = tokens[predictors] << 32 | ids[predictors + 1]
        pairs, trained_targets, counts = np.unique(np.concatenate(targets), return_inverse=True, return_counts=True)
        trained_counts = np.array([len(of_branch) for of_branch in targets])
        if not len(pairs):
            pairs = counts = np.zeros(1, dtype=np.int64)
        starts = np.flatnonzero(np.diff(subtree_end, prepend=0))
        return Forest(
            input_ids=torch.from_numpy(input_ids),
            position_ids=torch.from_numpy(position_ids),
            subtree_end=torch.from_numpy(subtree_end),
            token_counts=torch.from_numpy(token_counts),
            target_positions=torch.from_numpy(pairs >> 32),
            target_ids=torch.from_numpy(pairs & 0xFFFFFFFF),
            target_counts=torch.from_numpy(counts),
            branch_ends=torch.from_numpy(branch_ends),
            branch_parts=torch.tensor([branch.parts for branch in branches]),
            segments=np.stack([starts, np.append(starts[1:], size), subtree_end[starts]], axis=1),
            trained_targets=torch.from_numpy(trained_targets),
            trained_branches=torch.from_numpy(np.repeat(np.arange(len(branches)), trained_counts)),
            trained_counts=torch.from_numpy(trained_counts),
            ids_with_images=input_ids if input_ids.min() < 0 else None,
        )


def tokens_of_branch(forest: Forest, branch: int) -> Tensor:
    """[length] Where the branch's tokens are in the row."""
    end = forest.branch_ends[branch]
    return ((torch.arange(len(forest), device=end.device) <= end) & (end < forest.subtree_end)).nonzero().squeeze(1)


def branch_of_tokens(forest: Forest) -> Tensor:
    """[tokens] One of the branches that pass through each token: the first to end. For a padding row, it is 0."""
    if not len(forest.branch_ends):
        return torch.zeros_like(forest.input_ids)
    ends, order = forest.branch_ends.sort(stable=True)
    return order[torch.searchsorted(ends, torch.arange(len(forest), device=ends.device))]


def _trie_order(sequences: Sequence[np.ndarray], share_prefixes: bool) -> tuple[list[int], list[int]]:
    """A depth-first order of `sequences`, and how many tokens each then shares with the one before it."""
    if not share_prefixes:
        return list(range(len(sequences))), [0] * len(sequences)
    # Any lexicographic order keeps a subtree together, and bytes compare at C speed.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())
    shared = [common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)]
    return order, [0, *shared]


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax()) if length else 0
    return index if length and differs[index] else length
