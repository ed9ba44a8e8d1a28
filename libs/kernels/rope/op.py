"""Rotary position embedding of q and k: the reference and the PyTorch path.

Angles are computed in fp32 whatever the activations' dtype, because bfloat16 cannot tell position 8,191 from 8,192.
Each path may also be given v, and returns its values unchanged.
"""

from typing import Any

import torch
from torch import Tensor

from libs.kernels.op import Op, Random, accumulation_dtype


def reference(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool, *v: Tensor
) -> tuple[Tensor, ...]:
    cos, sin = _cos_sin(position_ids, inv_freq, scale, q.dtype)

    def rotate(x: Tensor) -> Tensor:
        pair_dim = -1 if interleaved else -2
        first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
        return rotated.flatten(-2).to(x.dtype)

    return rotate(q), rotate(k), *v


def _cos_sin(position_ids: Tensor, inv_freq: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines of the angles, each [..., 1, head_dim / 2]."""
    angles = (position_ids[..., None, None] * inv_freq.float()).to(accumulation_dtype(dtype))
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if scale == 1 else (cos * scale, sin * scale)


def pytorch(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool, *v: Tensor
) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():
        return reference(q, k, position_ids, inv_freq, scale, interleaved, *v)
    return *_Rope.apply(q, k, *_cos_sin(position_ids, inv_freq, scale, q.dtype), interleaved), *v


class _Rope(torch.autograd.Function):
    """Backward is the opposite rotation, so neither q nor k needs to be saved."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
        if not interleaved:
            cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        ctx.save_for_backward(cos, sin)
        ctx.rotate = _rotate_neighbours if interleaved else _rotate_halves
        return ctx.rotate(q, cos, sin), ctx.rotate(k, cos, sin)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        sin = -sin
        return ctx.rotate(dq, cos, sin), ctx.rotate(dk, cos, sin), None, None, None


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # Work on whole heads. Half a head can be as short as 8 values, which is too short for the CPU to vectorize.
    wide = x.to(cos.dtype)
    return wide.roll(x.shape[-1] // 2, -1).mul_(sin).addcmul_(wide, cos).to(x.dtype)


def _rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.to(cos.dtype, copy=True, memory_format=torch.contiguous_format)
    torch.view_as_complex(out.unflatten(-1, (-1, 2))).mul_(torch.complex(cos, sin))
    return out.to(x.dtype)


def triton(
    q: Tensor, k: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool, *v: Tensor
) -> tuple[Tensor, ...]:
    from libs.kernels.rope.kernel import Rope

    return Rope.apply(q, k, position_ids, inv_freq, scale, interleaved, v[0] if v else None)


def example(
    random: Random,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    interleaved: bool,
    joined: bool = False,
) -> tuple[Any, ...]:
    q, k = random(2, 3, heads, head_dim, dtype=dtype), random(2, 3, kv_heads, head_dim, dtype=dtype)
    v: list[Tensor] = []
    if joined:
        q, k, *v = random(2, 3, heads + 2 * kv_heads, head_dim, dtype=dtype).split([heads, kv_heads, kv_heads], 2)
    position_ids = torch.tensor([[0, 1, 8191], [700, 5, 131071]], device=q.device)
    inv_freq = 1e4 ** -(torch.arange(0, head_dim, 2, device=q.device) / head_dim)
    return q, k, position_ids, inv_freq, 1.25, interleaved, *v


OP = Op("rope", reference, pytorch, triton, example, inductor_is_faster=True)
