"""The divergence between a student's and a teacher's distributions, without ever holding all of either's logits.

This is the loop of cross_entropy/op.py, with a chunk of the teacher's logits beside each of the student's. With the
student's probabilities p, the teacher's q, and the mixture m = (1 - beta) p + beta q:

    beta      loss                                         gradient for the student's logits
    0         KL(q ‖ p)                                    p - q
    1         KL(p ‖ q)                                    p (log p - log q - KL(p ‖ q))
    between   beta KL(q ‖ m) + (1 - beta) KL(p ‖ m)        (1 - beta) p (log p - log m - KL(p ‖ m))
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from libs.kernels.cross_entropy import op as head
from libs.kernels.matmul import pieces
from libs.kernels.op import Op, Random, accumulation_dtype

# A logit's gradient is at most a quarter of the range of the log-ratios. With this, float16 holds a range of 1,000.
_LARGEST_GRADIENT = 64


class Logits(NamedTuple):
    """Logits that have not been computed: `scale * hidden @ weight.T`, and then `cap * tanh(that / cap)`."""

    hidden: Tensor
    """[tokens, width]"""
    weight: Tensor
    """[vocabulary, width]"""
    scale: float = 1.0
    cap: float | None = None


def reference(*args: Any) -> Tensor:
    """`args` are the fields of the student's `Logits`, those of the teacher's, the weights, beta and vocab_size."""
    student, teacher, (weights, beta, vocab_size) = Logits(*args[:4]), Logits(*args[4:8]), args[8:]
    teacher = teacher._replace(hidden=teacher.hidden.to(student.hidden.dtype))
    p, q = (head.plain_logits(*each)[:, :vocab_size].log_softmax(1) for each in (student, teacher))

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return ((first.exp() * (first - second)).sum(1) * weights).sum()

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    m = torch.logaddexp(p + math.log(1 - beta), q + math.log(beta))
    return beta * kl(q, m) + (1 - beta) * kl(p, m)


def divergence_step(
    logits: Tensor,
    teacher_logits: Tensor,
    gains: Tensor | None,
    columns: int,
    beta: float,
    cap: float | None,
    teacher_cap: float | None,
) -> Tensor:
    """Each row's divergence. `logits` become their gradient times `gains`, if given, and `teacher_logits` are spoilt.

    Both are [rows, >= columns]. kernel.py has the same step in Triton.
    """
    found, wanted = _capped(logits[:, :columns], cap), _capped(teacher_logits[:, :columns], teacher_cap)
    tanh_squared = None if cap is None else (found / cap).square_()
    found, wanted = found.log_softmax(1), wanted.log_softmax(1)
    if beta == 0:
        gap = wanted - found
        losses = gap.mul_(wanted.exp_()).sum(1)
        gradient = found.exp_().sub_(wanted)
    else:
        other = wanted if beta == 1 else torch.logaddexp(found + math.log(1 - beta), wanted + math.log(beta))
        gradient = (found - other).mul_(found.exp_())
        losses = gradient.sum(1)
        gradient.addcmul_(found, losses[:, None], value=-1)
        if beta < 1:
            losses = torch.lerp(losses, (wanted - other).mul_(wanted.exp_()).sum(1), beta)
            gradient.mul_(1 - beta)
    if gains is not None:
        if tanh_squared is not None:
            gradient.addcmul_(gradient, tanh_squared, value=-1)
        torch.mul(gradient, gains[:, None], out=logits[:, :columns])
        logits[:, columns:] = 0
    return losses


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    wide = logits.to(accumulation_dtype(logits.dtype))
    return wide if cap is None else wide.div_(cap).tanh_().mul_(cap)


class _LinearDivergence(head.LinearCrossEntropy):
    """Like that loss, it computes its gradients in the forward pass. So the backward pass is the same."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *args: Any) -> Tensor:
        scale, cap, teacher, weights, beta, columns, *wants, use_triton = args
        step = divergence_step
        if use_triton:
            from libs.kernels.divergence.kernel import divergence_step as step

        loss, losses, dhidden, dweight, factor = head.empty_outputs(hidden, weight, *wants, use_triton)
        ctx.dtypes, ctx.rows, ctx.use_triton = (hidden.dtype, weight.dtype), len(weight), use_triton
        if not len(hidden):
            ctx.save_for_backward(dhidden, dweight.zero_(), factor.zero_())
            return loss.zero_()
        weights = weights.to(loss.dtype).contiguous()
        gains, factor = head.gains_for(hidden, weights, factor.fill_(scale), _LARGEST_GRADIENT)
        size, nothing = head.chunk_rows(hidden, len(weight) + len(teacher.weight), None), dweight[:0]
        ours = head.logit_chunks(hidden, weight, scale, size, dhidden, dweight)
        theirs = head.logit_chunks(teacher.hidden, teacher.weight, teacher.scale, size, nothing, nothing)
        for (chunk, logits), (_, wanted) in zip(ours, theirs, strict=True):
            for piece in [slice(None)] if use_triton else pieces(logits):
                of_piece = gains[chunk][piece] if gains is not None and any(wants) else None
                losses[chunk][piece] = step(logits[piece], wanted[piece], of_piece, columns, beta, cap, teacher.cap)
        ctx.save_for_backward(dhidden, dweight, factor)
        return (losses * weights).sum()


def _apply(use_triton: bool, *args: Any) -> Tensor:
    student, teacher = Logits(*args[:4]), Logits(*args[4:8])
    wants = (torch.is_grad_enabled() and each.requires_grad for each in (student.hidden, student.weight))
    return _LinearDivergence.apply(*student, teacher, *args[8:], *wants, use_triton)


def example(random: Random, dtype: torch.dtype, weight_dtype: torch.dtype, *shape_class: Any) -> tuple[Any, ...]:
    rows, teacher_rows, vocab_size, is_capped, is_teacher_capped, is_forward, is_reverse = shape_class
    hidden, weight = random(4, 32, dtype=dtype), random(rows, 32, dtype=weight_dtype)
    teacher = random(4, 48, dtype=dtype).detach(), random(teacher_rows, 48, dtype=dtype).detach()
    weights = torch.tensor([1.0, 0.0, 3.0, 0.5], device=hidden.device)
    cap, teacher_cap = 3.0 if is_capped else None, 4.0 if is_teacher_capped else None
    beta = 0.0 if is_forward else 1.0 if is_reverse else 0.25
    return hidden, weight, 0.25, cap, *teacher, 0.125, teacher_cap, weights, beta, vocab_size


OP = Op("linear_divergence", reference, partial(_apply, False), partial(_apply, True), example)
