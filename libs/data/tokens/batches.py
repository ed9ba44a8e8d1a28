"""Cuts token streams into fixed-length windows, and groups the windows into each step's micro-batches."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from libs.data.batches import Batch, Batches, Batching, MicroBatch
from libs.data.order import Indices, Order, random_bits
from libs.data.tokens.files import TokenStream
from libs.errors import UserError
from libs.kernels import DocumentMask

_IGNORED = -100


class TokenBatches:
    """Micro-batches of {"input_ids": [rows, seq_len], "targets": [rows, seq_len]}. Padding rows have targets of -100.

    Each row is a window: `seq_len` consecutive tokens and the token after them. A stream of N * seq_len + 1 tokens
    gives N windows, so an epoch predicts each token once.

    With `random_windows`, each window instead starts at a random position, drawn with replacement. That has no effect
    if `batching.shuffle` is false. `same_shape` pads every micro-batch to `micro_batch_size` rows, which pipeline
    parallelism needs for its fixed-size buffers.

    With an `eot_id`, a micro-batch also has `documents`, a `DocumentMask`, and `position_ids`: [rows, seq_len], which
    start again in each document. A document begins at the end-of-text token, from which its first token is predicted.
    """

    parts: dict[str, Batches]
    """For validation data from several sources, each source's own batches by name. Otherwise empty."""

    def __init__(
        self,
        streams: Sequence[TokenStream],
        batching: Batching,
        weights: Sequence[float] | None = None,
        *,
        random_windows: bool = False,
        same_shape: bool = False,
        eot_id: int | None = None,
    ) -> None:
        for stream in streams:
            if len(stream) <= batching.seq_len:
                raise UserError(
                    f"{stream.name}: has {len(stream):,} tokens, fewer than one window of --seq_len "
                    f"{batching.seq_len} plus the token to predict. Give more data or a shorter --seq_len."
                )
        self.streams, self.batching, self.same_shape, self.eot_id = streams, batching, same_shape, eot_id
        self.parts = {}
        self.random_windows = random_windows and batching.shuffle
        sizes = [(len(stream) - 1) // batching.seq_len for stream in streams]
        self._order = Order(sizes, weights, seed=batching.seed, shuffle=batching.shuffle)
        shares = [f"{weight / sum(weights):.9g}" for weight in weights] if weights else None
        identity = [[stream.fingerprint for stream in streams], shares]
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return self._order.steps_per_epoch(self.batching.global_batch_size)

    def __getitem__(self, step: int) -> Batch:
        batching = self.batching
        sources, starts = self._windows(step)
        mine = np.array_split(np.arange(len(starts)), batching.ranks)[batching.rank]
        rows = np.empty((len(mine), batching.seq_len + 1), np.int64)
        for source in np.unique(sources[mine]):
            chosen = sources[mine] == source
            rows[chosen] = self.streams[source].read(starts[mine][chosen].tolist(), batching.seq_len + 1)
        size = batching.micro_batch_size
        most_rows = -(-len(starts) // batching.ranks)
        micro_batches = [self._micro_batch(rows[first : first + size]) for first in range(0, most_rows, size)]
        tokens = len(starts) * batching.seq_len
        return Batch(micro_batches, tokens=tokens, examples=len(starts), input_tokens=tokens)

    def _windows(self, step: int) -> tuple[Indices, Indices]:
        """For each window of the step, over all ranks: the index of its stream, and its start in that stream."""
        size, seq_len = self.batching.global_batch_size, self.batching.seq_len
        if not self.random_windows:
            sources, indices = self._order.step(step, size)
            return sources, indices * seq_len
        sources, _ = self._order.take((step - 1) * size, step * size)
        choices = np.array([len(stream) - seq_len for stream in self.streams], np.uint64)
        bits = random_bits(np.arange((step - 1) * size, step * size), self.batching.seed)
        return sources, (bits % choices[sources]).astype(np.int64)

    def _micro_batch(self, windows: NDArray[np.int64]) -> MicroBatch:
        rows = self.batching.micro_batch_size if self.same_shape else max(len(windows), 1)
        input_ids = np.zeros((rows, self.batching.seq_len), np.int64)
        targets = np.full_like(input_ids, _IGNORED)
        input_ids[: len(windows)], targets[: len(windows)] = windows[:, :-1], windows[:, 1:]
        micro_batch: MicroBatch = {"input_ids": torch.from_numpy(input_ids), "targets": torch.from_numpy(targets)}
        if self.eot_id is None:
            return micro_batch
        documents = DocumentMask((micro_batch["input_ids"] == self.eot_id) & (micro_batch["targets"] != _IGNORED))
        return micro_batch | {"position_ids": documents.position_ids(), "documents": documents}
