"""op.py's `divergence_step` in Triton. The matmuls around it are cuBLAS's.

A program takes one row of both models' logits. It finds their log-sum-exps, then the divergence, and then writes the
gradient over the student's logits. That last pass goes backwards, so that it starts on what is still in the L2 cache.
"""

# Triton reads a kernel's annotations as its own types, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.cross_entropy.kernel import log_sum_exp
from libs.kernels.launch import launch, power_of_two
from libs.kernels.triton_math import capped

_BLOCK, _LOGITS_PER_WARP = 4096, 256
_REGISTERS = 128  # Left to itself, the assembler stops at 64 and spills.


@triton.jit
def _load(row_ptr, column, cap, WIDTH: tl.constexpr):
    # The load is masked by the aligned width: an odd bound would split it into single elements.
    return capped(tl.load(row_ptr + column, column < WIDTH, 0.0).to(tl.float32), cap)


@triton.jit
def _log_mixture(found, wanted, beta):
    top = tl.maximum(found, wanted)
    return top + tl.log((1 - beta) * tl.exp(found - top) + beta * tl.exp(wanted - top))


@triton.jit
def _kernel(
    logits_ptr, teacher_ptr, gains_ptr, losses_ptr, beta, cap, teacher_cap,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, TEACHER_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    FORWARD: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits_ptr, teacher_ptr = logits_ptr + row * WIDTH, teacher_ptr + row * TEACHER_WIDTH
    log_sum = log_sum_exp(logits_ptr, cap, COLUMNS, WIDTH, BLOCK)
    teacher_log_sum = log_sum_exp(teacher_ptr, teacher_cap, COLUMNS, TEACHER_WIDTH, BLOCK)

    # Each model's KL divergence from the other model, or from the mixture.
    of_student, of_teacher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        found = _load(logits_ptr, column, cap, WIDTH) - log_sum
        wanted = _load(teacher_ptr, column, teacher_cap, TEACHER_WIDTH) - teacher_log_sum
        other = found if FORWARD else (wanted if REVERSE else _log_mixture(found, wanted, beta))
        if not FORWARD:
            p = tl.where(column < COLUMNS, tl.exp(found), 0.0)
            of_student, mass = of_student + p * (found - other), mass + p
        if not REVERSE:
            of_teacher += tl.where(column < COLUMNS, tl.exp(wanted) * (wanted - other), 0.0)
    share = 1.0 if FORWARD or REVERSE else 1 - beta
    # Rounding leaves the mass a little off 1. Where one token has it all, that error would be its whole gradient.
    student_kl = 0.0 if FORWARD else tl.sum(of_student, 0) / tl.sum(mass, 0)
    tl.store(losses_ptr + row, share * student_kl + (1.0 if FORWARD else 1 - share) * tl.sum(of_teacher, 0))

    if gains_ptr is not None:
        gain = share * tl.load(gains_ptr + row)
        tl.debug_barrier()  # every thread has read the row before any overwrites it
        for step in range(0, WIDTH, BLOCK):
            column = ((WIDTH - 1) // BLOCK * BLOCK - step) + tl.arange(0, BLOCK)
            x = _load(logits_ptr, column, cap, WIDTH)
            found = x - log_sum
            wanted = _load(teacher_ptr, column, teacher_cap, TEACHER_WIDTH) - teacher_log_sum
            if FORWARD:
                gradient = tl.exp(found) - tl.exp(wanted)
            else:
                other = wanted if REVERSE else _log_mixture(found, wanted, beta)
                gradient = tl.exp(found) * (found - other - student_kl)
            if cap is not None:
                gradient *= (cap - x) * (cap + x) * (1 / (cap * cap))
            tl.store(logits_ptr + column, tl.where(column < COLUMNS, gradient * gain, 0.0), column < WIDTH)


def divergence_step(
    logits: Tensor,
    teacher_logits: Tensor,
    gains: Tensor | None,
    columns: int,
    beta: float,
    cap: float | None,
    teacher_cap: float | None,
) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    block = min(_BLOCK, max(_LOGITS_PER_WARP, power_of_two(columns)))
    launch(
        _kernel, (len(logits),), logits, teacher_logits, gains, losses, beta, cap, teacher_cap,
        COLUMNS=columns, WIDTH=logits.shape[1], TEACHER_WIDTH=teacher_logits.shape[1], BLOCK=block,
        FORWARD=beta == 0, REVERSE=beta == 1, num_warps=block // _LOGITS_PER_WARP, maxnreg=_REGISTERS,
    )  # fmt: skip
    return losses
