"""The softmax step of linear + cross-entropy in Triton. The matmuls around it are cuBLAS's.

A program takes one row. It finds the log-sum-exp going forwards, and writes the gradient over the logits
going backwards, so that it starts on what is still in the L2 cache.
"""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.cross_entropy.softmax import merge_shards
from libs.kernels.launch import launch
from libs.kernels.triton_math import capped

# By the vocabulary's size: logits in a tile, and warps.
_TILES = {50304: (8192, 16), 128256: (16384, 32)}

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)
_LOWEST = tl.constexpr(-1e30)  # finite, since a shard may be all padding


@triton.jit
def log_sum_exp(row_ptr, cap, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Each thread keeps a running maximum and sum for its own 8 logits, so the loop needs no barrier."""
    highest = tl.full((BLOCK // 8,), _LOWEST, tl.float32)
    total = tl.zeros((BLOCK // 8,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        # The load is masked by the aligned width: an odd bound would split it into single elements.
        x = tl.load(row_ptr + column, column < WIDTH, 0.0, eviction_policy="evict_last").to(tl.float32)
        x = tl.where(column < COLUMNS, capped(x, cap) * _LOG2_E, _LOWEST)
        raised = tl.maximum(highest, tl.max(x, 1))
        total = total * tl.exp2(highest - raised) + tl.sum(tl.exp2(x - raised[:, None]), 1)
        highest = raised
    top = tl.max(highest, 0)
    return (top + tl.log2(tl.sum(total * tl.exp2(highest - top), 0))) * _LN_2


@triton.jit
def _write_gradient(
    row_ptr, log_sum, target, gain, cap, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    for step in range(0, WIDTH, BLOCK):
        column = ((WIDTH - 1) // BLOCK * BLOCK - step) + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + column, column < WIDTH, 0.0, eviction_policy="evict_first").to(tl.float32)
        x = capped(x, cap)
        gradient = tl.exp2((x - log_sum) * _LOG2_E)
        gradient = tl.where(column == target, gradient - 1, gradient) * gain
        if cap is not None:
            gradient *= (cap - x) * (cap + x) * (1 / (cap * cap))
        if COLUMNS < WIDTH:
            gradient = tl.where(column < COLUMNS, gradient, 0.0)
        tl.store(row_ptr + column, gradient, column < WIDTH, eviction_policy="evict_first")


@triton.jit
def _kernel(
    logits_ptr, targets_ptr, gains_ptr, log_sum_ptr, target_logit_ptr, cap,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, REDUCE: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * WIDTH
    target = tl.load(targets_ptr + row).to(tl.int32)
    if REDUCE:
        here = (target >= 0) & (target < COLUMNS)
        tl.store(target_logit_ptr + row, capped(tl.load(row_ptr + target, here, 0.0).to(tl.float32), cap))
        log_sum = log_sum_exp(row_ptr, cap, COLUMNS, WIDTH, BLOCK)
        tl.store(log_sum_ptr + row, log_sum)
    else:
        log_sum = tl.load(log_sum_ptr + row)
    if WRITE:
        gain = 1.0 if gains_ptr is None else tl.load(gains_ptr + row)
        tl.debug_barrier()  # every thread has read the row before any overwrites it
        _write_gradient(row_ptr, log_sum, target, gain, cap, COLUMNS, WIDTH, BLOCK)


@triton.jit
def _scale_kernel(x_ptr, factor_ptr, out_ptr, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < size) * tl.load(factor_ptr), index < size)


def scale(x: Tensor, factor: Tensor, *, out: Tensor) -> Tensor:
    """torch.mul for contiguous tensors. torch's does not vectorize when it broadcasts or narrows."""
    block = 2**17 if x.is_cpu else 2048  # the interpreter's time goes by programs
    launch(_scale_kernel, (-(-x.numel() // block),), x, factor, out, x.numel(), BLOCK=block)
    return out


def softmax_step(
    logits: Tensor,
    targets: Tensor,
    gains: Tensor | None,
    columns: int,
    group: dist.ProcessGroup | None,
    wants_gradient: bool,
    cap: float | None = None,
) -> Tensor:
    """The step that softmax.py describes."""
    rows, width = logits.shape
    block, warps = _TILES[min(_TILES, key=lambda listed: abs(listed - width))]
    while block >= 2 * width and warps > 1:
        block, warps = block // 2, warps // 2

    gains = None if gains is None else gains.contiguous()

    def run(log_sum: Tensor, target_logit: Tensor, reduce: bool, write: bool) -> None:
        launch(
            _kernel, (rows,), logits, targets, gains, log_sum, target_logit, cap,
            COLUMNS=columns, WIDTH=width, BLOCK=block, REDUCE=reduce, WRITE=write, num_warps=warps,
        )  # fmt: skip

    log_sum, target_logit = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    run(log_sum, target_logit, reduce=True, write=wants_gradient and group is None)
    if group is not None:
        log_sum, target_logit = merge_shards(log_sum, target_logit, group)
        if wants_gradient:
            run(log_sum, target_logit, reduce=False, write=True)
    return log_sum - target_logit
