"""GPT-2's tanh GELU and the linear layer after it, tuned for a CPU. Backward recomputes the activation.

torch's tanh is slow on a CPU, so this uses the identity 0.5 * (1 + tanh(u / 2)) = sigmoid(u). It works on a few rows at
a time, so that they stay in the CPU's cache. There is no Triton kernel: on a GPU, torch.compile fuses the plain
formula.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# gelu(x) = x * sigmoid(x * (_LINEAR + _CUBIC * x²))
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_CHUNK_ELEMENTS = 2**17


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Only for fp32. In 16 bits, each of _GeluLinear's many small operations would add a rounding error.
    in_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if torch.compiler.is_compiling() or not (x.is_cpu and in_fp32):
        return F.linear(F.gelu(x, approximate="tanh"), weight, bias)
    return _GeluLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


class _GeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """x: [tokens, inner] -> [tokens, width]"""
        ctx.save_for_backward(x, weight)
        activation, linear = x.new_empty(x.shape), x.new_tensor(_LINEAR)
        for rows, out in _chunks(x, activation):
            torch.addcmul(linear, rows, rows, value=_CUBIC, out=out).mul_(rows).sigmoid_().mul_(rows)
        return F.linear(activation, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        dx, activation = dy @ weight, x.new_empty(x.shape)
        linear, one = x.new_tensor(_LINEAR), x.new_ones(())
        for rows, out, gradient in _chunks(x, activation, dx):
            sigmoid = torch.addcmul(linear, rows, rows, value=_CUBIC).mul_(rows).sigmoid_()
            torch.mul(rows, sigmoid, out=out)
            slope = torch.addcmul(linear, rows, rows, value=3 * _CUBIC).mul_(out)
            gradient.mul_(slope.lerp_(one, sigmoid))  # sigmoid + slope * (1 - sigmoid)
        return dx, dy.T @ activation, dy.sum(0)


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _CHUNK_ELEMENTS // tensors[0].shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
