"""Arithmetic that several Triton kernels share, written so that it also runs in the interpreter."""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def capped(x, cap):
    """cap * tanh(x / cap). libdevice's tanh is missing from the interpreter, and differs between CUDA and ROCm.

    In fp32, this tanh's absolute error is about 1e-7. If the exponential overflows, the result is still right.
    """
    return x if cap is None else cap * (1 - 2 / (tl.exp2(x * (1 / cap) * 2.8853900817779268) + 1))  # 2 / ln(2)


@triton.jit
def dot(a, b, WIDEN: tl.constexpr, total=None):
    if WIDEN:  # The interpreter has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
