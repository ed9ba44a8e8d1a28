"""Fused operations, each with a Triton kernel and a tuned PyTorch path. `Kernels` chooses between them."""

from libs.kernels.selection import Kernels

__all__ = ["Kernels"]
