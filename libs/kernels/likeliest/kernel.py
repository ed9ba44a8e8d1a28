"""op.py's bisection in one launch. A program takes one row, which stays in the GPU's cache between its passes."""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import launch

_BLOCK = 8192


@triton.jit
def _amount_from(probs_ptr, size, least, COUNTS: tl.constexpr, BLOCK: tl.constexpr):
    """The number, or the sum, of the values whose bits are at least `least`."""
    amounts = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        column = start + tl.arange(0, BLOCK)
        probs = tl.load(probs_ptr + column, column < size, 0.0)
        amounts += tl.where(probs.to(tl.int32, bitcast=True) >= least, 1.0 if COUNTS else probs, 0.0)
    return tl.sum(amounts)


@triton.jit
def _highest_with(probs_ptr, size, wanted, COUNTS: tl.constexpr, BLOCK: tl.constexpr):
    found, bit = tl.zeros((), tl.int32), tl.full((), 1 << 29, tl.int32)
    for _ in range(30):
        found += tl.where(_amount_from(probs_ptr, size, found + bit, COUNTS, BLOCK) >= wanted, bit, 0)
        bit = bit // 2
    return found


@triton.jit
def _kernel(probs_ptr, out_ptr, top_k_ptr, top_p_ptr, size, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    probs_ptr, out_ptr = probs_ptr + row * size, out_ptr + row * size
    top_k, top_p, least = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row), tl.zeros((), tl.int32)
    if top_k > 0:
        least = _highest_with(probs_ptr, size, top_k.to(tl.float32), True, BLOCK)
    if top_p < 1:
        wanted = top_p * _amount_from(probs_ptr, size, least, False, BLOCK)
        least = tl.maximum(least, _highest_with(probs_ptr, size, wanted, False, BLOCK))
    for start in range(0, size, BLOCK):
        column = start + tl.arange(0, BLOCK)
        probs = tl.load(probs_ptr + column, column < size, 0.0)
        tl.store(out_ptr + column, tl.where(probs.to(tl.int32, bitcast=True) >= least, probs, 0.0), column < size)


def likeliest(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    probs = probs.contiguous()
    out = torch.empty_like(probs)
    launch(_kernel, (len(probs),), probs, out, top_k, top_p, probs.shape[1], BLOCK=_BLOCK, num_warps=16)
    return out
