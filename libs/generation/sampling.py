"""Choosing the next token from a model's logits.

The random numbers of a sequence are a hash of its seed and of the token's number. No generator has a state, so a
sample does not depend on the rest of the batch, and nothing that training uses is touched.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.errors import UserError

# A token is chosen in two stages: a block of this many ids, and then an id in the block. That needs a few hundred
# random numbers, instead of one for every id.
_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and when a sequence ends. Nothing else, such as generation_config.json, has a say."""

    max_new_tokens: int
    temperature: float = 0.0
    """With 0, the most likely token is always chosen."""
    top_k: int = 0
    """Keep only this many of the most likely tokens, and any that tie with the last of them. 0 keeps all."""
    top_p: float = 1.0
    """Then keep the fewest of the most likely tokens whose probabilities add up to at least this."""
    seed: int = 0
    stop_ids: Collection[int | None] = ()
    """The ids that end a sequence. None, as in a tokenizer with no end token, is ignored."""
    vocab_size: int | None = None
    """Many models have more embedding rows than tokens. Pass `len(tokenizer)`, and those ids are never chosen."""
    banned_ids: Collection[int] = ()
    """Other ids that are never chosen."""

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("vocab_size", self.vocab_size is None or self.vocab_size >= 1, "at least 1"),
        ):
            if not valid:
                raise UserError(f"{name} is {getattr(self, name)}, and must be {wanted}.")


@dataclass(frozen=True)
class Completion:
    """What was generated for one sample of one prompt."""

    prompt: int
    """The prompt's place in the list that was given to `complete`."""
    sample: int
    ids: list[int]
    """The new tokens, including the stop token."""
    stopped: bool
    """False if the sequence was cut off by `max_new_tokens` or by the model's last position."""
    log_prob: float = 0.0
    """The summed log-probability of `ids` at the sampling temperature, before top_k and top_p. 0 when greedy."""


class Sampler:
    """Chooses a token for each row of a batch. With `static`, it never reads a tensor's values on the host."""

    def __init__(self, sampling: Sampling, device: torch.device, static: bool) -> None:
        self._sampling, self._static = sampling, static
        self._banned = torch.tensor(list(sampling.banned_ids), dtype=torch.int64, device=device)

    def __call__(self, logits: Tensor, seeds: Tensor, counts: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens and their log-probabilities (None when greedy), each [rows].

        logits: [rows, vocabulary] in fp32, which this overwrites. seeds, counts: [rows], each sequence's seed and the
        number of tokens that it has generated.
        """
        sampling = self._sampling
        if len(self._banned):
            logits.index_fill_(1, self._banned, -torch.inf)
        logits = logits[:, : sampling.vocab_size]
        if padding := -logits.shape[1] % _BLOCK:
            logits = F.pad(logits, (0, padding), value=-torch.inf)
        logits = logits.unflatten(1, (-1, _BLOCK))
        peaks = logits.amax(2)  # On a CPU, amax is several times as fast as argmax.
        if sampling.temperature == 0:
            block = peaks.argmax(1)
            return block * _BLOCK + _of_block(logits, block).argmax(1), None

        # Subtract first, so that a tiny temperature cannot overflow.
        weights = logits.sub_(peaks.amax(1)[:, None, None]).div_(max(sampling.temperature, 1e-37)).exp_()
        sums = weights.sum(2)
        total = sums.sum(1)
        if sampling.top_k or sampling.top_p < 1:
            weights.masked_fill_(weights < self._cutoff(weights.flatten(1), total)[:, None], 0)
            sums = weights.sum(2)
        # The largest weight / exponential noise is a draw from the weights (the Gumbel trick). Unlike a search in
        # cumulative sums, it is hardly ever changed by a rounding error in the logits.
        noise = _exponential(seeds, counts, _BLOCK + sums.shape[1])
        block = (sums / noise[:, _BLOCK:]).argmax(1)
        weights = _of_block(weights, block)
        within = (weights / noise[:, :_BLOCK]).argmax(1)
        return block * _BLOCK + within, (weights.gather(1, within[:, None])[:, 0] / total).log()

    def _cutoff(self, weights: Tensor, total: Tensor) -> Tensor:
        """[rows, 1] The least weight that top_k and top_p keep."""
        top_k, top_p, size = self._sampling.top_k, self._sampling.top_p, weights.shape[1]
        if top_k:
            largest = weights.topk(min(top_k, size)).values
            if top_p == 1:
                return largest[:, -1:]
            total = largest.sum(1)
        else:
            # Sorting the whole vocabulary is slow on a CPU, and a few tokens nearly always reach top_p.
            for count in (size,) if self._static else (64, 2048, size):
                largest = weights.topk(min(count, size)).values
                if count >= size or (largest.sum(1) >= top_p * total).all():
                    break
        last = (largest.cumsum(1)[:, :-1] < top_p * total[:, None]).sum(1, keepdim=True)
        return largest.gather(1, last)


def _of_block(values: Tensor, block: Tensor) -> Tensor:
    return values.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]


def _exponential(seeds: Tensor, counts: Tensor, width: int) -> Tensor:
    """[rows, width] Exponentially distributed numbers, from SplitMix64. Products of int64 wrap around."""
    bits = counts[:, None] * width + torch.arange(1, width + 1, device=seeds.device)
    bits = bits * (0x9E3779B97F4A7C15 - 2**64) + seeds[:, None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    uniform = (((bits >> 16) & (2**48 - 1)).float() + 0.5) * 2.0**-48
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))
