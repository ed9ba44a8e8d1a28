"""A selection of tokenized examples, and the packed steps that are made from it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from libs.data.batches import Batch, Batching
from libs.data.chat.cache import TRAINED_BIT, TokenizedChats
from libs.data.forest import Branch, Forest
from libs.data.order import Order, permute
from libs.data.packing import pack

_SAMPLED_STEPS = 8
SAMPLE_STREAM = -1
"""The seed's stream for drawing examples: for a sample, and for those that are held out."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Examples by index, read from the cache when they are asked for.

    An example is usually one record. With `random_concat_ratio` it can be a chain of them.
    """

    stores: Sequence[TokenizedChats]
    records: np.ndarray
    """[records, 2] Each one's store, and its index there."""
    starts: np.ndarray
    """[examples + 1] Where each example's records start."""
    lengths: np.ndarray
    """[examples] Tokens in each one's longest branch."""
    seq_len: int
    share_prefixes: bool
    start_token_id: int | None
    """What a record loses when it continues another."""
    mix: Sequence[tuple[int, float]] = ()
    """The size and weight of each consecutive part. Empty when all examples are drawn alike."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[Branch]:
        index = range(len(self))[index]
        chain = self.records[self.starts[index] : self.starts[index + 1]].tolist()
        branches, *rest = (self.stores[store].branches(record, self.seq_len) for store, record in chain)
        if rest:
            tails = [tokens[1:] if tokens[0] == self.start_token_id else tokens for (tokens,) in rest]
            branches = [np.concatenate([*branches, *tails])]
        return [Branch(tokens & ~TRAINED_BIT, tokens >= TRAINED_BIT, len(branches)) for tokens in branches]

    def prompt(self, index: int) -> tuple[list[int], list[int]]:
        """The ids before an example's last trained turn, and that turn's own."""
        ids, trained, _ = self[index][-1]
        start = int(np.flatnonzero(trained[1:] & ~trained[:-1])[-1]) + 1
        return ids[:start].tolist(), ids[start:][trained[start:]].tolist()

    def head(self, count: int) -> "Examples":
        """The first `count` examples, with no weights."""
        starts, lengths = self.starts[: count + 1], self.lengths[:count]
        return replace(self, records=self.records[: starts[-1]], starts=starts, lengths=lengths, mix=())

    def sample(self, count: int, seed: int) -> "Examples":
        """At most `count` examples, drawn by `seed`, with no weights. A larger sample starts with the smaller."""
        chosen = permute(np.arange(min(count, len(self))), len(self), seed, SAMPLE_STREAM)
        chains = [self.records[self.starts[index] : self.starts[index + 1]] for index in chosen]
        starts = np.cumsum([0, *map(len, chains)])
        return replace(self, records=np.concatenate(chains), starts=starts, lengths=self.lengths[chosen], mix=())

    def mixed(self, other: "Examples", share: float) -> "Examples":
        """A mix in which `other`, made with the same tokenizer and seq_len, has `share` of the draws."""
        if share in (0, 1):
            return other if share else self
        mix = [
            (size, side_share * weight / sum(side.weights))
            for side, side_share in ((self, 1 - share), (other, share))
            for size, weight in zip(side.sizes, side.weights, strict=True)
        ]
        return replace(
            self,
            stores=[*self.stores, *other.stores],
            records=np.concatenate([self.records, other.records + np.array([len(self.stores), 0])]),
            starts=np.concatenate([self.starts, other.starts[1:] + len(self.records)]),
            lengths=np.concatenate([self.lengths, other.lengths]),
            mix=mix,
        )

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in self.mix] or [len(self)]

    @property
    def weights(self) -> list[float]:
        return [weight for _, weight in self.mix] or [1.0]

    @property
    def mean_length(self) -> float:
        """Of the examples that a step draws, so a mix's weights count."""
        means = [part.mean() for part in np.split(self.lengths, np.cumsum(self.sizes)[:-1])]
        return float(np.average(means, weights=self.weights))

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokens themselves: the same examples in another file, or another form, are the same data."""
        digests = [store.report["digest"] for store in self.stores]
        digest = hashlib.sha256(repr((digests, self.sizes, self.weights)).encode())
        for array in (self.records, self.starts, self.lengths):
            digest.update(array.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def batches(self, batching: Batching) -> "ChatBatches":
        return ChatBatches(self, batching)


class ChatBatches:
    """Steps of `global_batch_size` examples. A micro-batch is {"forest": Forest}, of at most
    `micro_batch_size * seq_len` tokens."""

    def __init__(self, examples: Examples, batching: Batching) -> None:
        self.examples, self.batching = examples, batching
        self._capacity = batching.micro_batch_size * batching.seq_len
        if examples.lengths.max() > self._capacity:
            raise ValueError(f"Examples of up to {examples.lengths.max()} tokens need a longer seq_len.")
        weights = examples.weights if examples.mix else None
        self._order = Order(examples.sizes, weights, seed=batching.seed, shuffle=batching.shuffle)
        self._offsets = np.cumsum([0, *examples.sizes])

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    def __len__(self) -> int:
        return self._order.steps_per_epoch(self.batching.global_batch_size)

    def __getitem__(self, step: int) -> Batch:
        indices = self.indices(step)
        branches = [branch for index in indices for branch in self.examples[index]]
        share = self.examples.share_prefixes
        packing = pack([branch.ids for branch in branches], self._capacity, self.batching.ranks, share)
        rows = [[branches[index] for index in row] for row in packing.rows[self.batching.rank]]
        return Batch(
            micro_batches=[{"forest": Forest.of(row, share)} for row in rows],
            tokens=sum(int(np.count_nonzero(branch.trained)) for branch in branches),
            examples=len(indices),
            input_tokens=sum(len(branch.ids) for branch in branches),
            computed_tokens=packing.tokens,
        )

    def indices(self, step: int) -> list[int]:
        """The examples of a step, over all ranks."""
        parts, indices = self._order.step(step, self.batching.global_batch_size)
        return (self._offsets[parts] + indices).tolist()

    def describe_sharing(self) -> str:
        steps = [self[step] for step in range(1, min(len(self), _SAMPLED_STEPS) + 1)]
        whole = sum(batch.input_tokens for batch in steps)
        computed = sum(batch.computed_tokens or 0 for batch in steps)
        return (
            f"Sharing prefixes saves {whole - computed:,} of {whole:,} tokens ({1 - computed / whole:.0%}) "
            f"in the first {len(steps)} step(s)."
        )
