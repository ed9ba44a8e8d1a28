"""Faster layers for the snapshot that generates. They have no backward pass.

A decode step multiplies a few rows by every weight. On a CPU, an ordinary matmul rearranges the weight into oneDNN's
blocked layout in every call, and for a few rows that takes longer than the product. So it is done once, here.
"""

import os
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below this size, the call into oneDNN costs more than it saves.
_MIN_PACKED_ELEMENTS = 2**16


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64), bias
        self._multiply, self._dtype = torch.ops.mkldnn._linear_pointwise.default, weight.dtype
        self.out_features, self.in_features = weight.shape

    @cached_property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x if x.dtype == self._dtype else x.to(self._dtype), self._packed, self.bias, "none", [], "")


def linear(weight: Tensor, bias: Tensor | None, pack: bool) -> nn.Module:
    return (PackedLinear if pack and weight.numel() >= _MIN_PACKED_ELEMENTS else Linear)(weight, bias)


def should_pack(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Packed weights are a second copy, so a model that takes over a quarter of the machine's memory has none."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    supported = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    size = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters()) * dtype.itemsize
    return supported and 4 * size <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
