"""The prompts of one call, in the order that they are generated, and the tokens that they share.

Prompts are sorted, so that those which start alike run at the same time. Sharing is counted in blocks of 16 tokens: a
block is *shared* if two sequences have the same tokens up to its end. The rest of a prompt is the sequence's *own*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from libs.data.forest import trie_order
from libs.errors import UserError
from libs.generation.sampling import Sampling
from libs.parallel.shards import derive_seed

BLOCK = 16


class Prompt(NamedTuple):
    ids: np.ndarray
    place: int
    """Its place in the caller's list."""
    number: int
    """Its place in the sorted order."""
    seeds: list[int]
    """One for each sample."""
    limit: int
    """The most tokens to generate."""
    blocks: np.ndarray
    """The numbers of its shared blocks."""

    @property
    def own(self) -> int:
        return len(self.ids) - BLOCK * len(self.blocks)


class Prompts:
    """`positions` and `vocabulary` are the model's: the length of its longest sequence, and its number of ids."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        indices: Sequence[int],
        num_samples: int,
        sampling: Sampling,
        positions: int | None,
        vocabulary: int,
    ) -> None:
        sequences = [np.asarray(ids, dtype=np.int64) for ids in prompts]
        for index, ids in zip(indices, sequences, strict=True):
            _check(index, ids, positions, vocabulary)
        order, common = trie_order(sequences)
        common = [tokens // BLOCK for tokens in common] + [0]
        self.num_samples = num_samples
        self.sorted: list[Prompt] = []
        blocks, count, firsts = np.zeros(0, np.int64), 0, [np.zeros(0, np.int64)]
        for number, place in enumerate(order):
            ids = sequences[place]
            shared = len(ids) // BLOCK if num_samples > 1 else max(common[number : number + 2])
            new = shared - common[number]
            blocks, count = np.append(blocks[: common[number]], np.arange(count, count + new)), count + new
            firsts.append(np.full(new, number))
            seeds = [derive_seed(int(sampling.seed), int(indices[place]), sample) for sample in range(num_samples)]
            # The last token is never fed back, so it needs no position.
            limit = min(sampling.max_new_tokens, positions + 1 - len(ids)) if positions else sampling.max_new_tokens
            self.sorted.append(Prompt(ids, place, number, seeds, limit, blocks))
        self.first, self.stop = np.concatenate(firsts), np.zeros(count, np.int64)
        """[blocks] The prompts that share a block are those with `first <= number < stop`."""
        for prompt in self.sorted:
            self.stop[prompt.blocks] = prompt.number + 1

    def blocks_for(self, rows: int) -> int:
        """The most shared blocks that `rows` consecutive sequences use."""
        numbers, others = np.arange(len(self.sorted)), -(-(rows - 1) // self.num_samples)
        begun = np.searchsorted(self.first, numbers + others, "right")
        return int((begun - np.searchsorted(np.sort(self.stop), numbers, "right")).max())


def _check(index: int, ids: np.ndarray, positions: int | None, vocabulary: int) -> None:
    if ids.ndim != 1 or not len(ids):
        raise UserError(f"Prompt {index} must be a list of at least one token id.")
    if positions and len(ids) > positions:
        raise UserError(f"Prompt {index} has {len(ids):,} tokens, and the model only {positions:,} positions.")
    if len(unknown := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UserError(
            f"Prompt {index} has the token id {unknown[0]}, and the model's ids end at {vocabulary - 1}. Use the "
            "tokenizer that the model was trained with."
        )
