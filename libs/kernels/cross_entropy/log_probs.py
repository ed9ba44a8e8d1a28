"""A linear head and the log-probability of each target, without ever holding all the logits.

The summed loss in op.py computes its gradients during the forward pass. That is impossible here, because each token's
incoming gradient is known only in the backward pass. So forward computes just the log-probabilities, and backward runs
op.py's loop again with the incoming gradients as loss weights. That takes four matmuls instead of three.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.cross_entropy.op import IGNORED, loss_and_gradients, plain_logits, scaled
from libs.kernels.cross_entropy.op import example as loss_example
from libs.kernels.op import Op, Random


def reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, logit_scale: float, logit_cap: float | None = None
) -> Tensor:
    logits = plain_logits(hidden, weight, logit_scale, logit_cap)
    losses = F.cross_entropy(logits.reshape(-1, weight.shape[0]), targets.flatten(), reduction="none")
    return -losses.view(targets.shape)


def _apply(
    use_triton: bool,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    logit_scale: float,
    logit_cap: float | None = None,
    vocab_start: int = 0,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    if vocab_size is None and group is None:
        vocab_size = weight.shape[0]
    logit_cap = None if logit_cap is None else float(logit_cap)
    options = (float(logit_scale), logit_cap, vocab_start, vocab_size, None if group is None else group.group_name)
    rows, flat_targets = hidden.reshape(-1, hidden.shape[-1]), targets.flatten().long()
    return _LinearLogProbs.apply(rows, weight, flat_targets, use_triton, *options).view(targets.shape)


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, use_triton: bool, *options: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.use_triton, ctx.options = use_triton, options
        _, losses, *_ = loss_and_gradients(hidden, weight, targets, None, *options, False, False, use_triton)
        return torch.where(targets == IGNORED, 0, -losses)

    @staticmethod
    def backward(ctx: Any, dlog_probs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        wants_dhidden, wants_dweight = ctx.needs_input_grad[:2]
        targets = targets.masked_fill(dlog_probs == 0, IGNORED)  # A CPU then skips those tokens.
        _, _, dhidden, dweight, factor = loss_and_gradients(
            hidden, weight, targets, -dlog_probs, *ctx.options, wants_dhidden, wants_dweight, ctx.use_triton
        )
        if len(dweight) > len(weight):  # It is padded to an aligned size.
            dweight = dweight[: len(weight)]
        return (
            scaled(dhidden, factor, hidden.dtype, ctx.use_triton) if wants_dhidden else None,
            scaled(dweight, factor, weight.dtype, ctx.use_triton) if wants_dweight else None,
            *[None] * (2 + len(ctx.options)),
        )


def example(random: Random, *shape_class: Any) -> tuple[Any, ...]:
    hidden, weight, targets, _, logit_scale, logit_cap = loss_example(random, *shape_class)
    return hidden, weight, targets, logit_scale, logit_cap


def pytorch(*args: Any) -> Tensor:
    return _apply(False, *args)


def triton(*args: Any) -> Tensor:
    return _apply(True, *args)


OP = Op("linear_log_probs", reference, pytorch, triton, example)
