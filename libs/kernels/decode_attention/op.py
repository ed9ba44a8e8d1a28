"""Attention for new tokens, over a cache that stores shared prefixes once. It has no backward.

The cache is one pool, [kv_heads, slots, d], and a token may lie in any slot. A *row* is one new token. The operation
stores each row's key and value, and then lets the row attend to two kinds of tokens:

    shared   one list for all rows. Many rows see each of these tokens, so they are read once, in a matmul
    own      a list for each row

In a decode step, the shared tokens are the prefixes that sequences have in common. In a prefill, all tokens are shared.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.decode_attention.layout import Layout, Options, store
from libs.kernels.matmul import uses_onednn
from libs.kernels.op import Op, Random, accumulation_dtype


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
