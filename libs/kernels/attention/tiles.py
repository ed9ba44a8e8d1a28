"""Forest attention from plain SDPA calls, one for each *tile*: a run of consecutive queries.

forest.py explains the terms. Tokens are in depth-first order, so the only earlier tokens that a tile's queries can see
are the ancestors of its first token. A tile's keys are therefore those ancestors and its own tokens, and short
neighbouring branches can share one call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_MASKED_QUERIES = 512
# The cost of gathering one key, and of one SDPA call, measured in query-key pairs of attention.
_KEY_COST = 32
_CALL_COST = 2048


class _Tile(NamedTuple):
    start: int
    stop: int
    causal: bool
    """True if the tile's keys form one unbranched sequence, so that `is_causal` can replace a mask."""


def positions_of(segments: np.ndarray) -> np.ndarray:
    """[tokens]: each token's position in its own sequence, which is its depth in the tree."""
    first_positions = []
    open_segments = [(int(segments[-1, 1]), 0)]  # For each ancestor: its subtree end and its child's position.
    for start, stop, end in segments.tolist():
        while open_segments[-1][0] <= start:
            open_segments.pop()
        first_positions.append(open_segments[-1][1])
        open_segments.append((end, first_positions[-1] + stop - start))
    starts, stops, _ = segments.T
    return np.arange(stops[-1]) + np.repeat(first_positions - starts, stops - starts)


class Tiles:
    """A row cut into tiles, with the keys and the mask of each tile."""

    def __init__(self, segments: np.ndarray, positions: np.ndarray, window: int | None, device: torch.device) -> None:
        subtree_end = np.repeat(segments[:, 2], segments[:, 1] - segments[:, 0])
        self._tiles = list(cut(segments, positions, window))
        self._visible: list[Tensor | None] = []
        keys_of_tiles = []
        for start, stop, causal in self._tiles:
            keys_of_tiles.append(keys := keys_of(start, stop, positions, subtree_end, window))
            visible = None if causal else visible_to(np.arange(start, stop), keys, positions, subtree_end, window)
            self._visible.append(None if visible is None else send(visible, device))
        self._key_counts = [len(keys) for keys in keys_of_tiles]
        gathers = sum(self._key_counts) > len(positions)
        self._keys = send(np.concatenate(keys_of_tiles), device) if gathers else None
        self._masks: dict[torch.dtype, list[Tensor | None]] = {}

    def __len__(self) -> int:
        return len(self._tiles)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, dropout: float) -> Tensor:
        # Gather once and split. If each tile took a slice, backward would allocate a row of zeros for each.
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        if q.device.type != "cpu":  # Only the CPU's flash kernel takes both a mask and grouped heads.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        queries = q.split([tile.stop - tile.start for tile in self._tiles])
        keys, values = k.split(self._key_counts), v.split(self._key_counts)
        outputs = []
        for query, key, value, mask in zip(queries, keys, values, self._masks_in(q.dtype), strict=True):
            # is_causal aligns the first query with the first key, so add a dummy query for each ancestor.
            idle = len(key) - len(query) if mask is None else 0
            if idle:
                query = F.pad(query, (0, 0, 0, 0, idle, 0))
            query, key, value = (x[None].transpose(1, 2) for x in (query, key, value))  # [1, heads, tokens, d]
            output = F.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                dropout_p=dropout,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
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


def cut(segments: np.ndarray, positions: np.ndarray, window: int | None) -> Iterator[_Tile]:
    """Cuts a row into tiles. Neighbouring segments share a tile if that is cheaper, and long masked runs are split."""

    def cost(start: int, stop: int) -> int:
        ancestors = int(positions[start]) if window is None else min(int(positions[start]), window)
        return (stop - start + _KEY_COST) * (ancestors + stop - start) + _CALL_COST

    runs: list[_Tile] = []
    for start, stop, _ in segments.tolist():
        first = runs[-1].start if runs else start
        joinable = runs and stop - first <= _MAX_MASKED_QUERIES
        if joinable and cost(first, stop) <= cost(first, start) + cost(start, stop):
            runs[-1] = _Tile(first, stop, causal=False)
            continue
        in_window = window is None or positions[stop - 1] < window
        long_with_few_ancestors = stop - start > max(_MAX_MASKED_QUERIES, positions[start])
        causal = in_window and (positions[start] == 0 or long_with_few_ancestors)
        runs.append(_Tile(start, stop, bool(causal)))
    for start, stop, causal in runs:
        size = stop - start if causal else _MAX_MASKED_QUERIES
        yield from (_Tile(at, min(at + size, stop), causal) for at in range(start, stop, size))


def keys_of(start: int, stop: int, positions: np.ndarray, subtree_end: np.ndarray, window: int | None) -> np.ndarray:
    """The indices of the keys that any query from `start` to `stop` sees: the ancestors, then the tile itself."""
    needed = subtree_end[:stop] > start
    if window is not None:
        needed &= positions[:stop] > positions[start:stop].min() - window
    return np.flatnonzero(needed)


def visible_to(
    queries: np.ndarray, keys: np.ndarray, positions: np.ndarray, subtree_end: np.ndarray, window: int | None
) -> np.ndarray:
    """[queries, keys]: whether each query may attend to each key."""
    queries = queries[:, None]
    visible = (keys <= queries) & (queries < subtree_end[keys])
    return visible if window is None else visible & (positions[queries] - window < positions[keys])


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
