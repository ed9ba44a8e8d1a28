"""A linear head and the log-probability of each target, without ever holding all the logits.

The summed loss in op.py computes its gradients during the forward pass. That is impossible here, because each token's
incoming gradient is known only in the backward pass. So forward computes just the log-probabilities, and backward runs
op.py's loop again with the incoming gradients as loss weights. That takes four matmuls instead of three.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.cross_entropy.op import IGNORED, input_gradients, loss_and_gradients, operator_options, plain_logits
from libs.kernels.cross_entropy.op import example as loss_example
from libs.kernels.op import Op, Random


def reference(
    hidden: Tensor, weight: Tensor, targets: Tensor, logit_scale: float, logit_cap: float | None = None
) -> Tensor:
    logits = plain_logits(hidden, weight, logit_scale, logit_cap)
    losses = F.cross_entropy(logits.reshape(-1, weight.shape[0]), targets.flatten(), reduction="none")
    return -losses.view(targets.shape)


def _apply(use_triton: bool, hidden: Tensor, weight: Tensor, targets: Tensor, *head: Any) -> Tensor:
    rows, flat_targets = hidden.reshape(-1, hidden.shape[-1]), targets.flatten().long()
    return _LinearLogProbs.apply(rows, weight, flat_targets, use_triton, *operator_options(*head)).view(targets.shape)


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, use_triton: bool, *options: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.dtypes, ctx.rows = (hidden.dtype, weight.dtype), weight.shape[0]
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
        return input_gradients(ctx, dhidden, dweight, factor)


def example(random: Random, *shape_class: Any) -> tuple[Any, ...]:
    hidden, weight, targets, _, logit_scale, logit_cap = loss_example(random, *shape_class)
    return hidden, weight, targets, logit_scale, logit_cap


OP = Op("linear_log_probs", reference, partial(_apply, False), partial(_apply, True), example)
