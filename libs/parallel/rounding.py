"""Rounding to bf16 or fp16 that keeps small changes.

A bf16 number has 8 significant bits. Rounding to the nearest one gives 1.0 for 1.0 + 0.001, every time, so a change
that small is lost. Stochastic rounding gives the next number, 1.0078, in 13% of cases, which is right on average.

The functions here work on the bits of an fp32 number, of which bf16 drops the lowest 16 and fp16 the lowest 13.
"""

import torch
from torch import Tensor

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_NAN = 0x7FC00000


def add_unbiased(rounded: Tensor, change: Tensor) -> Tensor:
    """`rounded + change` in the type of `rounded`, such as a layer's output plus its LoRA adapter's.

    The random bits are a hash of the two numbers, so activation checkpointing recomputes the same sum.
    """
    if rounded.dtype not in _DROPPED_BITS:
        return (rounded + change).to(rounded.dtype)
    return _AddUnbiased.apply(rounded, change.to(rounded.dtype))


class _AddUnbiased(torch.autograd.Function):
    @staticmethod
    def forward(_: object, rounded: Tensor, change: Tensor) -> Tensor:
        noise = rounded.view(torch.int16) * 25033 + change.view(torch.int16) * 27145
        return _round_with(rounded.float().add_(change), noise, rounded.dtype)

    @staticmethod
    def backward(_: object, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def _round_with(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Add the integers `noise` to the bits that `dtype` drops, and then drop them. Overwrites the fp32 `values`."""
    dropped = (1 << _DROPPED_BITS[dtype]) - 1
    bits = values.view(torch.int32).clamp_(max=_NAN)  # CUDA's NaN has every bit set, and would overflow to zero.
    return bits.add_(noise.int() & dropped).bitwise_and_(~dropped).view(torch.float32).to(dtype)
