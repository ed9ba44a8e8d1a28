"""Attention for one new token of each sequence, over a cache that stores shared prefixes once. It has no backward.

A *row* is one sequence that is being generated. Its keys and values are in two places:

    shared   [kv_heads, shared tokens, d]       tokens that several sequences start with, in any order
    own      [rows, kv_heads, capacity, d]      the rest of the row's prompt, and what it has generated

All the rows that see a shared key attend to it in one matmul. Each part gives an output and the log-sum-exp of its
scores, and the parts are merged exactly from those, as in ring attention.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from libs.kernels.op import Op, Random, accumulation_dtype

# Added to the score of a hidden key. It is finite, so a row that sees nothing in one part gives that part no weight.
_HIDDEN = -1e30
# On a CPU, one more call to attention takes about as long as this many (row, key) pairs.
_CALL_COST = 1500


class _Tile(NamedTuple):
    rows: Tensor | None
    """None for all of them."""
    keys: slice


@dataclass
class Layout:
    """Which keys each row sees in one step. Every layer uses the same one. The tensors are int64 and contiguous.

    Sequences are numbered so that those which share a token have consecutive numbers. A row sees the shared token t
    if `first[t] <= sequences[row] < stop[t]`, and its own first `lengths[row]` tokens.
    """

    positions: Tensor
    """[rows] The position of the new token in its sequence."""
    lengths: Tensor
    """[rows] The number of own tokens. The last of them is the new token, so this is at least 1."""
    sequences: Tensor
    """[rows]"""
    first: Tensor
    """[shared tokens]"""
    stop: Tensor
    """[shared tokens] 0 for a place that holds no token."""
    shared_positions: Tensor
    """[shared tokens]"""
    static: bool = True
    """If true, nothing reads a tensor's values on the host and no shape depends on them, as a CUDA graph needs."""
    _biases: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def own_visible(self, capacity: int, window: int | None, chunk: int | None) -> Tensor:
        """[rows, capacity]"""
        back = self.lengths[:, None] - 1 - torch.arange(capacity, device=self.lengths.device)
        return (back >= 0) & _in_reach(self.positions[:, None], back, window, chunk)

    def shared_visible(self, window: int | None, chunk: int | None) -> Tensor:
        """[rows, shared tokens]"""
        sequences, positions = self.sequences[:, None], self.positions[:, None]
        below = (self.first <= sequences) & (sequences < self.stop)
        return below & _in_reach(positions, positions - self.shared_positions, window, chunk)

    @cached_property
    def tiles(self) -> list[_Tile]:
        """The shared tokens, cut into stretches that are each seen by about the same rows."""
        if self.static or not len(self.stop):
            return [_Tile(None, slice(None))] if len(self.stop) else []
        first, stop, sequences = self.first.numpy(), self.stop.numpy(), self.sequences.numpy()
        cuts = np.flatnonzero(np.diff(first) | np.diff(stop)) + 1
        tiles: list[tuple[np.ndarray, int, int]] = []
        for start, end in pairwise([0, *cuts.tolist(), len(stop)]):
            rows = (first[start] <= sequences) & (sequences < stop[start])
            if not rows.any():
                continue
            if tiles:
                before, begin, until = tiles[-1]
                apart = before.sum() * (until - begin) + rows.sum() * (end - start) + _CALL_COST
                if (before | rows).sum() * (end - begin) <= apart:
                    rows, start = rows | tiles.pop()[0], begin
            tiles.append((rows, start, end))
        return [_Tile(None if r.all() else torch.from_numpy(np.flatnonzero(r)), slice(a, b)) for r, a, b in tiles]

    def biases(self, capacity: int, group: int, window: int | None, chunk: int | None) -> list[Any]:
        """The number of own tokens to read, and what to add to the scores of those and of each tile."""
        key = capacity, group, window, chunk
        if key not in self._biases:
            length = capacity if self.static else int(self.lengths.max())
            visible = [self.own_visible(length, window, chunk)[:, None, None]]
            shared = self.shared_visible(window, chunk)
            for rows, keys in self.tiles:
                seen = shared[:, keys] if rows is None else shared[rows, keys]
                visible.append(seen[:, None].expand(-1, group, -1).flatten(0, 1)[None, None])
            biases = (None if not self.static and x.all() else torch.where(x, 0.0, _HIDDEN) for x in visible)
            self._biases[key] = [length, *biases]
        return self._biases[key]


def _in_reach(positions: Tensor, back: Tensor, window: int | None, chunk: int | None) -> Tensor | bool:
    """Whether a query at `positions` may see a key that lies `back` positions before it."""
    near = True if window is None else back < window
    return near if chunk is None else (back <= positions % chunk) & near


def reference(
    q: Tensor,
    own_k: Tensor,
    own_v: Tensor,
    shared_k: Tensor,
    shared_v: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """q: [rows, heads, d] -> [rows, heads, d_v]. The values may have another size than the keys.

    A row sees the last `window` positions, and only those in its own block of `chunk` positions. Scores become
    `softcap * tanh(score / softcap)`. `sinks`: [heads] is one more score in each softmax, with a value of zero.
    """
    k, v = (
        torch.cat([shared.expand(len(q), -1, -1, -1), own], 2).repeat_interleave(q.shape[1] // own.shape[1], 1)
        for shared, own in ((shared_k, own_k), (shared_v, own_v))
    )
    scores = torch.einsum("rhd,rhkd->rhk", q, k) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    visible = torch.cat([layout.shared_visible(window, chunk), layout.own_visible(own_k.shape[2], window, chunk)], 1)
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None].expand(len(q), -1, 1)], 2)
    return torch.einsum("rhk,rhkd->rhd", scores.softmax(2)[..., : k.shape[2]], v)


def pytorch(
    q: Tensor,
    own_k: Tensor,
    own_v: Tensor,
    shared_k: Tensor,
    shared_v: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    # The query heads that share a key head become the rows of one matmul.
    kv_heads, group = own_k.shape[1], q.shape[1] // own_k.shape[1]
    q = q.unflatten(1, (kv_heads, group))
    length, own_bias, *biases = layout.biases(own_k.shape[2], group, window, chunk)
    out, lse = _attend(q, own_k[:, :, :length], own_v[:, :, :length], own_bias, scale, softcap)
    if not biases and sinks is None:
        return out.flatten(1, 2)

    out, lse, q = out.to(lse.dtype).transpose(0, 1), lse.transpose(0, 1), q.transpose(0, 1)  # [kv_heads, rows, ...]
    for (rows, keys), bias in zip(layout.tiles, biases, strict=True):
        queries = (q if rows is None else q.index_select(1, rows)).reshape(1, kv_heads, -1, q.shape[3])
        part, part_lse = _attend(queries, shared_k[None, :, keys], shared_v[None, :, keys], bias, scale, softcap)
        part, part_lse = part[0].unflatten(1, (-1, group)).to(lse.dtype), part_lse[0].unflatten(1, (-1, group))
        if rows is None:
            out, lse = _merge(out, lse, part, part_lse)
        else:
            out[:, rows], lse[:, rows] = _merge(out[:, rows], lse[:, rows], part, part_lse)
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks.view(kv_heads, 1, group))[..., None]
    return out.transpose(0, 1).flatten(1, 2).to(q.dtype)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """q: [batch, kv_heads, queries, d] -> the output, and the scores' log-sum-exp: [batch, kv_heads, queries]"""
    if q.is_cpu and softcap is None and q.shape[3] == v.shape[3]:
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    scores = (q @ k.mT).to(accumulation_dtype(q.dtype)) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return scores.softmax(3).to(v.dtype) @ v, scores.logsumexp(3)


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    return out.lerp(part, torch.sigmoid(part_lse - lse)[..., None]), torch.logaddexp(lse, part_lse)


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
    own = [random(5, kv_heads, 90, width, dtype=dtype) for width in (size, value_size)]
    shared = [random(kv_heads, 144, width, dtype=dtype) for width in (size, value_size)]
    lengths, counts = np.array([1, 90, 17, 70, 33]), [48, 16, 80]
    arrays = (
        lengths - 1 + np.array([128, 80, 0, 128, 80]),
        lengths,
        np.array([2, 0, 7, 1, 5]),
        np.repeat([1, 0, 0], counts),
        np.repeat([3, 0, 6], counts),
        np.concatenate([np.arange(80, 128), np.zeros(16, np.int64), np.arange(80)]),
    )
    layout = Layout(*(torch.from_numpy(array).to(q.device) for array in arrays))  # type: ignore[arg-type]
    options = 60 if windowed else None, 100 if chunked else None, 2.0 if capped else None
    return q, *own, *shared, layout, size**-0.5, *options, random(heads, dtype=dtype) if has_sinks else None


OP = Op("decode_attention", reference, pytorch, triton, example, has_backward=False)
