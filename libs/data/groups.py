"""Batches of your own sequences, in groups that must be computed together.

A preference pair is a group of two sequences, because its loss needs both of them in the same forward pass:

    Group([Branch(chosen_ids, chosen_mask), Branch(rejected_ids, rejected_mask)], {"weight": [1.0, 0.5]})

A group counts as one example. A step's groups are split over the ranks and the micro-batches, and a group is never
cut in two. Tokens that the sequences of a micro-batch start with in common, such as a prompt, are computed once.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from libs.data.batches import Batch, Batching, MicroBatch
from libs.data.cursors import ImageKeys
from libs.data.forest import Branch, Forest
from libs.data.order import Order, Supply
from libs.data.packing import pack_trie
from libs.data.trie import SortedTrie
from libs.errors import UserError

_OWN_KEYS = ("forest", "group_ids")


@dataclass(frozen=True)
class Group:
    """Token sequences that always share a micro-batch, and any values that your loss function needs for them."""

    branches: Sequence[Branch]
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each name, one entry for each branch. An entry is a number, such as a label or an advantage, or an array,
    such as the reference log-probabilities of the branch's trained tokens."""


def pack_groups(groups: Sequence[Group], batching: Batching, share_prefixes: bool = True) -> Batch:
    """One step's batch. Every rank must pass the same `groups`, and gets its own share of them.

    A micro-batch holds up to `micro_batch_size * seq_len` tokens; a larger group gets one to itself. It has:

        forest       a `Forest` whose branches are those of its groups, one group after the other, in their order
        group_ids    [branches] The index in `groups` of each branch's group
        each value   [branches] if the entries are numbers; else the arrays, joined along their first dimension

    A rank with no group left gets a micro-batch with no branches, so that the ranks' collectives still match.
    """
    return _Groups(groups, share_prefixes).pack(range(len(groups)), batching)


class GroupBatches:
    """A data set cut into steps of `global_batch_size` examples. Each epoch has a new seeded order.

    `examples` is a list of your own groups, or the `Examples` of a `ChatData`: conversations, pairs or prompts.
    """

    def __init__(self, examples: Any, batching: Batching, share_prefixes: bool = True) -> None:
        self.examples: Any = examples if hasattr(examples, "pack") else _Groups(examples, share_prefixes)
        self.batching, supplies, size = batching, self.examples.supplies, batching.global_batch_size
        self._offsets = np.cumsum([0, *(each.size for each in supplies)])
        keys = examples.image_keys if self.examples.images else np.zeros(self._offsets[-1], np.int64)
        in_runs = batching.shuffle and len(np.unique(keys[keys != 0])) < np.count_nonzero(keys)
        self._run = next(run for run in (4, 2, 1) if run == 1 or (in_runs and size % run == 0 and size > run))
        supplies = [
            each._replace(images=ImageKeys(keys[offset : offset + each.size], offset))
            for each, offset in zip(supplies, self._offsets.tolist(), strict=False)
        ]
        self.order = Order(supplies, replace(batching, global_batch_size=size // self._run), length=self._run)

    @classmethod
    def of(cls, data: Any, train: Batching, dev: Batching) -> tuple[Self, Self | None]:
        """The training steps of a `ChatData`, and its validation steps if it has any."""
        return cls(data.train, train), cls(data.dev, dev) if data.dev else None

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    @cached_property
    def parts(self) -> dict[str, "GroupBatches"]:
        """The batches of each source, by name, if these are validation examples from several sources. Else empty."""
        return {name: GroupBatches(part, self.batching) for name, part in self.examples.parts().items()}

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __getitem__(self, step: int) -> Batch:
        return self.examples.pack(self.indices(step), self.batching)

    def indices(self, step: int) -> list[int]:
        """The indices of a step's examples, on all ranks together."""
        phase = self.order.phase(step)
        sources, indices = phase.step(step)
        sources, indices = sources.repeat(self._run), (indices[:, None] + np.arange(self._run)).ravel()
        for source in np.unique(sources).tolist():
            indices[sources == source] = phase.positions(source, indices[sources == source])
        return (indices + self._offsets[sources])[indices >= 0].tolist()


class _Groups:
    """A list of groups, with the methods of `Examples` that `GroupBatches` calls."""

    images = None

    def __init__(self, groups: Sequence[Group], share_prefixes: bool) -> None:
        _check(groups)
        self._groups, self._share_prefixes = groups, share_prefixes

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens and the values. Floats are left out: computed ones differ a little between machines."""
        digest = hashlib.sha256()
        for group in self._groups:
            arrays = [np.asarray(array) for branch in group.branches for array in (branch.ids, branch.trained)]
            values = (_as_tensor(entry) for name in sorted(group.values) for entry in group.values[name])
            arrays += [value.numpy() for value in values if not value.is_floating_point()]
            digest.update(repr([array.shape for array in arrays]).encode())
            digest.update(b"".join(array.astype("<i8").tobytes() for array in arrays))
        return digest.hexdigest()[:16]

    @property
    def supplies(self) -> list[Supply]:
        return [Supply("groups", self.fingerprint, len(self._groups))]

    def parts(self) -> dict[str, Any]:
        return {}

    def pack(self, indices: Sequence[int], batching: Batching) -> Batch:
        groups, share_prefixes = [self._groups[index] for index in indices], self._share_prefixes
        branches = [branch for group in groups for branch in group.branches]
        group_of = np.repeat(np.arange(len(groups)), [len(group.branches) for group in groups])
        trie = SortedTrie.of([branch.ids for branch in branches], share_prefixes)
        rows = pack_trie(_outlines(trie, group_of), batching.micro_batch_size * batching.seq_len, batching.ranks).rows

        every_row = [row for rank_rows in rows for row in rank_rows]
        row_of = np.empty(len(groups), np.int64)
        row_of[list(chain.from_iterable(every_row))] = np.repeat(np.arange(len(every_row)), list(map(len, every_row)))
        flags: list[Any] = [np.ascontiguousarray(branch.trained, bool) for branch in branches]
        trained = np.frombuffer(b"".join(flags), np.bool_)  # For many small arrays, quicker than np.concatenate.
        lengths = np.empty_like(trie.lengths)
        lengths[trie.order] = trie.lengths
        return Batch(
            micro_batches=[_micro_batch(groups, sorted(row), share_prefixes) for row in rows[batching.rank]],
            tokens=int(np.count_nonzero(trained) - np.count_nonzero(trained[np.cumsum(lengths) - lengths])),
            examples=len(groups),
            input_tokens=len(trained),
            computed_tokens=int(trie.tokens(row_of[group_of])[0].sum()),
        )


def _check(groups: Sequence[Group]) -> None:
    if not len(groups):
        raise UserError("There are no groups to make a batch of.")
    names = set(groups[0].values)
    if taken := names.intersection(_OWN_KEYS):
        raise UserError(f'A group\'s value cannot be called "{min(taken)}", which the micro-batch uses. Rename it.')
    for index, group in enumerate(groups):
        is_sound = len(group.branches) > 0
        for branch in group.branches:
            is_sound &= 0 < len(branch.ids) == len(branch.trained)
        if not is_sound:
            raise UserError(f"Group {index} needs branches that have at least one id, and one `trained` flag for each.")
        if group.values.keys() != names:
            raise UserError(f"Group {index} has the values {sorted(group.values)}, but group 0 has {sorted(names)}.")
        for name, entries in group.values.items():
            if not hasattr(entries, "__len__") or len(entries) != len(group.branches):
                raise UserError(
                    f'Group {index}: "{name}" needs a list with one entry for each of its {len(group.branches)} '
                    "branch(es). If they share a value, repeat it."
                )


def _outlines(branches: SortedTrie, group_of: np.ndarray) -> SortedTrie:
    """For each group, a single sequence that the packer can place instead, because it needs as much room.

    It starts with the group's common prefix, which other groups may share. The rest is shared with no other.
    """
    sizes, places, prefixes = branches.tokens(group_of)
    order = np.argsort(places)
    places, prefixes = places[order], prefixes[order]
    shared = np.minimum(branches.common(places[:-1], places[1:]), np.minimum(prefixes[:-1], prefixes[1:]))
    return SortedTrie(order, sizes[order], np.append(0, shared))


def _micro_batch(groups: Sequence[Group], row: list[int], share_prefixes: bool) -> MicroBatch:
    micro_batch: MicroBatch = {
        "forest": Forest.of([branch for index in row for branch in groups[index].branches], share_prefixes),
        "group_ids": torch.tensor([index for index in row for _ in groups[index].branches], dtype=torch.int64),
    }
    for name, entries in groups[0].values.items():
        nothing = _as_tensor(entries[0])[:0]  # Gives an empty micro-batch the right type and shape.
        micro_batch[name] = torch.cat([nothing, *(_as_tensor(e) for index in row for e in groups[index].values[name])])
    return micro_batch


def _as_tensor(entry: Any) -> Tensor:
    value = torch.atleast_1d(torch.as_tensor(entry)).detach().cpu()
    return value.float() if value.dtype == torch.float64 else value
