"""RMSNorm in Triton: forward and backward each read the activations once, and include the residual add."""

# Triton reads a kernel's annotations as its own types, so kernels are annotated only with tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import as_rows, launch, multiprocessors, power_of_two, shared_memory, tile_for
from libs.kernels.op import custom_op

# A tile's columns -> (its rows, warps). Backward's table adds (pipeline stages, programs per multiprocessor).
_FORWARD_TILES = {128: (16, 4), 1024: (2, 4), 2048: (1, 4), 4096: (1, 8), 8192: (1, 16)}
_BACKWARD_TILES = {128: (16, 8, 4, 2), 1024: (2, 4, 3, 4), 2048: (1, 4, 4, 2), 4096: (2, 16, 3, 1), 8192: (1, 16, 3, 1)}
_STAGE_BYTES, _SUM_BYTES = 96 * 1024, 32 * 1024  # The most shared memory for loading ahead, and for the sums.


@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    x_ptr, residual_ptr, weight_ptr, y_ptr, total_ptr, rstd_ptr, x_stride, residual_stride, rows, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_stride + column, mask, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + row * residual_stride + column, mask, 0.0).to(tl.float32)
        # Normalize the sum after rounding it to the stored dtype, because backward will read that value.
        total = x.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + row * WIDTH + column, total, mask)
        x = total.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(y_ptr + row * WIDTH + column, x * rstd * weight, mask)
    tl.store(rstd_ptr + row, rstd, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    dy_ptr, dtotal_ptr, x_ptr, weight_ptr, rstd_ptr, dx_ptr, partial_ptr, dy_stride, dtotal_stride, x_stride, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program loops over many tiles, and sums its part of the weight's gradient in registers."""
    column = tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    dweight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = (tl.arange(0, ROWS).to(tl.int64) + tile * ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        dy = tl.load(dy_ptr + row * dy_stride + column, mask, 0.0).to(tl.float32)
        x = tl.load(x_ptr + row * x_stride + column, mask, 0.0).to(tl.float32)
        if dtotal_ptr is not None:
            dtotal = tl.load(dtotal_ptr + row * dtotal_stride + column, mask, 0.0).to(tl.float32)
        rstd = tl.load(rstd_ptr + row, row < rows, 0.0)
        normed = x * rstd
        dnormed = dy * weight
        dx = rstd * (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH))
        if dtotal_ptr is not None:
            dx += dtotal
        tl.store(dx_ptr + row * WIDTH + column, dx, mask)
        dweight += dy * normed
    if partial_ptr is not None:
        partial = tl.sum(dweight, 0, keep_dims=True)
        tl.store(partial_ptr + tl.program_id(0) * WIDTH + column, partial, column < WIDTH)


@triton.jit(do_not_specialize=["parts"])
def _sum_kernel(
    partial_ptr, dweight_ptr, parts, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    """Adds the programs' parts in a fixed order, so the gradient repeats bit for bit. Atomics would not."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, parts, ROWS):
        row = (start + tl.arange(0, ROWS))[:, None]
        total += tl.load(partial_ptr + row * WIDTH + column, (row < parts) & (column < WIDTH), 0.0)
    tl.store(dweight_ptr + column, tl.sum(total, 0), column < WIDTH)


def _forward_outputs(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(0 if residual is None else x.shape)
    return x.new_empty(x.shape), total, x.new_empty(x.shape[:-1], dtype=torch.float32)


@custom_op("rms_norm", _forward_outputs)
def _forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    y, total, rstd = _forward_outputs(x, residual)
    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    rows, width = x.shape
    columns = power_of_two(width)
    tile_rows, warps = tile_for(_FORWARD_TILES, columns)
    launch(
        _forward_kernel, (-(-rows // tile_rows),),
        x, residual, weight.contiguous(), y, None if residual is None else total, rstd,
        x.stride(0), 0 if residual is None else residual.stride(0), rows, eps,
        WIDTH=width, ROWS=tile_rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return y, total, rstd


def _backward_outputs(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, rstd: Tensor, wants_dweight: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape if wants_dweight else 0)


@custom_op("rms_norm_backward", _backward_outputs)
def _backward(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor, rstd: Tensor, wants_dweight: bool
) -> tuple[Tensor, Tensor]:
    dx, dweight = _backward_outputs(dy, dtotal, x, weight, rstd, wants_dweight)
    dy, x, dtotal = as_rows(dy), as_rows(x), None if dtotal is None else as_rows(dtotal)
    rows, width = x.shape
    columns = power_of_two(width)
    tile_rows, warps, stages, occupancy = tile_for(_BACKWARD_TILES, columns)
    tile_bytes = tile_rows * columns * x.element_size() * (2 if dtotal is None else 3)
    stages = min(stages, 1 + min(_STAGE_BYTES, shared_memory(x) - _SUM_BYTES) // tile_bytes)
    programs = min(-(-rows // tile_rows), occupancy * multiprocessors(x))
    partial = rstd.new_empty(programs, width) if wants_dweight else None
    launch(
        _backward_kernel, (programs,), dy, dtotal, x, weight.contiguous(), rstd, dx, partial,
        dy.stride(0), 0 if dtotal is None else dtotal.stride(0), x.stride(0), rows,
        WIDTH=width, ROWS=tile_rows, COLUMNS=columns, STAGES=stages, num_warps=warps,
    )  # fmt: skip
    if wants_dweight:
        launch(
            _sum_kernel, (-(-width // 32),), partial, dweight, programs,
            WIDTH=width, ROWS=256, COLUMNS=32, num_warps=8,
        )  # fmt: skip
    return dx, dweight


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
        y, total, rstd = _forward(x, residual, weight, eps)
        ctx.save_for_backward(x if residual is None else total, weight, rstd)
        return y if residual is None else (y, total)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        wants_dweight = ctx.needs_input_grad[2]
        dx, dweight = _backward(dy, dtotal, *ctx.saved_tensors, wants_dweight)
        return dx, None if dtotal is None else dx, dweight if wants_dweight else None, None
