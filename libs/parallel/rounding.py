"""Rounding to bf16 or fp16 that keeps small changes, and is the same on any layout.

A bf16 number has 8 significant bits. Rounding to the nearest one gives 1.0 for 1.0 + 0.001, every time, so a change
that small is lost. *Stochastic rounding* gives the next number, 1.0078, in 13% of cases, which is right on average.
*Dithering* does the same ahead of time: it moves 1.0 to a random place among the fp32 numbers that round to 1.0. A
later change of 0.001 then crosses the boundary in 13% of cases, under ordinary rounding.

The functions here work on the bits of an fp32 number, of which bf16 drops the lowest 16 and fp16 the lowest 13.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from libs.parallel.shards import derive_seed, local, local_slices

_DROPPED = {torch.bfloat16: 2**16 - 1, torch.float16: 2**13 - 1}
_NAN = 0x7FC00000
_BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Shard:
    """The fp32 `values` that a rank holds of the weight `name`. Its methods change them in place."""

    name: str
    values: Tensor
    shape: torch.Size
    """Of the whole weight."""
    slices: tuple[slice, ...]
    start: int = 0
    """ZeRO's shards are flat, so they may begin this many elements into `whole[slices]`, and end before its end."""

    @classmethod
    def of(cls, name: str, weight: Tensor) -> Self:
        return cls(name, local(weight), weight.shape, local_slices(weight))

    def count_16_bit_lead(self) -> int:
        """By how many the values that a 16-bit type can hold outnumber the others. Zeros are not counted."""
        others = (self.values.view(torch.int32) & _DROPPED[torch.float16]).count_nonzero()
        return int(self.values.count_nonzero() - 2 * others)

    def dither(self, dtype: torch.dtype, seed: int) -> None:
        """Move each value but zero to a random place among those that round to the same number in `dtype`."""
        self.values.copy_(self.values.to(dtype))
        half = _DROPPED[dtype] // 2
        offsets = self._noise(seed).bitwise_and_(_DROPPED[dtype]).sub_(half).clamp_(max=half)  # Never a tie.
        self.values.view(torch.int32).add_(offsets.masked_fill_(self.values == 0, 0))

    def convert(self, trained_in: torch.dtype, dtype: torch.dtype) -> None:
        """Turn the master weights of a run that computed in `trained_in` into that run's model, for use in `dtype`."""
        if trained_in in _DROPPED:
            self.values.copy_(self.values.to(trained_in))
        if dtype in _DROPPED and dtype != trained_in:
            _truncate_with(self.values, self._noise("round"), dtype)

    def _noise(self, seed: int | str) -> Tensor:
        """16 random bits for each value, which depend only on `seed`, the name and the index in the whole weight.

        Each row and each column draws an odd number, and an element gets the high bits of their product. That is one
        pass on the device, where drawing a number for each element on the host would take minutes for a large model.
        """
        generator = torch.Generator().manual_seed(derive_seed(seed, self.name, "rounding"))
        product = torch.ones((), dtype=torch.int32, device=self.values.device)
        for size, part in zip(self.shape, self.slices, strict=True):
            drawn = torch.randint(-(2**31), 2**31, (size,), generator=generator, dtype=torch.int32, device="cpu")
            product = product[..., None] * (drawn[part] | 1).to(product.device)
        return product.flatten()[self.start :][: self.values.numel()].view(self.values.shape).bitwise_right_shift_(16)


def round_unbiased(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of the trained `weight` in `dtype`. Unlike `weight.to(dtype)`, it keeps small updates, on average."""
    if dtype not in _DROPPED or weight.dtype != torch.float32 or _is_spread_evenly(weight, dtype):
        return weight.to(dtype if weight.is_floating_point() else weight.dtype, copy=True)
    whole = torch.atleast_1d(weight.detach())
    rounded, rows = whole.new_empty(whole.shape, dtype=dtype), math.ceil(_BLOCK_ELEMENTS / whole[0].numel())
    for start in range(0, len(whole), rows):  # A block stays in a CPU's cache, and needs little memory.
        slices = (slice(start, start + rows), *[slice(None)] * (whole.ndim - 1))
        Shard(name, block := whole[slices].clone(), whole.shape, slices).convert(torch.float32, dtype)
        rounded[slices] = block
    return rounded.view(weight.shape)


def _is_spread_evenly(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether `values` lie anywhere between the numbers of `dtype`, as those of a model that began at random do.

    The nearest number is then unbiased too, and has half the squared error. This is a chi-squared test with 16 bins.
    """
    sample = values.detach().flatten()[:: values.numel() // 2**18 + 1].view(torch.int32)
    counts, mean = ((sample & _DROPPED[dtype]) // (_DROPPED[dtype] // 16 + 1)).bincount(minlength=16), len(sample) / 16
    return bool((counts - mean).square().sum() <= 60 * mean)


def add_unbiased(rounded: Tensor, change: Tensor) -> Tensor:
    """`rounded + change` in the type of `rounded`, such as a layer's output plus its LoRA adapter's.

    The random bits are a hash of the two numbers, so activation checkpointing recomputes the same sum.
    """
    if rounded.dtype not in _DROPPED:
        return (rounded + change).to(rounded.dtype)
    return _AddUnbiased.apply(rounded, change.to(rounded.dtype))


class _AddUnbiased(torch.autograd.Function):
    @staticmethod
    def forward(_: object, rounded: Tensor, change: Tensor) -> Tensor:
        noise = rounded.view(torch.int16) * 25033 + change.view(torch.int16) * 27145
        return _truncate_with(rounded.float().add_(change), noise.int(), rounded.dtype).to(rounded.dtype)

    @staticmethod
    def backward(_: object, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def _truncate_with(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding, in place: add the integers `noise` to the bits that `dtype` drops, and then clear those."""
    bits = values.view(torch.int32).clamp_(max=_NAN)  # CUDA's NaN has every bit set, and would overflow to zero.
    return bits.add_(noise.bitwise_and_(_DROPPED[dtype])).bitwise_and_(~_DROPPED[dtype]).view(torch.float32)
