"""Cuts token streams into fixed-length windows, and groups the windows into each step's micro-batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from libs.data.batches import Batch, Batching, MicroBatch
from libs.data.order import Order, Supply
from libs.data.shuffling import Indices, random_bits
from libs.data.tokens.checksums import digest_of
from libs.data.tokens.files import TokenStream
from libs.data.tokens.tokenizer import Tokenizer
from libs.errors import UserError
from libs.kernels import DocumentMask

_IGNORED = -100


class Share(NamedTuple):
    """One source of a mix. `name` is short, as in the metric eval_loss/NAME."""

    name: str
    stream: TokenStream
    weight: float | None = None


class Rows(NamedTuple):
    """Rows of one step. The arrays are [rows, seq_len]."""

    sources: list[str]
    positions: Indices
    """Where each input is in its source. Its target is always the token after it there."""
    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]


class TokenBatches:
    """Micro-batches of {"input_ids": [rows, seq_len], "targets": [rows, seq_len]}. Padding rows have targets of -100.

    Each row is a window: `seq_len` consecutive tokens and the token after them. A stream of N * seq_len + 1 tokens
    gives N windows, so an epoch predicts each token once. In a branch with another `seq_len`, a window leaves out the
    tokens that were read in this epoch already.

    With `random_windows`, each window instead starts at a random position, drawn with replacement. That has no effect
    if `batching.shuffle` is false. `same_shape` pads every micro-batch to `micro_batch_size` rows, which pipeline
    parallelism needs for its fixed-size buffers.

    With `mask_documents`, a micro-batch also has `documents`, a `DocumentMask`, and `position_ids`: [rows, seq_len],
    which start again in each document. One begins at the end-of-text token, from which its first token is predicted.
    """

    def __init__(
        self,
        mix: Sequence[Share],
        batching: Batching,
        tokenizer: Tokenizer | None,
        *,
        anneal: Sequence[Share] = (),
        random_windows: bool = False,
        same_shape: bool = False,
        mask_documents: bool = False,
    ) -> None:
        self._streams = {share.name: share.stream for share in (*mix, *anneal)}
        for stream in self._streams.values():
            if len(stream) <= batching.seq_len:
                raise UserError(
                    f"{stream.name}: has {len(stream):,} tokens, fewer than one window of --seq_len "
                    f"{batching.seq_len} plus the token to predict. Give more data or a shorter --seq_len."
                )
        self.mix, self.batching, self.tokenizer = mix, batching, tokenizer
        self.same_shape, self.mask_documents = same_shape, mask_documents
        self.random_windows = random_windows and batching.shuffle
        first, last = (
            [Supply(name, stream.digest, len(stream) - 1, weight) for name, stream, weight in each]
            for each in (mix, anneal)
        )
        self.order = Order(first, batching, length=batching.seq_len, endless=self.random_windows, anneal=last)
        identity = _identity(mix) + (_identity(anneal) if anneal else [])
        self.fingerprint = digest_of([repr(identity).encode()])

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __getitem__(self, step: int) -> Batch:
        batching, phase = self.batching, self.order.phase(step)
        count, size = phase.draws_after(step) - phase.draws_after(step - 1), batching.micro_batch_size
        rows = self.rows(step, batching.rank, batching.ranks)
        firsts = range(0, -(-count // batching.ranks), size)
        micro_batches = [self._micro_batch(rows, slice(first, first + size)) for first in firsts]
        tokens = count * batching.seq_len
        return Batch(micro_batches, tokens=tokens, examples=count, input_tokens=tokens)

    def rows(self, step: int, rank: int = 0, ranks: int = 1) -> Rows:
        """One rank's rows of a step. By default, all of them."""
        phase, seq_len = self.order.phase(step), self.batching.seq_len
        sources, starts = phase.step(step)
        if self.random_windows:
            choices = np.array([source.size + 1 - seq_len for source in phase.mix], np.uint64)
            bits = random_bits(phase.draws_after(step - 1) + np.arange(len(starts)), self.batching.seed)
            starts = (bits % choices[sources]).astype(np.int64)
        sources, starts = (np.array_split(values, ranks)[rank] for values in (sources, starts))
        positions = starts[:, None] + np.arange(seq_len)
        input_ids, targets = np.empty_like(positions), np.empty_like(positions)
        for source in np.unique(sources).tolist():
            chosen = sources == source
            positions[chosen] = phase.positions(source, positions[chosen])
            flat = positions[chosen].ravel()
            firsts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)  # Each run of consecutive tokens is one read.
            lengths = np.diff(firsts, append=len(flat)) + 1
            runs = self._streams[phase.mix[source].name].read(flat[firsts].tolist(), lengths.tolist())
            input_ids[chosen] = np.concatenate([run[:-1] for run in runs]).reshape(-1, seq_len)
            targets[chosen] = np.concatenate([run[1:] for run in runs]).reshape(-1, seq_len)
        return Rows([phase.mix[source].name for source in sources], positions, input_ids, targets)

    def _micro_batch(self, rows: Rows, part: slice) -> MicroBatch:
        real = len(rows.sources[part])
        shape = (self.batching.micro_batch_size if self.same_shape else max(real, 1), self.batching.seq_len)
        input_ids, targets = np.zeros(shape, np.int64), np.full(shape, _IGNORED, np.int64)
        input_ids[:real], targets[:real] = rows.input_ids[part], rows.targets[part]
        micro_batch: MicroBatch = {"input_ids": torch.from_numpy(input_ids), "targets": torch.from_numpy(targets)}
        if not (self.mask_documents and self.tokenizer):
            return micro_batch
        begins = (input_ids == self.tokenizer.eot_id) & (targets != _IGNORED)
        begins[:real, 1:] |= np.diff(rows.positions[part]) != 1  # A document may have ended in what was left out.
        documents = DocumentMask(torch.from_numpy(begins))
        return micro_batch | {"position_ids": documents.position_ids(), "documents": documents}


def _identity(mix: Sequence[Share]) -> list[object]:
    weights = [share.weight for share in mix if share.weight]
    return [[share.stream.fingerprint for share in mix], [f"{weight / sum(weights):.9g}" for weight in weights] or None]
