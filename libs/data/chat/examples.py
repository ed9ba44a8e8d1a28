"""A selection of tokenized examples, and the training steps that are packed from it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from libs.data.batches import Batch, Batching
from libs.data.chat.cache import TokenizedChats, ranges
from libs.data.chat.conversation import Prompt
from libs.data.chat.tokenizing import split_trained
from libs.data.forest import Branch, Forest
from libs.data.groups import Group, GroupBatches
from libs.data.images.processor import Images
from libs.data.order import Supply
from libs.data.packing import pack
from libs.data.pairs import pack_pairs, with_mismatches
from libs.data.shuffling import permute
from libs.data.tokens.checksums import digest_of

logger = logging.getLogger(__name__)

SAMPLE_STREAM = -1
"""The random stream, for a given seed, that draws a sample or the validation examples."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Tokenized examples. `examples[index]` reads one from the cache, as a list of token sequences (`Branch`).

    An example is usually one record. With `random_concat_ratio` it can be a chain of several records.
    """

    stores: Sequence[TokenizedChats]
    records: np.ndarray
    """[records, 2] For each record, the index of its store, and its index in that store."""
    starts: np.ndarray
    """[examples + 1] Where each example's rows start in `records`."""
    lengths: np.ndarray
    """[examples] The number of tokens in each example's longest branch."""
    seq_len: int
    share_prefixes: bool
    start_token_id: int | None
    """The token that is removed from the start of a record when the record continues another in a chain."""
    mix: Sequence[tuple[int, float]] = ()
    """The size and weight of each source in a weighted mix, in order. Empty if all examples are equally likely."""
    candidates: np.ndarray | None = None
    """For each record of the files, its example's index, or -1 if it was dropped. None if no record was."""
    names: Mapping[int, str] = field(default_factory=dict)
    """A name for each store's index, if the stores are also to be evaluated one by one."""
    store_names: Sequence[str] = ()
    """Short names of the first stores, as in the metric epochs/NAME."""
    add_values: Callable[[Group], Group] = lambda pair: pair
    """Adds values to each pair's `Group`. They appear in its micro-batch too."""
    read_with: Callable[[dict[str, Any]], "Examples"] | None = None
    """Gives the training examples that the same tokenizer makes with these changes to the `ChatOptions`."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[Branch]:
        index = range(len(self))[index]
        chain = self.records[self.starts[index] : self.starts[index + 1]].tolist()
        branches, *rest = (self.stores[store].branches(record, self.seq_len) for store, record in chain)
        if rest:
            tails = [tokens[1:] if tokens[0] == self.start_token_id else tokens for (tokens,) in rest]
            branches = [np.concatenate([*branches, *tails])]
        return [Branch(*split_trained(tokens.copy()), len(branches)) for tokens in branches]

    def prompt(self, index: int) -> tuple[list[int], list[int]]:
        """The ids before an example's last trained turn, and the trained ids of that turn."""
        ids, trained, _ = self[index][-1]
        start = int(np.flatnonzero(trained[1:] & ~trained[:-1])[-1]) + 1
        return ids[:start].tolist(), ids[start:][trained[start:]].tolist()

    def head(self, count: int) -> "Examples":
        """The first `count` examples, without the weights of any mix."""
        head = self._select(np.arange(min(count, len(self))))
        return replace(head, candidates=self.candidates) if count >= len(self) else head

    def sample(self, count: int, seed: int) -> "Examples":
        """At most `count` examples, drawn by `seed`, without the weights of any mix.

        The draw is from all the records, and those that were dropped as too long are then left out. So models with
        different tokenizers draw the same records. A larger sample starts with the examples of a smaller one.
        """

        def draw(size: int) -> np.ndarray:
            return permute(np.arange(min(count, size)), size, seed, SAMPLE_STREAM)

        if self.candidates is None:
            return self._select(draw(len(self)))
        drawn = self.candidates[draw(len(self.candidates))]
        kept = drawn[drawn >= 0]
        if len(kept) < len(drawn):
            logger.warning(
                "%s of the %s sampled records were dropped%s. To compare models that have different tokenizers, "
                "choose a --seq_len that keeps them all.",
                *(f"{len(drawn) - len(kept):,}", f"{len(drawn):,}", "" if len(kept) else ", so others are used"),
            )
        return self._select(kept if len(kept) else draw(len(self)))

    def mixed(self, other: "Examples", share: float) -> "Examples":
        """A mix in which `share` of the examples come from `other`, which has the same tokenizer and seq_len."""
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
            candidates=None,
            names={},
        )

    @property
    def sizes(self) -> list[int]:
        return [size for size, _ in self.mix] or [len(self)]

    @property
    def weights(self) -> list[float]:
        return [weight for _, weight in self.mix] or [1.0]

    @property
    def mean_length(self) -> float:
        """The mean length of the examples that training draws, so a mix's weights are taken into account."""
        means = [part.mean() for part in np.split(self.lengths, np.cumsum(self.sizes)[:-1])]
        return float(np.average(means, weights=self.weights))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokens. The same examples in another file or file format have the same fingerprint."""
        digests = [store.report["digest"] for store in self.stores]
        arrays = (array.astype("<i8").tobytes() for array in (self.records, self.starts, self.lengths))
        return digest_of([repr((digests, self.sizes, self.weights)).encode(), *arrays])

    @cached_property
    def supplies(self) -> list[Supply]:
        """The sources for `Order`. Without weights, each run of examples from one store is a source."""
        stores, supplies = self.records[self.starts[:-1], 0], []
        cuts = np.flatnonzero(np.diff(stores)) + 1
        # A sample that was drawn from several stores is in no order, and counts as one source.
        cuts = np.cumsum(self.sizes)[:-1] if self.mix or (np.diff(stores) < 0).any() else cuts
        for index, (first, stop) in enumerate(pairwise([0, *cuts.tolist(), len(self)])):
            store, starts = int(stores[first]), self.starts[first : stop + 1]
            selection = np.append(self.records[starts[0] : starts[-1], 1], starts - starts[0])
            key = digest_of([repr(self.stores[store].report["digest"]).encode(), selection.astype("<i8").tobytes()])
            name = self.store_names[store] if store < len(self.store_names) else f"source_{store + 1}"
            supplies.append(Supply(name, key, stop - first, self.mix[index][1] if self.mix else None))
        return supplies

    @cached_property
    def images(self) -> Images | None:
        """None if no store has an image."""
        return next((store.images for store in self.stores if store.images), None)

    @cached_property
    def image_keys(self) -> np.ndarray:
        """[examples] The key of an image in each example, or 0."""
        users, used = image_uses(self.stores, self.records[self.starts[:-1]])
        keys = np.zeros(len(self), np.int64)
        keys[users] = used
        return keys

    def parts(self) -> dict[str, "Examples"]:
        """The examples of each source that has a name."""
        stores, unnamed = self.records[self.starts[:-1], 0], replace(self, names={})
        indices = {name: np.flatnonzero(stores == store) for store, name in self.names.items()}
        return {name: unnamed._select(part) for name, part in indices.items() if len(part)}

    def batches(self, batching: Batching) -> GroupBatches:
        return GroupBatches(self, batching)

    def partners(self, indices: list[int]) -> list[tuple[int, int | None]]:
        """The arguments of `pair` for a step. For KTO, each example's partner is the one before it, in a ring."""
        before = indices[-1:] + indices[:-1] if self.stores[0].kind == "labels" else [None] * len(indices)
        return list(zip(indices, before, strict=True))

    def pair(self, index: int, partner: int | None = None) -> Group:
        """One pair, or one answer with a verdict. Its value "chosen" marks the branches of the chosen or good answer.

        With a `partner`, the group also has this example's prompt followed by each of that example's answers.
        """
        group = self._judged(index)
        if partner is not None:
            group = with_mismatches(group, self._judged(partner), self.seq_len)
        return self.add_values(group)

    def _judged(self, index: int) -> Group:
        store, record = self.stores[self.records[index, 0]], self.records[index, 1]
        branches, chosen = self[index], store.chosen_branches(record, self.seq_len)
        values: dict[str, Any] = {"chosen": [branch < chosen for branch in range(len(branches))]}
        if store.kind == "ratings":
            values["target"] = [float(np.uint32(store.labels[record]).view(np.float32))] * len(branches)
        return Group(branches, values)

    def pack(self, indices: list[int], batching: Batching) -> Batch:
        """This rank's share of a step. Each micro-batch has a "forest" of up to `micro_batch_size * seq_len` tokens.

        For pairs and for answers with a verdict, `pack_pairs` describes what else it has.
        """
        if self.stores[0].kind in ("pairs", "labels", "ratings"):
            batch = pack_pairs([self.pair(*each) for each in self.partners(indices)], batching, self.share_prefixes)
        else:
            batch = self._pack_branches(indices, batching)
        if not self.images:
            return batch
        rows = [ids for micro in batch.micro_batches if (ids := micro["forest"].ids_with_images) is not None]
        keys = [key for ids in rows for key, _ in self.images.spans(ids)]
        return replace(batch, read_ahead=partial(self.images.read_ahead, keys))

    def _pack_branches(self, indices: list[int], batching: Batching) -> Batch:
        share, capacity = self.share_prefixes, batching.micro_batch_size * batching.seq_len
        ids, lengths, parts = self._read(np.array(indices))
        if lengths.max() > capacity:
            raise ValueError(f"An example of {lengths.max()} tokens needs a longer seq_len.")
        ids, trained = split_trained(ids)
        spans = [slice(*bounds) for bounds in pairwise([0, *np.cumsum(lengths).tolist()])]
        packing = pack([ids[span] for span in spans], capacity, batching.ranks, share)
        mine = packing.rows[batching.rank]
        rows = [[Branch(ids[spans[at]], trained[spans[at]], int(parts[at])) for at in row] for row in mine]
        micro_batches = [{"forest": Forest.of(row, share)} for row in rows]
        return Batch(micro_batches, int(np.count_nonzero(trained)), len(indices), len(ids), packing.tokens)

    def _read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The branches of many examples at once: their stored tokens end to end, their lengths, and their `parts`."""
        chain_lengths = self.starts[indices + 1] - self.starts[indices]
        stores, records = self.records[ranges(self.starts[indices], chain_lengths)].T
        pieces, counts = [], np.zeros(len(records), np.int64)
        for store in np.unique(stores).tolist():
            of_store, counts[stores == store] = self.stores[store].read_many(records[stores == store], self.seq_len)
            pieces += of_store
        pieces = [pieces[at] for at in np.argsort(np.argsort(np.repeat(stores, counts), kind="stable")).tolist()]

        # In a chain, each record is one piece, and together they are one branch.
        continues = np.repeat(ranges(np.zeros_like(indices), chain_lengths) > 0, counts)
        for at in np.flatnonzero(continues).tolist():
            if pieces[at][0] == self.start_token_id:
                pieces[at] = pieces[at][1:]
        lengths = np.add.reduceat(np.fromiter(map(len, pieces), np.int64), np.flatnonzero(~continues))
        return np.concatenate(pieces), lengths, np.repeat(counts, counts)[~continues]

    def _select(self, indices: np.ndarray) -> "Examples":
        counts = np.diff(self.starts)[indices]
        starts = np.concatenate([[0], np.cumsum(counts)])
        records, lengths = self.records[ranges(self.starts[indices], counts)], self.lengths[indices]
        return replace(self, records=records, starts=starts, lengths=lengths, mix=(), candidates=None)


def image_uses(stores: Sequence[TokenizedChats], records: np.ndarray) -> np.ndarray:
    """[2, uses] The index in `records`, and the key, of each image in them."""
    uses = []
    for at, store in enumerate(stores):
        places, own = np.full(len(store), -1), (records[:, 0] == at) & (records[:, 1] >= 0)
        places[records[own, 1]] = np.flatnonzero(own)
        uses.append(np.stack([places[store.image_examples], store.image_keys]))
    return (joined := np.concatenate(uses, axis=1))[:, joined[0] >= 0]


class Prompts(Sequence[Prompt]):
    """Reads each `Prompt` from the cache when it is asked for. `stores` and `records` are as in `Examples`."""

    def __init__(self, stores: Sequence[TokenizedChats], records: np.ndarray) -> None:
        self._stores, self._records = stores, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        rows = self._records[index]
        return Prompts(self._stores, rows) if isinstance(index, slice) else self._stores[rows[0]].prompt(rows[1])
