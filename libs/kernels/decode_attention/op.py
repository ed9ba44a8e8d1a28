"""Attention for new tokens, over a cache that stores shared prefixes once. It has no backward.

The cache is one pool, [kv_heads, slots, d], and a token may lie in any slot. A *row* is one new token. The operation
stores each row's key and value, and then lets the row attend to two kinds of tokens:

    shared   one list for all rows. Many rows see each of these tokens, so they are read once, in a matmul
    own      a list for each row

In a decode step, the shared tokens are the prefixes that sequences have in common. In a prefill, all tokens are shared.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.matmul import uses_onednn
from libs.kernels.op import Op, Random, accumulation_dtype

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


def reference(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, layout: Layout, *options: *Options
) -> Tensor:
    """q: [rows, heads, d]; k, v: [rows, kv_heads, d] -> [rows, heads, d_v]. `keys` and `values` are the cache."""
    scale, window, chunk, softcap, sinks = options
    store(k, v, keys, values, layout)
    slots = torch.cat([layout.shared[0].expand(len(q), -1), layout.own], 1)
    k, v = (x[:, slots].repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
    scores = _capped(torch.einsum("rhd,hrkd->rhk", q, k) * scale, softcap)
    visible = layout.shared_visible(slice(None), layout.shared, window, chunk), layout.own_visible(window, chunk)
    scores = scores.masked_fill(~torch.cat(visible, 1)[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None].expand(len(q), -1, 1)], 2)
    return torch.einsum("rhk,hrkd->rhd", scores.softmax(2)[..., : k.shape[2]], v)


def pytorch(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, layout: Layout, *options: *Options
) -> Tensor:
    """On a CPU this is fastest in fp32, where sparse operations read the own tokens from their slots with no copy."""
    scale, window, chunk, softcap, sinks = options
    store(k, v, keys, values, layout)
    plain = q.is_cpu and softcap is None and sinks is None and q.shape[2] == v.shape[2] and not layout.own.shape[1]
    plain &= not uses_onednn(q)  # Flash attention makes many small matmuls, and each call to oneDNN has a fixed cost.
    outputs = []
    for rows, slots, bias in layout.tiles(window, chunk):
        k, v = (x[:, slots] if isinstance(slots, slice) else x.index_select(1, slots) for x in (keys, values))
        if plain:
            flash = torch._scaled_dot_product_flash_attention_for_cpu
            out = flash(q[None, rows].transpose(1, 2), k[None], v[None], attn_mask=bias, scale=scale)[0]
            outputs.append(out[0].transpose(0, 1))
        else:
            with torch.autocast(q.device.type, enabled=False):  # In 16 bits, a large score would lose its fraction.
                outputs.append(_attend(q[rows], k, v, keys, values, layout, bias, options))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, layout: Layout, bias: Tensor, options: Options
) -> Tensor:
    """One softmax over the shared tokens `k` and `v`, the own tokens and the sinks."""
    scale, window, chunk, softcap, sinks = options
    (kv_heads, count, size), wide, stop = k.shape, accumulation_dtype(q.dtype), bias.shape[1]
    # The query heads that share a key head become the rows of one matmul: [kv_heads, rows, group, d].
    q = (q.to(wide) * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()
    scores = _capped(torch.bmm(q.flatten(1, 2), k.to(wide).mT), softcap).unflatten(1, q.shape[1:3])
    if count == stop and sinks is None:
        scores += bias[:, None]
    else:
        shared, scores = scores, q.new_empty(*q.shape[:3], stop + (sinks is not None))
        torch.add(shared, bias[:, None, :count], out=scores[..., :count])
        scores[..., count:stop] = bias[:, None, count:]
    if sinks is not None:
        scores[..., stop] = sinks.view(kv_heads, 1, -1)
    sparse = None
    if count < stop and q.is_cpu and keys.dtype == wide and not layout.static:
        sparse = layout.sparse(window, chunk, scores, count, keys.shape[1])
        torch.sparse.sampled_addmm(sparse.pattern, q.view(-1, size), keys.view(-1, size).T, beta=0, out=sparse.pattern)
        scores.put_(sparse.places, _capped(sparse.pattern.values(), softcap))
    elif count < stop:
        slots = layout.own * (bias[:, count:] == 0)  # A slot that has not been written may hold NaN. Slot 0 does not.
        scores[..., count:stop].add_(_capped(q @ keys[:, slots].to(wide).mT, softcap))

    weights = scores.softmax(3).to(v.dtype)
    out = torch.bmm(weights.flatten(1, 2)[..., :count], v).unflatten(1, q.shape[1:3])
    if sparse is not None:
        weights, table = weights.take(sparse.places), values.flatten(0, 1)
        own = F.embedding_bag(sparse.columns, table, sparse.starts, mode="sum", per_sample_weights=weights)
        out += own.view_as(out)
    elif count < stop:
        out += weights[..., count:stop] @ values[:, slots]
    return out.transpose(0, 1).flatten(1, 2)


def _capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def triton(*args: Any) -> Tensor:
    from libs.kernels.decode_attention.kernel import decode_attention

    return decode_attention(*args)


def example(
    random: Random,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    size: int,
    value_size: int,
    windowed: bool,
    chunked: bool,
    capped: bool,
    has_sinks: bool,
) -> tuple[Any, ...]:
    """Five rows. Sequences 0 to 5 share 80 tokens, 1 and 2 share 48 more, and sequence 7 shares nothing."""
    q = random(5, heads, size, dtype=dtype)
    new = [random(5, kv_heads, width, dtype=dtype) for width in (size, value_size)]
    cache = [random(kv_heads, 608, width, dtype=dtype) for width in (size, value_size)]
    slots, lengths, counts = np.random.default_rng(0).permutation(607) + 1, np.array([1, 90, 17, 70, 33]), [48, 16, 80]
    own, positions = slots[:450].reshape(5, 90), np.concatenate([np.arange(80, 128), np.zeros(16, int), np.arange(80)])
    arrays = (
        lengths - 1 + np.array([128, 80, 0, 128, 80]),
        own[np.arange(5), lengths - 1],
        np.array([2, 0, 7, 1, 5]),
        lengths,
        own,
        np.stack([slots[450:594], positions, np.repeat([1, 0, 0], counts), np.repeat([3, 0, 6], counts)]),
    )
    layout = Layout(*(torch.from_numpy(array).to(q.device) for array in arrays), static=not q.is_cpu)  # type: ignore[arg-type, misc]
    options = 60 if windowed else None, 100 if chunked else None, 2.0 if capped else None
    return q, *new, *cache, layout, size**-0.5, *options, random(heads, dtype=dtype) if has_sinks else None


OP = Op("decode_attention", reference, pytorch, triton, example, has_backward=False)
