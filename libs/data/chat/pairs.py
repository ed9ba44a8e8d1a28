"""Training steps of preference pairs. A pair is one prompt with two branches, so the prompt is computed once."""

from collections.abc import Callable
from dataclasses import replace

from libs.data.batches import Batch, Batching, MicroBatch
from libs.data.chat.batches import Examples
from libs.data.chat.dataset import ChatData
from libs.data.groups import Group, pack_groups


class PairBatches:
    """Steps of `global_batch_size` pairs, from `Examples` of the kind "pairs". A micro-batch holds:

        forest      the branches of its pairs
        pairs       [pairs] Each pair's index in the step
        answer_ids  [branches] The branch's answer: 2 * i for the chosen answer of `pairs[i]`, and 1 more for the other

    An answer is usually one branch. It is several if it has several turns and the chat template rewrites earlier ones.
    `add_values`, if given, can add values to each pair's `Group`. Those appear in the micro-batch too.
    """

    def __init__(
        self, examples: Examples, batching: Batching, add_values: Callable[[Group], Group] | None = None
    ) -> None:
        self.examples, self.batching, self._add_values = examples, batching, add_values
        self._steps = examples.batches(batching)
        self.fingerprint = examples.fingerprint

    @property
    def parts(self) -> dict[str, "PairBatches"]:
        """The batches of each source, by name, if these are validation pairs from several sources. Else empty."""
        parts = self._steps.parts.items()
        return {name: PairBatches(part.examples, self.batching, self._add_values) for name, part in parts}

    @classmethod
    def of(cls, data: ChatData, train: Batching, dev: Batching) -> tuple["PairBatches", "PairBatches | None"]:
        """The training steps of `data`, and its validation steps if it has any."""
        return cls(data.train, train), cls(data.dev, dev) if data.dev else None

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: int) -> Batch:
        groups = [self.group(index) for index in self.indices(step)]
        groups = list(map(self._add_values, groups)) if self._add_values else groups
        batch = pack_groups(groups, self.batching, self.examples.share_prefixes)
        return replace(batch, micro_batches=[_with_sides(micro_batch) for micro_batch in batch.micro_batches])

    def indices(self, step: int) -> list[int]:
        """The indices of a step's pairs, on all ranks together."""
        return self._steps.indices(step)

    def group(self, index: int) -> Group:
        """One pair. Its value "chosen" says which of its branches are the chosen answer's."""
        store, record = self.examples.records[index].tolist()
        branches = self.examples[index]
        chosen = self.examples.stores[store].chosen_branches(record, self.examples.seq_len)
        return Group(branches, {"chosen": [branch < chosen for branch in range(len(branches))]})


def _with_sides(micro_batch: MicroBatch) -> MicroBatch:
    pairs, places = micro_batch["group_ids"].unique(return_inverse=True)
    return micro_batch | {"pairs": pairs, "answer_ids": 2 * places + ~micro_batch["chosen"]}
