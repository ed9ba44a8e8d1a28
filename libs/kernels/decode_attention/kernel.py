"""Decode attention over a shared-prefix cache in Triton. op.py describes the cache and the arguments.

A decode step has few queries, so the keys are split among programs to fill the GPU, as in Flash-Decoding. Each program
writes a *part*: the output over its keys, and their log-sum-exp. There are three launches:

1. Shared keys. A program takes many rows, so it reads a shared key once for all of them.
2. Own keys. A program takes the query heads of one row that use the same key head.
3. The parts are merged, with the sinks.

The grids depend only on shapes, and lengths are read on the device, so a CUDA graph can replay the launches.
"""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import launch, multiprocessors, power_of_two
from libs.kernels.tanh import tanh

# The most parts for each of the two kinds of keys.
_MOST_PARTS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 4
# The most bytes in a tile of queries, keys or values. Two stages of keys and values then fit any GPU's shared memory.
_TILE_BYTES = 8192

_LOWEST = tl.constexpr(-1e30)  # finite, since a part may see no key


@triton.jit
def _load_rows(pointers, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """[len(pointers), PADDED], with zeros past SIZE and in the rows that are not live."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(pointers[:, None] + column, live[:, None] & (column < SIZE), 0.0)


@triton.jit
def _dot(a, b, WIDEN: tl.constexpr):
    if WIDEN:  # The interpreter has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _reach(position, window, chunk):
    """How many positions back a query sees."""
    reach = position
    if chunk is not None:
        reach = position % chunk
    if window is not None:
        reach = tl.minimum(reach, window - 1)
    return reach


@triton.jit
def _add_keys(out, highest, total, q, k, v, visible, scale, softcap, WIDEN: tl.constexpr):
    """One step of the online softmax. `out` and `total` are sums of exp(score - highest), with and without values."""
    scores = _dot(q, tl.trans(k), WIDEN) * scale
    if softcap is not None:
        scores = softcap * tanh(scores * (1 / softcap))
    scores = tl.where(visible, scores, float("-inf"))
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
    return out * decay[:, None] + _dot(weights.to(v.dtype), v, WIDEN), raised, total * decay + tl.sum(weights, 1)


@triton.jit
def _store_part(parts_ptr, lse_ptr, index, live, out, highest, total, PADDED: tl.constexpr):
    pointers = parts_ptr + index[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
    tl.store(pointers, out / tl.maximum(total, 1.0)[:, None], live[:, None])  # total is 0, or at least 1
    tl.store(lse_ptr + index, highest + tl.log(total), live)


@triton.jit(do_not_specialize=["rows", "tokens", "parts", "window", "chunk"])
def _shared_kernel(
    q_ptr, k_ptr, v_ptr, parts_ptr, lse_ptr, positions_ptr, sequences_ptr, first_ptr, stop_ptr, key_positions_ptr,
    q_strides, k_strides, v_strides, rows, tokens, parts, scale, window, chunk, softcap,
    GROUP: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr, PADDED: tl.constexpr, PADDED_V: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    query, kv_head, part = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1), tl.program_id(2)
    row, head = (query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    live = row < rows
    q = _load_rows(q_ptr + row * q_strides[0] + head * q_strides[1], live, D, PADDED)
    sequence = tl.load(sequences_ptr + row, live, -1).to(tl.int32)[:, None]
    position = tl.load(positions_ptr + row, live, 0).to(tl.int32)[:, None]
    earliest = position - _reach(position, window, chunk)
    k_ptr, v_ptr = k_ptr + kv_head.to(tl.int64) * k_strides[0], v_ptr + kv_head.to(tl.int64) * v_strides[0]

    out = tl.zeros((QUERIES, PADDED_V), tl.float32)
    highest, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    # The parts take turns, because the keys that these rows see usually lie together.
    for start in range(part * KEYS, tokens, tl.num_programs(2) * KEYS):
        key = (start + tl.arange(0, KEYS)).to(tl.int64)
        stored = key < tokens
        first, stop = tl.load(first_ptr + key, stored, 0), tl.load(stop_ptr + key, stored, 0)
        visible = (first.to(tl.int32)[None, :] <= sequence) & (sequence < stop.to(tl.int32)[None, :])
        if window is not None or chunk is not None:
            visible &= earliest <= tl.load(key_positions_ptr + key, stored, 0).to(tl.int32)[None, :]
        if tl.max(visible.to(tl.int32)) > 0:
            k = _load_rows(k_ptr + key * k_strides[1], stored, D, PADDED)
            v = _load_rows(v_ptr + key * v_strides[1], stored, D_V, PADDED_V)
            out, highest, total = _add_keys(out, highest, total, q, k, v, visible, scale, softcap, WIDEN)
    index = (row * tl.num_programs(1) * GROUP + head) * parts + parts - 1 - part  # The own keys' parts come first.
    _store_part(parts_ptr, lse_ptr, index, live, out, highest, total, PADDED_V)


@triton.jit(do_not_specialize=["parts", "window", "chunk"])
def _own_kernel(
    q_ptr, k_ptr, v_ptr, parts_ptr, lse_ptr, positions_ptr, lengths_ptr,
    q_strides, k_strides, v_strides, parts, scale, window, chunk, softcap,
    GROUP: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr, PADDED: tl.constexpr, PADDED_V: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    row, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    head, live = kv_head * GROUP + tl.arange(0, QUERIES), tl.arange(0, QUERIES) < GROUP
    q = _load_rows(q_ptr + row * q_strides[0] + head * q_strides[1], live, D, PADDED)
    length, position = tl.load(lengths_ptr + row).to(tl.int32), tl.load(positions_ptr + row).to(tl.int32)
    oldest = tl.maximum(length - 1 - _reach(position, window, chunk), 0)
    k_ptr += row * k_strides[0] + kv_head * k_strides[1]
    v_ptr += row * v_strides[0] + kv_head * v_strides[1]

    out = tl.zeros((QUERIES, PADDED_V), tl.float32)
    highest, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(oldest + part * KEYS, length, tl.num_programs(2) * KEYS):
        key = (start + tl.arange(0, KEYS)).to(tl.int64)
        stored = key < length
        k = _load_rows(k_ptr + key * k_strides[2], stored, D, PADDED)
        v = _load_rows(v_ptr + key * v_strides[2], stored, D_V, PADDED_V)
        out, highest, total = _add_keys(out, highest, total, q, k, v, stored[None, :], scale, softcap, WIDEN)
    index = (row * tl.num_programs(1) * GROUP + head) * parts + part
    _store_part(parts_ptr, lse_ptr, index, live, out, highest, total, PADDED_V)


@triton.jit(do_not_specialize=["parts"])
def _merge_kernel(
    parts_ptr, lse_ptr, sinks_ptr, out_ptr, parts, D_V: tl.constexpr, PADDED_V: tl.constexpr, PARTS: tl.constexpr
):
    head = tl.program_id(1)
    query = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    index, live = query * parts + tl.arange(0, PARTS), tl.arange(0, PARTS) < parts
    lse = tl.load(lse_ptr + index, live, float("-inf"))
    highest = tl.max(lse, 0)  # finite, since a row always sees its new token
    weights = tl.exp(lse - highest)
    total = tl.sum(weights, 0)
    if sinks_ptr is not None:
        total += tl.exp(tl.load(sinks_ptr + head).to(tl.float32) - highest)
    out = tl.sum(_load_rows(parts_ptr + index * PADDED_V, live, D_V, PADDED_V) * weights[:, None], 0) / total
    column = tl.arange(0, PADDED_V)
    tl.store(out_ptr + query * D_V + column, out, column < D_V)


def decode_attention(
    q: Tensor,
    own_k: Tensor,
    own_v: Tensor,
    shared_k: Tensor,
    shared_v: Tensor,
    layout: Any,  # op.py's Layout
    scale: float,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """q: [rows, heads, d] -> [rows, heads, d_v]. The last stride of q, the keys and the values must be 1."""
    (rows, heads, size), (_, kv_heads, capacity, value_size), tokens = q.shape, own_v.shape, shared_k.shape[1]
    group, padded, padded_v = heads // kv_heads, max(16, power_of_two(size)), max(16, power_of_two(value_size))
    tile = max(16, min(64, _TILE_BYTES // (max(padded, padded_v) * q.element_size())))  # tl.dot needs 16
    query_tiles = -(-rows * group // tile)

    def parts_for(programs: int, keys: int) -> int:
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(q) // max(programs * kv_heads, 1)
        return min(max(wanted, 1), _MOST_PARTS, -(-keys // tile))

    shared_parts, own_parts = parts_for(query_tiles, tokens), parts_for(rows, capacity)
    parts = shared_parts + own_parts
    outputs = q.new_empty(rows, heads, parts, padded_v, dtype=torch.float32)
    lse, out = q.new_empty(rows, heads, parts, dtype=torch.float32), q.new_empty(rows, heads, value_size)
    options = parts, float(scale), window, chunk, None if softcap is None else float(softcap)
    sizes = {"GROUP": group, "D": size, "D_V": value_size, "PADDED": padded, "PADDED_V": padded_v, "KEYS": tile}
    launch(
        _shared_kernel, (query_tiles, kv_heads, shared_parts), q, shared_k, shared_v, outputs, lse,
        layout.positions, layout.sequences, layout.first, layout.stop, layout.shared_positions,
        q.stride()[:2], shared_k.stride()[:2], shared_v.stride()[:2], rows, tokens, *options,
        **sizes, QUERIES=tile, WIDEN=q.is_cpu, num_warps=4, num_stages=2,
    )  # fmt: skip
    launch(
        _own_kernel, (rows, kv_heads, own_parts), q, own_k, own_v, outputs, lse, layout.positions, layout.lengths,
        q.stride()[:2], own_k.stride()[:3], own_v.stride()[:3], *options,
        **sizes, QUERIES=max(16, power_of_two(group)), WIDEN=q.is_cpu, num_warps=4, num_stages=2,
    )  # fmt: skip
    launch(
        _merge_kernel, (rows, heads), outputs, lse, None if sinks is None else sinks.contiguous(), out, parts,
        D_V=value_size, PADDED_V=padded_v, PARTS=2 * _MOST_PARTS,
    )  # fmt: skip
    return out
