"""bitsandbytes' NF4 format, with a matrix's codes and scales in one tensor of bytes.

Each block of 64 weights has one fp32 scale, and each weight is one of 16 values times that scale: 4.5 bits a weight.
A packed matrix is all of its codes, two to a byte, followed by all of its scales. Because it is a single plain tensor,
FSDP2 shards and gathers it like any other parameter. A stack of matrices is packed as [matrices, bytes].
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.op import custom_op
from libs.models.nf4.imports import import_bitsandbytes, require_bitsandbytes

BLOCK = 64
_CODE_BYTES, _SCALE_BYTES = BLOCK // 2, 4
BYTES_PER_WEIGHT = (_CODE_BYTES + _SCALE_BYTES) / BLOCK

_QUANTIZED_AT_A_TIME = 2**22  # On a CPU, bitsandbytes makes several fp32 copies of what it is given.


@cache
def _operators() -> Any:
    require_bitsandbytes()
    import_bitsandbytes()
    return torch.ops.bitsandbytes


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], math.ceil(shape[-2] * shape[-1] / BLOCK) * (_CODE_BYTES + _SCALE_BYTES)


def quantize(weight: Tensor, device: torch.device | None = None) -> Tensor:
    """weight: [..., rows, columns] -> [..., bytes]. The work is done on `device`, a piece at a time."""
    if weight.ndim > 2:
        return torch.stack([quantize(matrix, device) for matrix in weight])
    codes, scales = [], []
    for piece in weight.flatten().split(_QUANTIZED_AT_A_TIME):
        blocks = F.pad(piece.to(device), (0, -len(piece) % BLOCK))
        code, scale = _operators().quantize_4bit(blocks, BLOCK, "nf4", torch.uint8)
        codes.append(code.flatten())
        scales.append(scale.view(torch.uint8))
    return torch.cat(codes + scales).to(weight.device)


def _split(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales, as bitsandbytes takes them. For a single matrix, both are views."""
    size = packed.shape[-1] // (_CODE_BYTES + _SCALE_BYTES) * _CODE_BYTES
    return packed[..., :size].reshape(-1, 1), packed[..., size:].flatten().view(torch.float32)


@custom_op("nf4_dequantize", lambda packed, shape, dtype: packed.new_empty(shape, dtype=dtype))
def dequantize(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    codes, scales = _split(packed)
    values = _operators().dequantize_4bit(codes, scales, BLOCK, "nf4", (len(scales), BLOCK), dtype)
    return values.view(*shape[:-2], -1)[..., : shape[-2] * shape[-1]].reshape(shape)


def _empty_product(x: Tensor, packed: Tensor, shape: Sequence[int], transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[0 if transposed else 1])


@custom_op("nf4_matmul", _empty_product)
def matmul(x: Tensor, packed: Tensor, shape: Sequence[int], transposed: bool) -> Tensor:
    """`x @ weight`, or `x @ weight.T` if `transposed`, in the type of `x`.

    This is one operator so that torch.compile cannot keep the dequantized weight from the forward pass for backward.
    """
    if transposed and shape[1] % BLOCK == 0 and x.numel():  # For a few rows, a GPU multiplies the codes directly.
        codes, scales = _split(packed)
        return _operators().gemm_4bit(x.contiguous(), codes, shape, scales, BLOCK, "nf4")
    weight = dequantize(packed, shape, x.dtype)
    return x @ (weight.T if transposed else weight)
