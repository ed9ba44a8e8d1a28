"""Steps of preference pairs, and of single answers with a verdict, which are pairs that have only one side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Self

import numpy as np
import torch

from libs.data.batches import Batch, Batching
from libs.data.forest import Branch, Forest
from libs.data.groups import Group, GroupBatches, pack_groups


class PairBatches(GroupBatches):
    """The steps of `Examples` of the kinds "pairs", "labels" and "ratings". See `pack_pairs`."""

    def used(self, steps: int) -> list[Callable[[], Group]]:
        """For each different group in the first `steps` steps, in the order of first use, a function that reads it."""
        used: dict[tuple[int, int | None], None] = {}
        for step in range(1, steps + 1):
            partners = self.examples.partners(self.indices(step))
            used.update(dict.fromkeys(partners))
            if len(used) == len(self.examples) and partners[0][1] is None:  # Partners change with every epoch.
                break
        return [partial(self.examples.pair, *each) for each in used]

    def with_values(self, add_values: Callable[[Group], Group]) -> Self:
        """The same steps, with the values that `add_values` gives each pair. They appear in its micro-batch too."""
        return type(self)(replace(self.examples, add_values=add_values), self.batching)


def with_mismatches(group: Group, other: Group, seq_len: int) -> Group:
    """`group` with a further branch for each of `other`'s answers: that answer behind `group`'s own prompt."""
    own, extra = group.branches[0], []
    prompt, chosen = own.ids[: own.trained.argmax()], list(other.values["chosen"])
    for side in dict.fromkeys(chosen):
        ids, trained, _ = other.branches[chosen.index(side)]
        ids, trained = ids[trained.argmax() :], trained[trained.argmax() :]
        trained = np.trim_zeros(np.append(np.zeros(len(prompt), bool), trained)[:seq_len], "b")  # Never in an image.
        extra.append(Branch(np.append(prompt, ids)[: len(trained)], trained))
    values = {"chosen": [*group.values["chosen"], *[False] * len(extra)]}
    values["is_mismatched"] = [False] * len(group.branches) + [True] * len(extra)
    return Group([*group.branches, *extra], values)


def pack_pairs(groups: Sequence[Group], batching: Batching, share_prefixes: bool) -> Batch:
    """`pack_groups`. A pair is never split, so its prompt is computed once. A micro-batch also holds:

        pairs       [pairs] Each pair's index in the step
        answer_ids  [branches] 2 * i for a branch of the chosen answer of `pairs[i]`, and 1 more for the other's

    An answer is several branches if it has several turns and the chat template rewrites earlier ones. The branches from
    `with_mismatches` are not trained. They are in a forest of their own, "mismatched", with "mismatched_reference".
    """
    has_mismatches = "is_mismatched" in groups[0].values
    trained = [_part(group, False) for group in groups] if has_mismatches else groups
    batch = pack_groups(trained, batching, share_prefixes)
    for micro_batch in batch.micro_batches:
        micro_batch["pairs"], places = micro_batch["group_ids"].unique(return_inverse=True)
        micro_batch["answer_ids"] = 2 * places + ~micro_batch["chosen"]
        if has_mismatches:
            others = [_part(groups[index], True) for index in micro_batch["pairs"].tolist()]
            micro_batch["mismatched"] = Forest.of([each for group in others for each in group.branches], share_prefixes)
            reference = [value for group in others for value in group.values.get("reference", ())]
            micro_batch["mismatched_reference"] = torch.tensor(reference, dtype=torch.float32)
    return batch


def _part(group: Group, mismatched: bool) -> Group:
    kept = [each == mismatched for each in group.values["is_mismatched"]]
    values = {name: list(compress(entries, kept)) for name, entries in group.values.items() if name != "is_mismatched"}
    return Group(list(compress(group.branches, kept)), values)
