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
from torch.nn.utils.rnn import pad_sequence

from libs.kernels.op import Op, Random, accumulation_dtype

# Added to the score of a hidden key. It is finite, so a row that sees nothing in one part gives that part no weight.
_HIDDEN = -1e30
# On a CPU, one more level takes about as long as this many (row, key) pairs.
_CALL_COST = 4000
# And one more band of rows takes about as long as reading this many own tokens.
_BAND_COST = 200


class _Level(NamedTuple):
    """Sets of shared tokens that no row sees two of, padded to one size, so that a batched matmul serves them all."""

    rows: Tensor
    """[sets, rows] The rows that see each set."""
    keys: Tensor
    """[sets, tokens] Padded with -1."""
    places: Tensor
    """[rows] Where each row is in `rows.flatten()`. -1 for a row that sees none of the sets."""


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
    _plans: dict[tuple[Any, ...], Any] = field(default_factory=dict)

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
    def levels(self) -> list[_Level]:
        """The shared tokens, grouped by the rows that see them. This reads the tensors on the host."""
        first, stop, sequences = (x.numpy(force=True) for x in (self.first, self.stop, self.sequences))
        ranges = first << 32 | stop
        sets = [
            (
                np.flatnonzero((each >> 32 <= sequences) & (sequences < each & 0xFFFFFFFF)),
                np.flatnonzero(ranges == each),
            )
            for each in np.unique(ranges)
        ]
        levels: list[tuple[list[Any], set[int]]] = []
        for rows, keys in sorted((x for x in sets if len(x[0])), key=lambda x: -_pairs([x])):
            for members, taken in levels:
                added = _pairs([*members, (rows, keys)]) - _pairs(members)
                if taken.isdisjoint(rows) and added <= len(rows) * len(keys) + _CALL_COST:
                    break
            else:
                levels.append((members := [], taken := set()))
            members.append((rows, keys))
            taken.update(rows)
        return [self._level(members) for members, _ in levels]

    def _level(self, sets: list[tuple[np.ndarray, np.ndarray]]) -> _Level:
        rows, keys = (
            pad_sequence([torch.from_numpy(x) for x in arrays], True, -1).to(self.stop.device)
            for arrays in zip(*sets, strict=True)
        )
        places = rows.new_full((len(self.sequences) + 1,), -1)  # The padding lands in the last one.
        places[rows.flatten()] = torch.arange(rows.numel(), device=rows.device)
        return _Level(rows.clamp(min=0), keys, places[:-1])

    def plan(self, capacity: int, group: int, window: int | None, chunk: int | None) -> tuple[Any, ...]:
        """For each band of rows, its own tokens and their scores' bias. And what `pytorch` needs of each level."""
        if (key := (capacity, group, window, chunk)) in self._plans:
            return self._plans[key]

        def bias(visible: Tensor) -> Tensor | None:
            return None if not self.static and visible.all() else torch.where(visible, 0.0, _HIDDEN)

        own = self.own_visible(capacity, window, chunk)[:, None, None]
        bands: list[tuple[Any, ...]] = [((slice(None),), bias(own))] if self.static else []
        for band, length in () if self.static else _bands(self.lengths.tolist()):
            bands.append(((band, slice(None), slice(length)), bias(own[band, ..., :length])))
        parts: list[tuple[Any, ...]] = []
        if len(self.stop):
            visible = self.shared_visible(window, chunk)
            if self.static:
                parts.append(
                    (None, None, None, None, bias(visible[:, None].expand(-1, group, -1).flatten(0, 1)[None, None]))
                )
            for rows, keys, places in () if self.static else self.levels:
                seen = visible[rows[:, :, None], keys[:, None]] & (keys[:, None] >= 0)
                absent = bias(places[:, None] >= 0)
                seen = seen.repeat_interleave(group, 1)[None]
                parts.append((rows, keys.clamp(min=0).flatten(), places.clamp(min=0), absent, bias(seen)))
        self._plans[key] = bands, parts
        return self._plans[key]


def _bands(lengths: list[int]) -> list[tuple[slice, int]]:
    """Stretches of rows, and the own tokens that each reads. If the longest rows come first, little is padding."""
    # A CPU is fastest on whole vectors of 16 scores.
    longest = -(-np.maximum.accumulate(lengths[::-1])[::-1] // 16) * 16
    starts = [0]
    for row, length in enumerate(longest):
        if (longest[starts[-1]] - length) * (len(lengths) - row) >= _BAND_COST:
            starts.append(row)
    return [(slice(start, stop), int(longest[start])) for start, stop in pairwise([*starts, len(lengths)])]


def _pairs(sets: list[tuple[np.ndarray, np.ndarray]]) -> int:
    """The (row, key) pairs that a level of these sets computes, padding included."""
    return len(sets) * max(len(rows) for rows, _ in sets) * max(len(keys) for _, keys in sets)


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
    bands, parts = layout.plan(own_k.shape[2], group, window, chunk)
    results = [_attend(q[own[0]], own_k[own], own_v[own], bias, scale, softcap) for own, bias in bands]
    out, lse = results[0] if len(results) == 1 else (torch.cat(each) for each in zip(*results, strict=True))
    if not parts and sinks is None:
        return out.flatten(1, 2)

    out, lse, q = out.to(lse.dtype).transpose(0, 1), lse.transpose(0, 1), q.transpose(0, 1)  # [kv_heads, rows, ...]
    for rows, keys, places, absent, bias in parts:
        inputs = [q, shared_k, shared_v]
        if rows is not None:
            inputs = [x.index_select(1, index) for x, index in zip(inputs, (rows.flatten(), keys, keys), strict=True)]
        sets = 1 if rows is None else len(rows)
        queries, k, v = (x.reshape(kv_heads, sets, -1, x.shape[-1]) for x in inputs)
        part, part_lse = _attend(queries, k, v, bias, scale, softcap)
        part, part_lse = part.reshape(kv_heads, -1, group, v.shape[3]), part_lse.reshape(kv_heads, -1, group)
        if places is not None:
            part, part_lse = part.index_select(1, places), part_lse.index_select(1, places)
        part_lse = part_lse if absent is None else part_lse + absent
        out = out.lerp(part.to(lse.dtype), torch.sigmoid(part_lse - lse)[..., None])
        lse = torch.logaddexp(lse, part_lse)
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks.view(kv_heads, 1, group))[..., None]
    return out.transpose(0, 1).flatten(1, 2).to(q.dtype)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """q: [a, b, queries, d]; k, v: [a, b, keys, d] -> the output, and the scores' log-sum-exp: [a, b, queries]"""
    if q.is_cpu and softcap is None and q.shape[3] == v.shape[3]:
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    wide = accumulation_dtype(q.dtype)
    with torch.autocast(q.device.type, enabled=False):  # In 16 bits, a large score would lose its fraction.
        scores = (q.to(wide) * scale) @ k.to(wide).mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return scores.softmax(3).to(v.dtype) @ v, scores.logsumexp(3)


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
