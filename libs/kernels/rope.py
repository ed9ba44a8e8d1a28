"""Rotary position embedding of q and k: the reference and the PyTorch path.

Angles are fp32 whatever the activations are: bfloat16 cannot tell position 8,191 from 8,192.
"""

from typing import Any

import torch
from torch import Tensor

from libs.kernels.op import Op, Random, accumulation_dtype


def reference(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = _cos_sin(position_ids, inv_freq, scale, q.dtype)

    def rotate(x: Tensor) -> Tensor:
        pair_dim = -1 if interleaved else -2
        first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
        return rotated.flatten(-2).to(x.dtype)

    return rotate(q), rotate(k)


def _cos_sin(position_ids: Tensor, inv_freq: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each [..., 1, head_dim / 2]."""
    angles = (position_ids[..., None, None] * inv_freq.float()).to(accumulation_dtype(dtype))
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if scale == 1 else (cos * scale, sin * scale)


def pytorch(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():
        return reference(q, k, position_ids, inv_freq, scale, interleaved)
    return _Rope.apply(q, k, *_cos_sin(position_ids, inv_freq, scale, q.dtype), interleaved)


class _Rope(torch.autograd.Function):
    """Backward is the opposite rotation, so neither q nor k is kept."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
        cos = cos.repeat_interleave(2, -1) if interleaved else torch.cat([cos, cos], -1)
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(q, cos, sin, 1, interleaved), _rotate(k, cos, sin, 1, interleaved)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        dq, dk = _rotate(dq, cos, sin, -1, ctx.interleaved), _rotate(dk, cos, sin, -1, ctx.interleaved)
        return dq, dk, None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int, interleaved: bool) -> Tensor:
    wide = x.to(cos.dtype)
    out = wide * cos
    if interleaved:
        first, second, out_first, out_second = wide[..., ::2], wide[..., 1::2], out[..., ::2], out[..., 1::2]
    else:
        (first, second), (out_first, out_second) = wide.chunk(2, -1), out.chunk(2, -1)
    out_first.addcmul_(second, sin, value=-sign)
    out_second.addcmul_(first, sin, value=sign)
    return out.to(x.dtype)


def triton(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    from libs.kernels.rope_triton import Rope

    return Rope.apply(q, k, position_ids, inv_freq, scale, interleaved)


def example(
    random: Random, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, interleaved: bool
) -> tuple[Any, ...]:
    q, k = random(2, 3, heads, head_dim, dtype=dtype), random(2, 3, kv_heads, head_dim, dtype=dtype)
    position_ids = torch.tensor([[0, 1, 8191], [700, 5, 131071]], device=q.device)
    inv_freq = 1e4 ** -(torch.arange(0, head_dim, 2, device=q.device) / head_dim)
    return q, k, position_ids, inv_freq, 1.25, interleaved


OP = Op("rope", reference, pytorch, triton, example)
