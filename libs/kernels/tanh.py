"""tanh for Triton kernels. libdevice's is missing from the interpreter, and differs between CUDA and ROCm."""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """In fp32, the absolute error is about 1e-7. If the exponential overflows, the result is still right."""
    return 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)  # 2 / ln(2)
