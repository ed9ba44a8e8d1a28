"""Forest attention for examples of up to about a thousand tokens on a CPU, from plain fp32 matmuls.

torch's CPU flash attention skips masked keys only in groups of 512. So on a few hundred tokens it computes the whole
square of scores, and computes it again in backward. Here each tile (see tiles.py) is cut into blocks of queries, and a
block computes scores only up to its own last key.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from libs.kernels.attention.tiles import cut
from libs.kernels.attention.visibility import Visibility
from libs.kernels.op import accumulation_dtype

_BLOCK_QUERIES = 128
# A block with up to this many keys saves its probabilities for backward. A larger one computes them again, since they
# would take more memory than the rest of the layer.
_MOST_SAVED_KEYS = 256


class _Block(NamedTuple):
    queries: slice
    keys: slice
    """A slice of the gathered keys. Every block of a tile starts at that tile's first key."""
    widest: bool
    """True for a tile's last block, which uses all of the tile's keys."""
    mask: Tensor
    """[queries, 1, keys], 0 or -inf. It covers only the last keys, because every query sees the earlier ones."""


class Blocks:
    """A row's tiles, cut into blocks of queries."""

    def __init__(self, visibility: Visibility) -> None:
        self._blocks: list[_Block] = []
        tiles = [tile[:2] for tile in cut(visibility)]
        keys_of_tiles, first = list(visibility.keys_of(tiles)), 0
        for (start, stop), keys in zip(tiles, keys_of_tiles, strict=True):
            for queries in reversed(np.array_split(np.arange(start, stop), -(-(stop - start) // _BLOCK_QUERIES))):
                begin, end = int(queries[0]), int(queries[-1]) + 1
                count = len(keys) - (stop - end)
                hidden = ~visibility.sees(queries[:, None], keys[:count])
                hidden = hidden[:, None, int(np.append(hidden[:, :-1].any(0), True).argmax()) :]
                mask = torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0)))
                self._blocks.append(_Block(slice(begin, end), slice(first, first + count), end == stop, mask))
            first += len(keys)
        self._keys = torch.from_numpy(np.concatenate(keys_of_tiles)) if first > len(visibility.positions) else None

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        dtype = q.dtype
        q, k, v = (x.to(accumulation_dtype(dtype)) for x in (q, k, v))  # In 16 bits, the scores would be rounded.
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        sinks = None if sinks is None else sinks.to(q.dtype)
        keep = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
        return _BlockAttention.apply(q, k, v, sinks, scale, softcap, self._blocks, keep).to(dtype)


class _BlockAttention(torch.autograd.Function):
    """The query heads that share a key head go through one matmul, as rows of [kv_heads, tokens * group, d]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float | None,
        blocks: list[_Block],
        keep: bool,
    ) -> Tensor:
        kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
        out = q.new_empty(*q.shape[:2], v.shape[2])
        grouped_out, q = _grouped(out, kv_heads), _grouped(q, kv_heads)
        q = torch.mul(q, scale, out=q.new_empty(q.shape))
        values, saved = v.transpose(0, 1), list[Any]()
        for block in blocks:
            probabilities = _probabilities(q, k, block, softcap, sinks)
            attended = torch.bmm(probabilities, values[:, block.keys])
            grouped_out[:, block.queries] = attended.view(kv_heads, len(block.mask), group, -1)
            saved.append(probabilities if keep and probabilities.shape[2] <= _MOST_SAVED_KEYS else None)
        ctx.save_for_backward(q, k, v, sinks, *saved)
        ctx.scale, ctx.softcap, ctx.blocks = scale, softcap, blocks
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *saved = ctx.saved_tensors
        kv_heads, group = k.shape[1], dout.shape[1] // k.shape[1]
        dq, dk, dv = q.new_empty(*dout.shape[:2], k.shape[2]), k.new_empty(k.shape), v.new_empty(v.shape)
        grouped_dq, dout = _grouped(dq, kv_heads), _grouped(dout, kv_heads).contiguous()
        keys, values, dkeys, dvalues = k.transpose(0, 1), v.permute(1, 2, 0), dk.transpose(0, 1), dv.transpose(0, 1)
        dsinks = q.new_zeros(kv_heads, group) if ctx.needs_input_grad[3] else None
        for block, probabilities in zip(ctx.blocks, saved, strict=True):
            queries, seen, widest, mask = block
            if probabilities is None:
                probabilities = _probabilities(q, k, block, ctx.softcap, sinks)
            store = Tensor.copy_ if widest else Tensor.add_  # A tile's widest block comes first.
            rows, grad = q[:, queries].flatten(1, 2), dout[:, queries].flatten(1, 2)
            store(dvalues[:, seen], torch.bmm(probabilities.mT, grad))
            dscores = torch.bmm(grad, values[:, :, seen])
            torch._softmax_backward_data(dscores, probabilities, 2, q.dtype, grad_input=dscores)
            if dsinks is not None:  # The gradients of a softmax's inputs sum to 0.
                dsinks -= dscores.view(kv_heads, len(mask), group, -1).sum((1, 3))
            if ctx.softcap is not None:
                tanh = torch.bmm(rows, keys[:, seen].mT).div_(ctx.softcap).tanh_()
                dscores.addcmul_(dscores, tanh.square_(), value=-1)
            store(dkeys[:, seen], torch.bmm(dscores.mT, rows))
            unscaled = torch.bmm(dscores, keys[:, seen]).view(kv_heads, len(mask), group, -1)
            torch.mul(unscaled, ctx.scale, out=grouped_dq[:, queries])
        return dq, dk, dv, None if dsinks is None else dsinks.flatten(), None, None, None, None


def _probabilities(q: Tensor, k: Tensor, block: _Block, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """q: [kv_heads, tokens, group, d], scaled; k: [keys, kv_heads, d] -> [kv_heads, queries * group, block's keys]"""
    queries, seen, _, mask = block
    scores = torch.bmm(q[:, queries].flatten(1, 2), k.permute(1, 2, 0)[:, :, seen])
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    by_head = scores.unflatten(1, (len(mask), -1))
    by_head[..., -mask.shape[2] :].add_(mask)
    highest = None if sinks is None else by_head.amax(3, keepdim=True)
    torch.softmax(scores, 2, out=scores)
    if sinks is not None and highest is not None:
        # The keys keep their share of a softmax that also has the sink in it.
        log_sum = highest - by_head.amax(3, keepdim=True).log_()
        by_head.mul_(torch.sigmoid(log_sum - sinks.view(len(q), 1, -1, 1)))
    return scores


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, d] -> a view [kv_heads, tokens, group, d]"""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)
