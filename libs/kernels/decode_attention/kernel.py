"""Decode attention over a shared-prefix cache in Triton. op.py describes the cache and the arguments.

A decode step has few queries, so the keys are split among programs to fill the GPU, as in Flash-Decoding. Each program
writes a *part*: the output over its keys, and their log-sum-exp. There are two launches, or three for few rows:

1. Shared keys. A program takes many rows, so it reads a shared key once for all of them. It also stores the new keys.
2. Only if the rows alone do not fill the GPU: own keys, in parts.
3. A program takes the query heads of one row that use the same key head. It attends to the row's own keys, unless
   that has been done, and merges the result with the parts and the sinks.

The grids depend only on shapes, and lengths are read on the device, so a CUDA graph can replay the launches.
"""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.decode_attention.layout import Layout, Options, store
from libs.kernels.launch import launch, multiprocessors, power_of_two
from libs.kernels.triton_math import capped, dot

# The most parts for each of the two kinds of keys.
_MOST_PARTS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 4
# The most bytes in a tile of queries, keys or values. Two stages of keys and values then fit any GPU's shared memory.
_TILE_BYTES = 8192

_SPAN = tl.constexpr(1024)  # Shared keys that no row of a program sees are skipped this many at a time.
_LOWEST = tl.constexpr(-1e30)  # finite, since a part may see no key


@triton.jit
def _load_rows(pointers, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """[len(pointers), PADDED], with zeros past SIZE and in the rows that are not live."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(pointers[:, None] + column, live[:, None] & (column < SIZE), 0.0)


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
    scores = capped(dot(q, tl.trans(k), WIDEN) * scale, softcap)
    scores = tl.where(visible, scores, float("-inf"))
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
    return out * decay[:, None] + dot(weights.to(v.dtype), v, WIDEN), raised, total * decay + tl.sum(weights, 1)


@triton.jit
def _copy_rows(target, source, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    tl.store(target[:, None] + column, _load_rows(source, live, SIZE, PADDED), live[:, None] & (column < SIZE))


@triton.jit
def _store_part(parts_ptr, lse_ptr, index, live, out, highest, total, PADDED: tl.constexpr):
    pointers = parts_ptr + index[:, None] * PADDED + tl.arange(0, PADDED)[None, :]
    tl.store(pointers, out / tl.maximum(total, 1.0)[:, None], live[:, None])  # total is 0, or at least 1
    tl.store(lse_ptr + index, highest + tl.log(total), live)


@triton.jit
def _add_part(out, highest, total, part, lse):
    raised = tl.maximum(highest, lse)
    weight, decay = tl.exp(lse - raised), tl.exp(highest - raised)
    return out * decay[:, None] + part * weight[:, None], raised, total * decay + weight


@triton.jit(do_not_specialize=["rows", "tokens", "parts", "window", "chunk"])
def _shared_kernel(
    q_ptr, new_k_ptr, new_v_ptr, k_ptr, v_ptr, parts_ptr, lse_ptr, positions_ptr, slots_ptr, sequences_ptr, shared_ptr,
    q_strides, new_k_strides, new_v_strides, k_strides, v_strides, rows, tokens, parts, scale, window, chunk, softcap,
    GROUP: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr, PADDED: tl.constexpr, PADDED_V: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    query, part = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.program_id(2)
    kv_head = tl.program_id(1).to(tl.int64)
    row, head = (query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    live = row < rows
    k_ptr, v_ptr = k_ptr + kv_head * k_strides[0], v_ptr + kv_head * v_strides[0]
    if part == 0:
        new, stores = tl.load(slots_ptr + row, live, 0), live & (query % GROUP == 0)
        new_k = new_k_ptr + row * new_k_strides[0] + kv_head * new_k_strides[1]
        new_v = new_v_ptr + row * new_v_strides[0] + kv_head * new_v_strides[1]
        _copy_rows(k_ptr + new * k_strides[1], new_k, stores, D, PADDED)
        _copy_rows(v_ptr + new * v_strides[1], new_v, stores, D_V, PADDED_V)
    q = _load_rows(q_ptr + row * q_strides[0] + head * q_strides[1], live, D, PADDED)
    sequence = tl.load(sequences_ptr + row, live, -1).to(tl.int32)
    position = tl.load(positions_ptr + row, live, 0).to(tl.int32)
    earliest = position - _reach(position, window, chunk)
    least, most, latest = tl.min(tl.where(sequence < 0, 2**30, sequence)), tl.max(sequence), tl.max(position)
    places_ptr, first_ptr, stop_ptr = shared_ptr + tokens, shared_ptr + 2 * tokens, shared_ptr + 3 * tokens

    out = tl.zeros((QUERIES, PADDED_V), tl.float32)
    highest, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for base in range(0, tokens, _SPAN):
        span = base + tl.arange(0, _SPAN)
        near = tl.load(first_ptr + span, span < tokens, 0) <= most
        near &= least < tl.load(stop_ptr + span, span < tokens, 0)
        if tl.max((near & (tl.load(places_ptr + span, span < tokens, 0) <= latest)).to(tl.int32)) > 0:
            # The parts take turns, because the keys that these rows see usually lie together.
            for start in range(base + part * KEYS, tl.minimum(base + _SPAN, tokens), tl.num_programs(2) * KEYS):
                key = start + tl.arange(0, KEYS)
                first = tl.load(first_ptr + key, key < tokens, 0).to(tl.int32)[None, :]
                stop = tl.load(stop_ptr + key, key < tokens, 0).to(tl.int32)[None, :]
                place = tl.load(places_ptr + key, key < tokens, 0).to(tl.int32)[None, :]
                visible = (first <= sequence[:, None]) & (sequence[:, None] < stop)
                visible &= (earliest[:, None] <= place) & (place <= position[:, None])
                seen = tl.max(visible.to(tl.int32), 0)  # A slot that no row sees may not have been written yet.
                if tl.max(seen) > 0:
                    slot = tl.load(shared_ptr + key, key < tokens, 0)
                    k = _load_rows(k_ptr + slot * k_strides[1], seen > 0, D, PADDED)
                    v = _load_rows(v_ptr + slot * v_strides[1], seen > 0, D_V, PADDED_V)
                    out, highest, total = _add_keys(out, highest, total, q, k, v, visible, scale, softcap, WIDEN)
    index = (row * tl.num_programs(1) * GROUP + head) * parts + parts - 1 - part  # The own keys' parts come first.
    _store_part(parts_ptr, lse_ptr, index, live, out, highest, total, PADDED_V)


@triton.jit(do_not_specialize=["width", "attends", "merges", "parts", "window", "chunk"])
def _own_kernel(
    q_ptr, k_ptr, v_ptr, parts_ptr, lse_ptr, out_ptr, sinks_ptr, positions_ptr, lengths_ptr, own_ptr,
    q_strides, k_strides, v_strides, width, attends, merges, parts, scale, window, chunk, softcap,
    GROUP: tl.constexpr, D: tl.constexpr, D_V: tl.constexpr, PADDED: tl.constexpr, PADDED_V: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    row, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    head, live = kv_head * GROUP + tl.arange(0, QUERIES), tl.arange(0, QUERIES) < GROUP
    q = _load_rows(q_ptr + row * q_strides[0] + head * q_strides[1], live, D, PADDED)
    length, position = tl.load(lengths_ptr + row).to(tl.int32) * attends, tl.load(positions_ptr + row).to(tl.int32)
    oldest = tl.maximum(length - 1 - _reach(position, window, chunk), 0)
    k_ptr, v_ptr = k_ptr + kv_head * k_strides[0], v_ptr + kv_head * v_strides[0]

    out = tl.zeros((QUERIES, PADDED_V), tl.float32)
    highest, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for start in range(oldest + part * KEYS, length, tl.num_programs(2) * KEYS):
        key = start + tl.arange(0, KEYS)
        stored = key < length
        slot = tl.load(own_ptr + row * width + key, stored, 0)
        k = _load_rows(k_ptr + slot * k_strides[1], stored, D, PADDED)
        v = _load_rows(v_ptr + slot * v_strides[1], stored, D_V, PADDED_V)
        out, highest, total = _add_keys(out, highest, total, q, k, v, stored[None, :], scale, softcap, WIDEN)
    query = row * tl.num_programs(1) * GROUP + head
    if merges == 0:
        _store_part(parts_ptr, lse_ptr, query * parts + part, live, out, highest, total, PADDED_V)
    else:
        for other in range(parts):
            index = query * parts + other
            found = _load_rows(parts_ptr + index * PADDED_V, live, PADDED_V, PADDED_V)
            out, highest, total = _add_part(out, highest, total, found, tl.load(lse_ptr + index, live, 0.0))
        if sinks_ptr is not None:
            sinks = tl.load(sinks_ptr + head, live, 0.0).to(tl.float32)
            out, highest, total = _add_part(out, highest, total, 0.0, sinks)
        column = tl.arange(0, PADDED_V)[None, :]
        tl.store(out_ptr + query[:, None] * D_V + column, out / total[:, None], live[:, None] & (column < D_V))


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, layout: Layout, *options: *Options
) -> Tensor:
    """q: [rows, heads, d] -> [rows, heads, d_v]. The last stride of the cache must be 1."""
    scale, window, chunk, softcap, sinks = options
    if not layout.own.shape[1]:  # In a prefill, the first launch would read new tokens while it stores them.
        store(k, v, keys, values, layout)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    (rows, heads, size), (_, kv_heads, value_size) = q.shape, v.shape
    tokens, width = layout.shared.shape[1], layout.own.shape[1]
    group, padded, padded_v = heads // kv_heads, max(16, power_of_two(size)), max(16, power_of_two(value_size))
    tile = max(16, min(64, _TILE_BYTES // (max(padded, padded_v) * q.element_size())))  # tl.dot needs 16
    query_tiles = -(-rows * group // tile)

    def parts_for(programs: int, keys: int) -> int:
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(q) // max(programs * kv_heads, 1)
        return max(min(wanted, _MOST_PARTS, -(-keys // tile)), 1)

    shared_parts, own_parts = parts_for(query_tiles, tokens), parts_for(rows, width)
    parts = shared_parts + (own_parts if own_parts > 1 else 0)
    outputs = q.new_empty(rows, heads, parts, padded_v, dtype=torch.float32)
    lse, out = q.new_empty(rows, heads, parts, dtype=torch.float32), q.new_empty(rows, heads, value_size)
    scalars = parts, float(scale), window, chunk, None if softcap is None else float(softcap)
    sizes = {"GROUP": group, "D": size, "D_V": value_size, "PADDED": padded, "PADDED_V": padded_v, "KEYS": tile}
    launch(
        _shared_kernel, (query_tiles, kv_heads, shared_parts), q, k, v, keys, values, outputs, lse,
        layout.positions, layout.slots, layout.sequences, layout.shared,
        *(x.stride()[:2] for x in (q, k, v, keys, values)), rows, tokens, *scalars,
        **sizes, QUERIES=tile, WIDEN=q.is_cpu, num_warps=4, num_stages=2,
    )  # fmt: skip
    for programs, attends, merges in [(own_parts, 1, 0), (1, 0, 1)] if own_parts > 1 else [(1, 1, 1)]:
        launch(
            _own_kernel, (rows, kv_heads, programs), q, keys, values, outputs, lse, out,
            None if sinks is None else sinks.contiguous(), layout.positions, layout.lengths, layout.own,
            *(x.stride()[:2] for x in (q, keys, values)), width, attends, merges, *scalars,
            **sizes, QUERIES=max(16, power_of_two(group)), WIDEN=q.is_cpu, num_warps=4, num_stages=2,
        )  # fmt: skip
    return out
