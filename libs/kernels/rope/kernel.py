"""RoPE in Triton: q and k in one launch, with each token's angles computed once for all its heads.

If q, k and v are columns of one matmul's output, the launch also copies v, so that this output can be freed. Backward
then writes the three gradients as columns of one tensor.
"""

# Triton reads a kernel's annotations as its own types, so kernels are annotated only with tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import launch, power_of_two, tile_for
from libs.kernels.op import custom_op

# head_dim / 2 -> (the most heads in a tile, warps)
_TILES = {32: (32, 1), 64: (16, 4)}


@triton.jit
def _cos_sin(angle):
    """Cosine and sine from one range reduction. tl.cos and tl.sin each do one, with a slow path for huge angles."""
    turns = angle.to(tl.float64) * tl.full((), 0.15915494309189535, tl.float64)
    # Reduce the angle modulo 2π and halve it. That is within ±π/2, where six Taylor terms reach fp32 precision.
    x = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 3.141592653589793
    s = x * x
    sin = x + x * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 + s * (-1 / 39916800)))))
    cos = 1 / 24 + s * (-1 / 720 + s * (1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600))))
    cos = 1 + s * (-1 / 2 + s * cos)
    return (cos - sin) * (cos + sin), 2 * sin * cos


@triton.jit
def _rotate(
    x_ptr, out_ptr, head_stride, cos, sin,
    HEADS: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    for start in tl.static_range(0, HEADS, ROWS):
        head = (start + tl.arange(0, ROWS))[:, None]
        source, target = x_ptr + head.to(tl.int64) * head_stride, out_ptr + head * (2 * HALF)
        if INTERLEAVED:
            column = tl.arange(0, 2 * PAIRS)[None, :]
            mask = (head < HEADS) & (column < 2 * HALF)
            first, second = tl.split(tl.reshape(tl.load(source + column, mask).to(tl.float32), ROWS, PAIRS, 2))
            rotated = tl.join(first * cos - second * sin, second * cos + first * sin)
            tl.store(target + column, tl.reshape(rotated, ROWS, 2 * PAIRS), mask)
        else:
            column = tl.arange(0, PAIRS)[None, :]
            mask = (head < HEADS) & (column < HALF)
            first = tl.load(source + column, mask).to(tl.float32)
            second = tl.load(source + HALF + column, mask).to(tl.float32)
            tl.store(target + column, first * cos - second * sin, mask)
            tl.store(target + HALF + column, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["length", "position_batch_stride"])
def _kernel(
    q_ptr, k_ptr, v_ptr, q_out_ptr, k_out_ptr, v_out_ptr, position_ptr, inv_freq_ptr,
    q_batch_stride, q_token_stride, q_head_stride, k_batch_stride, k_token_stride, k_head_stride,
    v_batch_stride, v_token_stride, v_head_stride,
    position_batch_stride, position_token_stride, length, cos_scale, sin_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    Q_ROWS: tl.constexpr, K_ROWS: tl.constexpr, PAIRS: tl.constexpr, JOINED: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    batch, token = (tl.program_id(0) // length).to(tl.int64), (tl.program_id(0) % length).to(tl.int64)
    pair = tl.arange(0, PAIRS)[None, :]
    position = tl.load(position_ptr + batch * position_batch_stride + token * position_token_stride)
    cos, sin = _cos_sin(position.to(tl.float32) * tl.load(inv_freq_ptr + pair, pair < HALF, 0.0))
    cos, sin = cos * cos_scale, sin * sin_scale
    q_ptr += batch * q_batch_stride + token * q_token_stride
    k_ptr += batch * k_batch_stride + token * k_token_stride
    q_out_ptr += index * ((HEADS + 2 * KV_HEADS if JOINED else HEADS) * 2 * HALF)
    kv_out = index * ((HEADS + 2 * KV_HEADS if JOINED else KV_HEADS) * 2 * HALF)
    _rotate(q_ptr, q_out_ptr, q_head_stride, cos, sin, HEADS, HALF, INTERLEAVED, Q_ROWS, PAIRS)
    _rotate(k_ptr, k_out_ptr + kv_out, k_head_stride, cos, sin, KV_HEADS, HALF, INTERLEAVED, K_ROWS, PAIRS)
    if v_ptr is not None:  # A rotation by 0 is a copy.
        v_ptr += batch * v_batch_stride + token * v_token_stride
        _rotate(v_ptr, v_out_ptr + kv_out, v_head_stride, 1.0, 0.0, KV_HEADS, HALF, INTERLEAVED, K_ROWS, PAIRS)


def _batched(x: Tensor, inner: int) -> Tensor:
    """Reshapes x to have two dimensions before its last `inner` ones. A view such as a transposed q is not copied."""
    while x.dim() < inner + 2:
        x = x.unsqueeze(0)
    return x if x.dim() == inner + 2 else x.flatten(0, -inner - 2)


def _empty(q: Tensor, k: Tensor, v: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v) if x is not None]


@custom_op("rope", _empty)
def _rope(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    positions: Tensor,
    inv_freq: Tensor,
    scale: float,
    sign: int,
    interleaved: bool,
) -> list[Tensor]:
    (heads, head_dim), kv_heads, joined = q.shape[-2:], k.shape[-2], v is not None and sign < 0
    if joined:
        outs = list(q.new_empty(*q.shape[:-2], heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], -2))
    else:
        outs = _empty(q, k, v)
    positions = _batched(positions.expand(q.shape[:-2]), 0)
    q, k, *rest = (_batched(x if x.stride(-1) == 1 else x.contiguous(), 2) for x in (q, k, v) if x is not None)
    v, v_out, v_strides = (rest[0], outs[2], rest[0].stride()[:3]) if rest else (None, None, (0, 0, 0))
    batches, length = q.shape[:2]
    pairs = power_of_two(head_dim // 2)
    rows, warps = tile_for(_TILES, pairs)
    # With fewer than 8 heads in a tile, each thread would load too few bytes at a time to be efficient.
    q_rows, k_rows = (min(rows, max(8, power_of_two(count))) for count in (heads, kv_heads))
    launch(
        _kernel, (batches * length,), q, k, v, *outs[:2], v_out, positions, inv_freq.float().contiguous(),
        *q.stride()[:3], *k.stride()[:3], *v_strides, *positions.stride(), length, scale, scale * sign,
        HEADS=heads, KV_HEADS=kv_heads, HALF=head_dim // 2, INTERLEAVED=interleaved,
        Q_ROWS=q_rows, K_ROWS=k_rows, PAIRS=pairs, JOINED=joined,
        num_warps=warps,
    )  # fmt: skip
    return outs


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, scale: float, interleaved: bool, v: Any
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(positions, inv_freq)
        ctx.scale, ctx.interleaved = float(scale), interleaved
        return tuple(_rope(q, k, v, positions, inv_freq, ctx.scale, 1, interleaved))

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor | None = None) -> tuple[Tensor | None, ...]:
        dq, dk, *rest = _rope(dq, dk, dv, *ctx.saved_tensors, ctx.scale, -1, ctx.interleaved)  # the opposite rotation
        return dq, dk, None, None, None, None, rest[0] if rest else None
