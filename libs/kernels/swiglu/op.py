"""SwiGLU, silu(gate) * up: the reference and the PyTorch path. Backward recomputes silu(gate)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.op import Op, Random


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def pytorch(gate: Tensor, up: Tensor) -> Tensor:
    return reference(gate, up) if torch.compiler.is_compiling() else _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    """Saves two tensors for backward where autograd would save three, and allocates no temporary tensors."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate = dy * up
        torch.ops.aten.silu_backward.grad_input(dgate, gate, grad_input=dgate)
        return dgate, F.silu(gate).mul_(dy)


def triton(gate: Tensor, up: Tensor) -> Tensor:
    from libs.kernels.swiglu.kernel import SwiGLU

    return SwiGLU.apply(gate, up)


def example(random: Random, dtype: torch.dtype, width: int, joined: bool = False) -> tuple[Any, ...]:
    if joined:
        return random(5, 2 * width, dtype=dtype).chunk(2, 1)
    return random(5, width, dtype=dtype), random(5, width, dtype=dtype)


OP = Op("swiglu", reference, pytorch, triton, example, inductor_is_faster=True)
