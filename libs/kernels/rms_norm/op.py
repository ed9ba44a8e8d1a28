"""RMSNorm, with the residual add fused: the reference and the PyTorch path."""

from typing import Any

import torch
from torch import Tensor

from libs.kernels.op import Op, Random, accumulation_dtype


def reference(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
    total = x if residual is None else x + residual
    wide = total.to(accumulation_dtype(x.dtype))
    y = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)
    return y if residual is None else (y, total)


def pytorch(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
    if torch.compiler.is_compiling() or x.numel() == 0:
        return reference(x, residual, weight, eps)
    total = x if residual is None else x + residual
    if x.is_cpu:
        y = _CpuRMSNorm.apply(total, weight, eps)
    else:
        # torch fuses this on a GPU, provided that the input and the weight have the same dtype.
        y = torch.rms_norm(total, weight.shape, weight.to(x.dtype), eps).to(x.dtype)
    return y if residual is None else (y, total)


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU torch fuses LayerNorm but not RMSNorm, so backward uses LayerNorm's kernel and corrects it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(accumulation_dtype(x.dtype))
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        rstd = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return (wide * rstd).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, rstd = ctx.saved_tensors
        dy, weight = dy.to(rstd.dtype).contiguous(), weight.to(rstd.dtype)
        mean, wanted = torch.zeros_like(rstd), [True, ctx.needs_input_grad[1], False]
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward.default(
            dy, x.to(rstd.dtype), weight.shape, mean, rstd.contiguous(), weight, None, wanted
        )
        # Given a mean of zero, LayerNorm's dx is RMSNorm's minus rstd * mean(dy * weight). Add that term back.
        row_sums = torch.mv(dy.view(-1, x.shape[-1]), weight).view(rstd.shape)
        return dx.add_(row_sums.mul_(rstd), alpha=1 / x.shape[-1]), dweight, None


def triton(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
    from libs.kernels.rms_norm.kernel import RMSNorm

    return RMSNorm.apply(x, residual, weight, eps)


def example(
    random: Random, dtype: torch.dtype, weight_dtype: torch.dtype, width: int, has_residual: bool
) -> tuple[Any, ...]:
    residual = random(19, width, dtype=dtype) if has_residual else None
    return random(19, width, dtype=dtype), residual, random(width, dtype=weight_dtype), 1e-2


OP = Op("rms_norm", reference, pytorch, triton, example, inductor_is_faster=True)
