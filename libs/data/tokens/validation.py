"""Pretraining's validation batches, and the one loss that stands for all of their sources."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from libs.data.batches import Batching
from libs.data.tokens.batches import Share, TokenBatches
from libs.data.tokens.tokenizer import Tokenizer

_DECODED_AT_ONCE = 2**20


class HeldOut(TokenBatches):
    """Consecutive windows, never shuffled. With several sources, `parts` has each one's own batches, by name."""

    def __init__(self, mix: Sequence[Share], batching: Batching, tokenizer: Tokenizer | None, **options: Any) -> None:
        batching, plain = replace(batching, shuffle=False), [share._replace(weight=None) for share in mix]
        super().__init__(plain, batching, tokenizer, **options)
        self.mix = mix
        self.parts = {one.name: TokenBatches([one], batching, tokenizer, **options) for one in plain if len(mix) > 1}
        self._bytes: dict[tuple[str, int], int] = {}

    def summarise(self, terms: dict[str, float], most_steps: int | None = None) -> dict[str, float]:
        """`terms` with the sources' mean by weight as `loss`, and with `bpb`, the bits for each byte of their text.

        `terms` has each part's `loss/NAME`, over its first `most_steps`. Sources without weights count by their tokens.
        """
        seq_len, most_rows = self.batching.seq_len, (most_steps or len(self)) * self.batching.global_batch_size
        nats = text_bytes = total = 0.0
        for share in self.mix:
            tokens = seq_len * min((len(share.stream) - 1) // seq_len, most_rows)
            weight = tokens if share.weight is None else share.weight
            nats += weight * terms[f"loss/{share.name}" if self.parts else "loss"]
            text_bytes += weight * self._bytes_in(share, tokens) / tokens
            total += weight
        loss = {"loss": nats / total} if self.parts else {}
        return terms | loss | ({"bpb": nats / text_bytes / math.log(2)} if text_bytes else {})

    def _bytes_in(self, share: Share, tokens: int) -> int:
        """The UTF-8 bytes of the first `tokens` targets. The end-of-text token has none."""
        if self.tokenizer and (share.name, tokens) not in self._bytes:
            starts, tokenizer = range(0, tokens, _DECODED_AT_ONCE), self.tokenizer
            chunks = (share.stream.read([1 + at], [min(_DECODED_AT_ONCE, tokens - at)])[0] for at in starts)
            texts = (tokenizer.decode(ids[ids != tokenizer.eot_id].tolist()) for ids in chunks)
            self._bytes[share.name, tokens] = sum(len(text.encode()) for text in texts)
        return self._bytes.get((share.name, tokens), 0)
