"""Fused operations, each with a Triton kernel and a tuned PyTorch path. `Kernels` chooses between the two."""

from libs.kernels.attention.documents import DocumentMask
from libs.kernels.attention.sdpa import grouped_sdpa
from libs.kernels.divergence.op import Logits
from libs.kernels.flops import training_flops
from libs.kernels.selection import Kernels

__all__ = ["DocumentMask", "Kernels", "Logits", "grouped_sdpa", "training_flops"]
