"""SwiGLU in Triton. gate and up may be views of the two halves of one projection; they are read without a copy.

Their gradients are then the two halves of one tensor too.
"""

# Triton reads a kernel's annotations as its own types, so kernels are annotated only with tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.joined import as_joined
from libs.kernels.launch import as_rows, launch
from libs.kernels.op import custom_op

_BLOCK, _WARPS = (2048, 8)


@triton.jit
def _offsets(index, row_stride, WIDTH: tl.constexpr, DENSE: tl.constexpr):
    if DENSE:
        return index
    else:
        return index + index // WIDTH * (row_stride - WIDTH)


@triton.jit
def _forward_kernel(
    gate_ptr, up_ptr, y_ptr, gate_stride, up_stride, size,
    WIDTH: tl.constexpr, DENSE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    gate = tl.load(gate_ptr + _offsets(index, gate_stride, WIDTH, DENSE), mask).to(tl.float32)
    up = tl.load(up_ptr + _offsets(index, up_stride, WIDTH, DENSE), mask).to(tl.float32)
    tl.store(y_ptr + index, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _backward_kernel(
    dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, gate_stride, up_stride, size, out_stride,
    WIDTH: tl.constexpr, DENSE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    dy = tl.load(dy_ptr + index, mask).to(tl.float32)
    gate = tl.load(gate_ptr + _offsets(index, gate_stride, WIDTH, DENSE), mask).to(tl.float32)
    up = tl.load(up_ptr + _offsets(index, up_stride, WIDTH, DENSE), mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    out = _offsets(index, out_stride, WIDTH, DENSE)
    tl.store(dgate_ptr + out, dy * up * (sigmoid + silu * (1 - sigmoid)), mask)
    tl.store(dup_ptr + out, dy * silu, mask)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], gate: Tensor, up: Tensor, *outputs: Tensor, **more: int) -> None:
    size, width = gate.numel(), gate.shape[-1]
    dense = all(x.is_contiguous() for x in (gate, up, *outputs))
    if not dense:
        gate, up = as_rows(gate), as_rows(up)
    strides = (width, width) if dense else (gate.stride(0), up.stride(0))
    launch(
        kernel, (-(-size // _BLOCK),), *inputs, gate, up, *outputs, *strides, size,
        WIDTH=width, DENSE=dense, BLOCK=_BLOCK, num_warps=_WARPS, **more,
    )  # fmt: skip


@custom_op("swiglu", lambda gate, up: gate.new_empty(gate.shape))
def _forward(gate: Tensor, up: Tensor) -> Tensor:
    y = gate.new_empty(gate.shape)
    _launch(_forward_kernel, (), gate, up, y)
    return y


@custom_op("swiglu_backward", lambda dy, gate, up, joined: (gate.new_empty(gate.shape), up.new_empty(up.shape)))
def _backward(dy: Tensor, gate: Tensor, up: Tensor, joined: bool) -> tuple[Tensor, Tensor]:
    width = gate.shape[-1]
    if joined:
        dgate, dup = gate.new_empty(*gate.shape[:-1], 2 * width).chunk(2, -1)
    else:
        dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(_backward_kernel, (dy.contiguous(),), gate, up, dgate, dup, out_stride=(1 + joined) * width)
    return dgate, dup


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.joined = not torch.compiler.is_compiling() and as_joined((gate, up), -1) is not None
        return _forward(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return _backward(dy, *ctx.saved_tensors, ctx.joined)
