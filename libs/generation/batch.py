"""The sequences that are being generated together. Finished ones leave, and waiting ones take their place.

Everything that a decode step reads or writes is in buffers on the device: the last tokens, the lengths, the seeds,
the ids so far, and which sequences have ended. So a step never waits for the host. Running sequences are kept in the
first rows, and the host looks only now and then to see which of them have ended.
"""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.errors import UserError
from libs.generation.cache import Cache, Decode, Entry, Prefill
from libs.generation.graphs import Graphs
from libs.generation.prompts import BLOCK, Prompt, Prompts
from libs.generation.runner import Runner, computing
from libs.generation.sampling import Completion, Sampler, Sampling
from libs.generation.snapshot import spare_bytes
from libs.kernels.decode_attention.op import Layout

_CPU_ROWS, _GPU_ROWS = 64, 512
_CPU_CACHE_BYTES = 2 * 2**30
# A prefill takes prompts until it has this many tokens to compute, which bounds the memory of its activations.
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 1024, 8192
_GPU_STEPS_PER_LOOK = 8
# Sorting copies the cache, so it waits until the average row has this many tokens of padding.
_WORTH_SORTING = 24

# The fields of `Batch._state`. COUNT is the number of tokens generated, and LENGTH the number of own tokens.
_TOKEN, _POSITION, _LENGTH, _NUMBER, _SEED, _COUNT, _LIMIT, _RUNNING = range(8)
_EMPTY = [0, 0, 1, -1, 0, 0, 0, 0]


class Batch:
    def __init__(self, runner: Runner, prompts: Prompts, sampling: Sampling, cache_bytes: int | None) -> None:
        self._runner, self._prompts, self._device = runner, prompts, runner.device
        self._waiting = deque((prompt, sample) for prompt in prompts.sorted for sample in range(prompts.num_samples))
        self._rows: list[tuple[Prompt, int]] = []
        self._cache = cache = self._plan(cache_bytes)
        self._place = np.full(len(prompts.first), -1)
        """Where each shared block is in the cache's pool, or -1."""
        self._sampler = Sampler(sampling, self._device, runner.static)
        self._stop_ids = {token for token in sampling.stop_ids if token is not None}
        self._stops = self._tensor(sorted(self._stop_ids))
        self._state = self._tensor([_EMPTY] * cache.rows).T.contiguous()  # [fields, rows]
        self._pool = self._state.new_zeros(3, cache.blocks, BLOCK)  # A Layout's first, stop and shared_positions.
        # A sequence that has ended still writes a token in each step, after its last one.
        self._ids = self._state.new_zeros(cache.rows, max(prompt.limit for prompt in prompts.sorted) + 1)
        self._log_probs = torch.zeros(cache.rows, device=self._device)
        self._graphs = Graphs(runner.captures)

    def run(self, stream: bool) -> Iterator[Completion]:
        """Yield each sequence when it ends. With `stream`, also yield what it has so far after every token."""
        while self._waiting or self._rows:
            with computing(self._runner.model):
                if not self._admit():
                    rows = len(self._rows)
                    if self._runner.static:  # One graph serves all batch sizes up to a power of two.
                        rows = min(1 << (rows - 1).bit_length(), self._cache.rows)
                    else:
                        self._longest_first()
                    for _ in range(_GPU_STEPS_PER_LOOK if self._runner.static and not stream else 1):
                        self._graphs.run(self.step, rows)
                completions = self._retire(stream)
            yield from completions

    def step(self, rows: int) -> None:
        """Generate one token in each of the first `rows` rows."""
        state = self._state[:, :rows]
        first, stop, positions = self._pool.flatten(1)
        layout = Layout(state[_POSITION], state[_LENGTH], state[_NUMBER], first, stop, positions, self._runner.static)
        logits = self._runner.logits(Decode(self._runner.model, self._cache, state[_TOKEN], layout))
        self._advance(slice(0, rows), logits)

    def _advance(self, rows: slice, logits: Tensor) -> None:
        state = self._state[:, rows]
        running = state[_RUNNING]
        tokens, log_probs = self._sampler(logits, state[_SEED], state[_COUNT])
        self._ids[rows].scatter_(1, state[_COUNT, :, None], tokens[:, None])
        if log_probs is not None:
            self._log_probs[rows].add_(torch.where(running > 0, log_probs, 0))
        state[_TOKEN].copy_(tokens)
        state[_COUNT].add_(running)
        running.mul_((state[_COUNT] < state[_LIMIT]) & (tokens[:, None] != self._stops).all(1))
        state[_POSITION : _LENGTH + 1].add_(running)

    def _admit(self) -> bool:
        """Prefill as many waiting sequences as fit, and choose their first tokens. Returns whether there were any."""
        free = self._cache.rows - len(self._rows)
        # A prefill reads all the weights, as a decode step does. So wait until it can start several sequences.
        if not self._waiting or free < min(len(self._waiting), max(1, self._cache.rows // 8)):
            return False
        entries = self._entries(free)
        if not entries:
            return False
        pool = np.zeros(self._pool.shape, np.int64)
        for prompt in {prompt.number: prompt for prompt, _ in self._rows}.values():
            places, blocks = self._place[prompt.blocks], prompt.blocks
            pool[0, places], pool[1, places] = self._prompts.first[blocks, None], self._prompts.stop[blocks, None]
            pool[2, places] = np.arange(BLOCK * len(blocks)).reshape(-1, BLOCK)
        self._pool.copy_(torch.from_numpy(pool))

        rows = slice(entries[0].rows.start, len(self._rows))
        states = [[0, len(p.ids) - 1, p.own, p.number, p.seeds[i], 0, p.limit, 1] for p, i in self._rows[rows]]
        self._state[:, rows], self._log_probs[rows] = self._tensor(states).T, 0
        logits = self._runner.logits(Prefill(self._runner.model, self._cache, entries))
        self._advance(rows, logits[self._tensor([i for i, entry in enumerate(entries) for _ in entry.rows])])
        return True

    def _entries(self, free: int) -> list[Entry]:
        """Move up to `free` sequences from the queue into rows, and give their shared blocks places in the pool."""
        # The queue is sorted, so a block that neither a running sequence nor the next prompt uses is never used again.
        used = np.concatenate([prompt.blocks for prompt, _ in (*self._rows, self._waiting[0])])
        cached = np.full_like(self._place, -1)
        cached[used] = self._place[used]
        self._place = cached.copy()
        places = np.setdiff1d(np.arange(self._cache.blocks), cached)
        entries, tokens = [], _CPU_PREFILL_TOKENS if self._device.type == "cpu" else _GPU_PREFILL_TOKENS
        upcoming = [(self._waiting[i][0].number, i) for i in range(min(free, len(self._waiting)))]
        for number, samples in groupby(upcoming, itemgetter(0)):
            prompt, first_row = self._prompts.sorted[number], len(self._rows)
            missing = prompt.blocks[self._place[prompt.blocks] < 0]
            if tokens <= 0 or len(missing) > len(places):
                break
            self._place[missing], places = places[: len(missing)], places[len(missing) :]
            tokens -= BLOCK * len(missing) + prompt.own
            self._rows += [self._waiting.popleft() for _ in samples]
            rows, filled = range(first_row, len(self._rows)), int((cached[prompt.blocks] >= 0).sum())
            entries.append(Entry(prompt, rows, self._place[prompt.blocks], filled))
        return entries

    def _retire(self, stream: bool) -> list[Completion]:
        """Take out the sequences that have ended, and move the last rows into the gaps."""
        before = len(self._rows)
        counts, running = self._state[_COUNT::2, :before].tolist()
        shown = [row for row in range(before) if stream or not running[row]]
        if not shown:
            return []
        completions = []
        for row, ids, log_prob in zip(shown, self._ids[shown].tolist(), self._log_probs[shown].tolist(), strict=True):
            (prompt, sample), ids = self._rows[row], ids[: counts[row]]
            completions.append(Completion(prompt.place, sample, ids, ids[-1] in self._stop_ids, log_prob))
        left = sum(running)
        gaps = [row for row in range(left) if not running[row]]
        self._move(gaps, [row for row in range(left, before) if running[row]])
        del self._rows[left:]
        self._state[:, left:before] = self._tensor(_EMPTY)[:, None]
        return completions

    def _longest_first(self) -> None:
        """On a CPU, attention reads a stretch of rows as far as its longest. Sort them, if that saves enough."""
        lengths = self._state[_LENGTH, : len(self._rows)]
        reach = lengths.flip(0).cummax(0).values.sum()
        if reach - lengths.sum() >= _WORTH_SORTING * len(lengths):
            self._move(list(range(len(lengths))), lengths.argsort(descending=True, stable=True).tolist())

    def _move(self, targets: list[int], sources: list[int]) -> None:
        if not targets:
            return
        into, out_of = self._tensor([targets, sources])
        for buffer in (self._state.T, self._ids, self._log_probs, *self._cache.by_row()):
            buffer.index_copy_(0, into, buffer.index_select(0, out_of))
        for target, sequence in zip(targets, [self._rows[row] for row in sources], strict=True):
            self._rows[target] = sequence

    def _plan(self, cache_bytes: int | None) -> Cache:
        """The cache with the most rows that fits the budget. Without one, it holds at least one sequence."""
        prompts, on_gpu = self._prompts, self._device.type == "cuda"
        capacity = -(-max(prompt.own + prompt.limit for prompt in prompts.sorted) // BLOCK) * BLOCK
        if len(self._waiting) == 1 and cache_bytes is None:
            return Cache(1, capacity, 0)
        sizes = self._runner.one_token()
        row_bytes, block_bytes = capacity * sizes.token_bytes + sizes.state_bytes, BLOCK * sizes.token_bytes

        def needed(rows: int) -> int:
            return rows * row_bytes + prompts.blocks_for(rows) * block_bytes

        if cache_bytes is None:
            cache_bytes = max(needed(1), spare_bytes(self._device) // 2 if on_gpu else _CPU_CACHE_BYTES)
        elif cache_bytes < needed(1):
            raise UserError(
                f"A cache of {cache_bytes:,} bytes cannot hold one sequence, which needs {needed(1):,}. Give a larger "
                "cache_bytes, shorter prompts or fewer max_new_tokens."
            )
        most = min(len(self._waiting), _GPU_ROWS if on_gpu else _CPU_ROWS)
        rows = next(rows for rows in range(most, 0, -1) if needed(rows) <= cache_bytes)
        # Slow sequences keep their blocks while later ones enter, so the pool gets some room to spare.
        room = (cache_bytes - rows * row_bytes) // max(block_bytes, 1)
        return Cache(rows, capacity, min(room, prompts.blocks_for(2 * rows)))

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
