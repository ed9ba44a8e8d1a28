"""Where a pass's tokens lie in the cache, and which of them each row sees. op.py explains the terms."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A prefill's rows are taken this many at a time, each tile with only the keys that it sees.
_CPU_TILE, _GPU_TILE = 64, 256

Options = tuple[float, int | None, int | None, float | None, Tensor | None]
"""A layer's scale, window, chunk, softcap and sinks, as `ForestAttention` describes them."""


class _Tile(NamedTuple):
    rows: slice
    shared: Tensor | slice
    """The slots of the shared tokens that these rows see."""
    bias: Tensor
    """[rows, shared + own tokens] 0 where the row sees the token, and otherwise -inf."""


class _Sparse(NamedTuple):
    """The pairs of a query head and an own token that it sees."""

    pattern: Tensor
    """[kv_heads * rows * group, kv_heads * slots], in CSR."""
    columns: Tensor
    starts: Tensor
    places: Tensor
    """Where each pair is among all the scores."""


@dataclass
class Layout:
    """Which keys each row sees in one pass. Every layer uses the same one. The tensors are int64 and contiguous.

    Sequences are numbered so that those which share a token have consecutive numbers. A row sees a shared token if
    `first <= sequences[row] < stop` and the token is not after it. Either every row is the last of its own tokens,
    or no row has any.
    """

    positions: Tensor
    """[rows] The position of the new token in its sequence."""
    slots: Tensor
    """[rows] Where its key and value go."""
    sequences: Tensor
    """[rows]"""
    lengths: Tensor
    """[rows] The number of own tokens."""
    own: Tensor
    """[rows, width] Their slots, in order."""
    shared: Tensor
    """[4, tokens] Each shared token's slot, position, first and stop. Padding is all zeros."""
    static: bool = True
    """If true, nothing reads a tensor's values on the host and no shape depends on them, as a CUDA graph needs."""
    _plans: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def own_visible(self, window: int | None, chunk: int | None) -> Tensor:
        """[rows, width]"""
        back = self.lengths[:, None] - 1 - torch.arange(self.own.shape[1], device=self.own.device)
        return _in_reach(self.positions[:, None], back, window, chunk)

    def shared_visible(self, rows: slice, shared: Tensor, window: int | None, chunk: int | None) -> Tensor:
        """[rows, tokens], for some columns of `self.shared`."""
        sequences, positions = self.sequences[rows, None], self.positions[rows, None]
        below = (shared[2] <= sequences) & (sequences < shared[3])
        return below & _in_reach(positions, positions - shared[1], window, chunk)

    def tiles(self, window: int | None, chunk: int | None) -> list[_Tile]:
        if (window, chunk) not in self._plans:
            size = len(self.own) if self.own.shape[1] else _CPU_TILE if self.own.is_cpu else _GPU_TILE
            starts = range(0, len(self.own), size)
            self._plans[window, chunk] = [self._tile(slice(at, at + size), window, chunk) for at in starts]
        return self._plans[window, chunk]

    def _tile(self, rows: slice, window: int | None, chunk: int | None) -> _Tile:
        shared, sequences = self.shared, self.sequences[rows]
        if not self.static and len(sequences) < len(self.sequences):
            below = (shared[2] <= sequences.max()) & (sequences.min() < shared[3])
            shared = shared[:, below & (shared[1] <= self.positions[rows].max())]
        visible = self.shared_visible(rows, shared, window, chunk)
        slots: Any = shared[0]
        if not self.static:
            slots, visible = slots[seen := visible.any(0)], visible[:, seen]
            if len(slots) and (slots.diff() == 1).all():  # They need no copy.
                slots = slice(int(slots[0]), int(slots[-1]) + 1)
        if self.own.shape[1]:
            visible = torch.cat([visible, self.own_visible(window, chunk)], 1)
        return _Tile(rows, slots, torch.where(visible, 0.0, -torch.inf))

    def sparse(self, window: int | None, chunk: int | None, scores: Tensor, before: int, slots: int) -> _Sparse:
        """For `scores`: [kv_heads, rows, group, keys], in which `before` keys precede the own ones."""
        if (key := (window, chunk, scores.shape)) not in self._plans:
            (kv_heads, rows, group, keys), own = scores.shape, self.own.numpy()
            row, repeat, column = np.nonzero(self.own_visible(window, chunk)[:, None].expand(-1, group, -1).numpy())
            query, heads = row * group + repeat, np.arange(kv_heads)[:, None]
            columns = torch.from_numpy(heads * slots + own[row, column]).flatten()
            places = torch.from_numpy(heads * (rows * group * keys) + (query * keys + before + column)).flatten()
            starts = torch.from_numpy(np.append(0, np.tile(np.bincount(query), kv_heads).cumsum()))
            values, size = scores.new_zeros(len(columns)), (len(starts) - 1, kv_heads * slots)
            with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta.
                pattern = torch.sparse_csr_tensor(starts, columns, values, size, check_invariants=False)
            self._plans[key] = _Sparse(pattern, columns, starts[:-1], places)
        return self._plans[key]


def _in_reach(positions: Tensor, back: Tensor, window: int | None, chunk: int | None) -> Tensor:
    """Whether a query at `positions` may see a key that lies `back` positions before it."""
    near = back >= 0 if window is None else (back >= 0) & (back < window)
    return near if chunk is None else (back <= positions % chunk) & near


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> None:
    keys.index_copy_(1, layout.slots, k.transpose(0, 1))
    values.index_copy_(1, layout.slots, v.transpose(0, 1))
