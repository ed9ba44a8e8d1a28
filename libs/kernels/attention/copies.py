"""Copying keys and values in Triton, so that each branch of a forest has its ancestors' next to its own.

Backward adds up the gradients of a token's copies in fp32 and in a fixed order. `index_select` would add them with
atomics in 16 bits, and take six launches for k and v instead of two.
"""

# Triton reads a kernel's annotations as its own types, so kernels are annotated only with tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import as_rows, launch, power_of_two

_MOST_COLUMNS = 1024


@triton.jit(do_not_specialize_on_alignment=["index_ptr", "bounds_ptr"])
def _kernel(
    k_ptr, v_ptr, k_out_ptr, v_out_ptr, index_ptr, bounds_ptr, k_stride, v_stride,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out[row] = x[index[bounds[row] : bounds[row + 1]]].sum(0), or without bounds, x[index[row]]."""
    row = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = row, row + 1
    if bounds_ptr is not None:
        start, stop = tl.load(bounds_ptr + row), tl.load(bounds_ptr + row + 1)
    k, v = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for at in range(start, stop):
        source = tl.load(index_ptr + at).to(tl.int64)
        k += tl.load(k_ptr + source * k_stride + column, column < WIDTH, 0.0).to(tl.float32)
        v += tl.load(v_ptr + source * v_stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(k_out_ptr + row.to(tl.int64) * WIDTH + column, k, column < WIDTH)
    tl.store(v_out_ptr + row.to(tl.int64) * WIDTH + column, v, column < WIDTH)


def _gather(k: Tensor, v: Tensor, index: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = len(index) if bounds is None else len(bounds) - 1
    k_out, v_out = (x.new_empty(rows, *x.shape[1:]) for x in (k, v))
    k, v = (as_rows(x.flatten(1)) for x in (k, v))
    width = k.shape[1]
    columns = min(power_of_two(width), _MOST_COLUMNS)
    launch(
        _kernel, (rows, -(-width // columns)), k, v, k_out, v_out, index, bounds, k.stride(0), v.stride(0),
        WIDTH=width, COLUMNS=columns, num_warps=max(1, columns // 256),
    )  # fmt: skip
    return k_out, v_out


class Copies(torch.autograd.Function):
    """`k[tokens], v[tokens]`, for k and v of one shape. Token t's copies are at `places[bounds[t] : bounds[t + 1]]`."""

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, tokens: Tensor, places: Tensor, bounds: Tensor) -> Any:
        ctx.inverse = places, bounds
        return _gather(k, v, tokens, None)

    @staticmethod
    def backward(ctx: Any, dk: Tensor, dv: Tensor) -> Any:
        return *_gather(dk, dv, *ctx.inverse), None, None, None
