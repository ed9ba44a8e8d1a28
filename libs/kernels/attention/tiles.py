"""Forest attention from plain SDPA calls, one for each *tile*: a run of consecutive queries.

forest.py explains the terms. Tokens are in depth-first order, so the only earlier tokens that a tile's queries can see
are the ancestors of its first token. A tile's keys are therefore those ancestors and its own tokens, and short
neighbouring branches can share one call.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.attention.sdpa import grouped_sdpa
from libs.kernels.attention.visibility import Visibility, send

_MAX_MASKED_QUERIES = 512
# The cost of gathering one key, and of one SDPA call, measured in query-key pairs of attention.
_KEY_COST = 32
_CALL_COST = 2048


class _Tile(NamedTuple):
    start: int
    stop: int
    causal: bool
    """True if the tile's keys form one unbranched sequence, so that `is_causal` can replace a mask."""


class Tiles:
    """A row cut into tiles, with the keys and the mask of each tile."""

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        self._tiles = list(cut(visibility))
        keys_of_tiles = list(visibility.keys_of(tile[:2] for tile in self._tiles))
        self._visible = [
            None if causal else send(visibility.sees(np.arange(start, stop)[:, None], keys), device)
            for (start, stop, causal), keys in zip(self._tiles, keys_of_tiles, strict=True)
        ]
        self._key_counts = [len(keys) for keys in keys_of_tiles]
        gathers = sum(self._key_counts) > len(visibility.positions)
        self._keys = send(np.concatenate(keys_of_tiles), device) if gathers else None
        self._masks: dict[torch.dtype, list[Tensor | None]] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, dropout: float = 0.0) -> Tensor:
        # Gather once and split. If each tile took a slice, backward would allocate a row of zeros for each.
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        queries = q.split([tile.stop - tile.start for tile in self._tiles])
        keys, values = k.split(self._key_counts), v.split(self._key_counts)
        outputs = []
        for query, key, value, mask in zip(queries, keys, values, self._masks_in(q.dtype), strict=True):
            # is_causal aligns the first query with the first key, so add a dummy query for each ancestor.
            idle = len(key) - len(query) if mask is None else 0
            if idle:
                query = F.pad(query, (0, 0, 0, 0, idle, 0))
            query, key, value = (x[None].transpose(1, 2) for x in (query, key, value))  # [1, heads, tokens, d]
            output = grouped_sdpa(query, key, value, mask, dropout_p=dropout, is_causal=mask is None, scale=scale)
            output = output.transpose(1, 2).squeeze(0)
            outputs.append(output[idle:] if idle else output)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _masks_in(self, dtype: torch.dtype) -> list[Tensor | None]:
        # SDPA would convert a boolean mask to floats in every layer, and save each copy for backward.
        if dtype not in self._masks:
            self._masks[dtype] = [
                None if x is None else torch.zeros_like(x, dtype=dtype).masked_fill_(~x, -torch.inf)
                for x in self._visible
            ]
        return self._masks[dtype]


def cut(visibility: Visibility) -> Iterator[_Tile]:
    """Cuts a row into tiles. Neighbouring segments share a tile if that is cheaper, and long masked runs are split."""
    positions, subtree_end, earliest = visibility
    ancestors = positions - earliest  # the visible ones

    def cost(start: int, stop: int) -> int:
        return (stop - start + _KEY_COST) * (int(ancestors[start]) + stop - start) + _CALL_COST

    # A chunk's first token sees no ancestors, so a segment is also cut there.
    starts = np.flatnonzero((np.diff(subtree_end, prepend=0) != 0) | (ancestors == 0))
    runs: list[_Tile] = []
    for start, stop in pairwise([*starts.tolist(), len(positions)]):
        first = runs[-1].start if runs else start
        joinable = runs and stop - first <= _MAX_MASKED_QUERIES
        if joinable and cost(first, stop) <= cost(first, start) + cost(start, stop):
            runs[-1] = _Tile(first, stop, causal=False)
            continue
        in_window = earliest[start] == earliest[stop - 1]
        long_with_few_ancestors = stop - start > max(_MAX_MASKED_QUERIES, ancestors[start])
        causal = in_window and (ancestors[start] == 0 or long_with_few_ancestors)
        runs.append(_Tile(start, stop, bool(causal)))
    for start, stop, causal in runs:
        size = stop - start if causal else _MAX_MASKED_QUERIES
        yield from (_Tile(at, min(at + size, stop), causal) for at in range(start, stop, size))


def stored_pairs(visibility: Visibility, stores_scores: bool) -> int:
    """How many query-key pairs `Tiles` would hold in memory: its masks, or all pairs if SDPA `stores_scores`."""
    positions, _, earliest = visibility
    return sum(
        (stop - start) * (int(positions[start] - earliest[start:stop].min()) + stop - start)
        for start, stop, causal in cut(visibility)
        if stores_scores or not causal
    )
