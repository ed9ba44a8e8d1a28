"""What is asked of the generator, and choosing the next token from a model's logits.

The random numbers of a sequence are a hash of its seed and of the token's number. No generator has a state, so a
sample does not depend on the rest of the batch, and nothing that training uses is touched.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.errors import UserError
from libs.kernels import Kernels
from libs.kernels.attention.visibility import send
from libs.kernels.likeliest import op as likeliest
from libs.parallel.shards import derive_seed

# A token is chosen in two stages: a block of this many ids, and then an id in the block. That needs a few hundred
# random numbers, instead of one for every id.
_BLOCK = 256
MOST_TOP = 20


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
        for name in ("max_new_tokens", "top_k", "seed", "temperature", "top_p"):
            value, is_whole = getattr(self, name), name not in ("temperature", "top_p")
            if not hasattr(value, "__index__" if is_whole else "__float__"):  # NumPy's numbers have these too.
                raise UserError(f"{name} is {value!r}, and must be {'an integer' if is_whole else 'a number'}.")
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
    log_probs: Sequence[float] = field(default=(), compare=False)
    """Each token's own, as in `Token`."""


class Token(NamedTuple):
    id: int
    log_prob: float
    """At the sampling temperature, or at 1 when greedy or in a prompt, and before top_k and top_p."""
    top: list[tuple[int, float]]
    """The most likely ids at this position, in order, with their log-probabilities."""


@dataclass(eq=False)
class Request:
    """One answer to one prompt. The generator fills in the fields from `tokens` on."""

    prompt: Any
    """The token ids."""
    sampling: Sampling
    index: int = 0
    sample: int = 0
    """The random numbers depend only on `sampling.seed`, `index` and `sample`."""
    top: int = 0
    """How many of the most likely ids each `Token` lists."""
    echo: bool = False
    """Whether to score the prompt too. All of it is then computed, whatever is in the cache."""
    tokens: list[Token] = field(default_factory=list, init=False)
    """The answer so far, including the stop token."""
    prompt_tokens: list[Token] = field(default_factory=list, init=False)
    """With `echo`, the prompt's tokens after the first."""
    cached_tokens: int = field(default=0, init=False)
    """The prompt's tokens that did not have to be computed for this request."""
    done: bool = field(default=False, init=False)
    stopped: bool = field(default=False, init=False)
    """Whether it ended with a stop token."""
    error: BaseException | None = field(default=None, init=False)
    """What ended it early, if anything did. `run` and `stream` raise it."""
    left: int = field(default=0, init=False)
    """How many more tokens it may get."""

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @cached_property
    def seed(self) -> int:
        return derive_seed(int(self.sampling.seed), int(self.index), self.sample)

    def add(self, token: Token) -> None:
        if not self.done:
            self.tokens.append(token._replace(top=token.top[: self.top]) if token.top else token)
            self.left, self.stopped = self.left - 1, token.id in self.sampling.stop_ids
            if self.stopped or not self.left:
                self.done = True


class Sampler:
    """The inputs of `choose`. `draws` has each row's request, and the number of tokens before the one to draw."""

    def __init__(self, draws: Sequence[tuple[Request, int]], vocabulary: int, device: torch.device) -> None:
        self._draws, self._vocabulary, self._device = draws, vocabulary, device
        rows = [request.sampling for request, _ in draws]
        self._greedy = np.array([[row.temperature == 0] for row in rows])
        temperature = np.array([[min(max(row.temperature or 1, 1e-30), 1e30)] for row in rows], np.float32)
        top_k = np.array([min(row.top_k, vocabulary) if row.temperature else 0 for row in rows])
        top_p = np.array([max(row.top_p, 1e-30) if row.temperature else 1 for row in rows], np.float32)
        cuts, bans = top_k.any() or (top_p < 1).any(), [(row.vocab_size, tuple(row.banned_ids)) for row in rows]
        kinds = {ban: number for number, ban in enumerate(dict.fromkeys(bans))}
        banned = np.zeros((len(kinds), vocabulary), bool)
        for mask, (size, ids) in zip(banned, kinds, strict=True):
            mask[size or vocabulary :] = mask[[each for each in ids if each < vocabulary]] = True

        def sent(array: np.ndarray, needed: Any) -> Any:
            return send(array, device) if needed else None

        masks = sent(banned, banned.any())
        if masks is not None and len(kinds) > 1:
            masks = masks[send(np.array([kinds[ban] for ban in bans]), device)]
        self.settings = (
            masks,
            sent(temperature, (temperature != 1).any()),
            sent(self._greedy, self._greedy.any() and not self._greedy.all()),
            sent(top_k, cuts),
            sent(top_p, cuts),
            MOST_TOP * any(request.top for request, _ in draws),
        )

    def noise(self, steps: int) -> Sequence[Tensor | None]:
        """The random numbers for each of the next `steps` tokens."""
        if self._greedy.all():
            return [None] * steps
        rows = [
            (each.seed, count, min(each.sampling.vocab_size or 2**62, self._vocabulary)) for each, count in self._draws
        ]
        seeds, counts, sizes = np.array(rows).T
        starts = (counts + np.arange(steps)[:, None]) * (_BLOCK - -sizes // _BLOCK)
        seeds, starts = send(seeds.copy(), self._device), send(starts, self._device)
        noise, greedy = _exponential(seeds, starts, _BLOCK - -self._vocabulary // _BLOCK), self.settings[2]
        return (noise if greedy is None else noise.masked_fill_(greedy, 1)).unbind()


def choose(
    kernels: Kernels,
    logits: Tensor,
    noise: Tensor | None,
    banned: Tensor | None,
    temperature: Tensor | None,
    greedy: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    top: int,
) -> tuple[Tensor, ...]:
    """logits: [rows, vocabulary] in fp32, which this overwrites -> what `tokens_of` reads."""
    if banned is not None:
        logits.masked_fill_(banned, -torch.inf)
    if temperature is not None:
        logits.div_(temperature)
    probs, most_likely = logits.softmax(1), logits.log_softmax(1).topk(min(top, logits.shape[1])) if top else ()
    if top_k is not None:
        probs = kernels.pick(likeliest.OP)(probs, top_k, top_p)
    if padding := -probs.shape[1] % _BLOCK:
        probs = F.pad(probs, (0, padding))
    probs = probs.unflatten(1, (-1, _BLOCK))
    if noise is None:
        block = probs.amax(2).argmax(1)  # On a CPU, amax is several times as fast as argmax.
        chance, within = _of_block(probs, block).max(1)
    else:
        # The largest weight / exponential noise is a draw from the weights (the Gumbel trick). Unlike a search in
        # cumulative sums, it is hardly ever changed by a rounding error in the logits.
        weights = probs.sum(2) if greedy is None else torch.where(greedy, probs.amax(2), probs.sum(2))
        block = (weights / noise[:, _BLOCK:]).argmax(1)
        within = ((weights := _of_block(probs, block)) / noise[:, :_BLOCK]).argmax(1)
        chance = weights.gather(1, within[:, None])[:, 0]
    return within.add(block, alpha=_BLOCK), chance.log(), *most_likely


def tokens_of(results: Sequence[Sequence[Tensor]]) -> list[list[Token]]:
    """For each step's result from `choose`, each row's token."""
    ids, log_probs, *top = (torch.stack(each).tolist() for each in zip(*results, strict=True))
    if not top:
        return [[Token(*pair, []) for pair in zip(*step, strict=True)] for step in zip(ids, log_probs, strict=True)]
    return [list(map(_token, *step)) for step in zip(ids, log_probs, *top, strict=True)]


def scored(logits: Tensor, ids: list[int], top: int) -> list[Token]:
    """logits: [len(ids), vocabulary], each of which predicts one of `ids`."""
    log_probs, index = logits.log_softmax(1), torch.tensor(ids, dtype=torch.int64, device=logits.device)
    most_likely = log_probs.topk(min(top, logits.shape[1])) if top else ()
    return tokens_of([(index, log_probs.gather(1, index[:, None])[:, 0], *most_likely)])[0]


def _token(chosen: int, log_prob: float, top_log_probs: list[float], top_ids: list[int]) -> Token:
    return Token(chosen, log_prob, [pair for pair in zip(top_ids, top_log_probs, strict=True) if pair[1] > -math.inf])


def _of_block(values: Tensor, block: Tensor) -> Tensor:
    return values.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]


def _exponential(seeds: Tensor, starts: Tensor, width: int) -> Tensor:
    """[steps, rows, width] Exponentially distributed numbers, from SplitMix64. Products of int64 wrap around."""
    bits = starts[..., None] + torch.arange(1, width + 1, device=seeds.device)
    bits = bits * (0x9E3779B97F4A7C15 - 2**64) + seeds[:, None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    uniform = (((bits >> 16) & (2**48 - 1)).float() + 0.5) * 2.0**-48
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))
