"""The divergence between the student's and the teacher's next-token distributions, at every token of an answer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from config import Settings
from libs.data import MicroBatch
from libs.kernels import Logits
from libs.models import CausalLM
from libs.training import per_token


def kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first ‖ second). Both are log-probabilities: [tokens, vocabulary] -> [tokens]."""
    return (first.exp() * (first - second)).sum(-1)


def divergence(student: Tensor, teacher: Tensor, settings: Settings) -> Tensor:
    match settings.loss:
        case "reverse_kl":  # Gu et al., 2023: the student avoids what the teacher would not say.
            return kl(student, teacher)
        case "forward_kl":  # Hinton et al., 2015: the student covers all that the teacher might say.
            return kl(teacher, student)
        case "jsd":  # Agarwal et al., 2023: each is compared with a mixture of the two, so the loss is bounded.
            mixture = torch.logaddexp(student + math.log(1 - settings.beta), teacher + math.log(settings.beta))
            return (1 - settings.beta) * kl(student, mixture) + settings.beta * kl(teacher, mixture)


def distillation_loss(
    model: nn.Module, micro_batch: MicroBatch, student: CausalLM, teacher: CausalLM, vocab_size: int, settings: Settings
) -> Any:
    """`model` is `student` inside the engine's wrapper. Ids from `vocab_size` on are padding, and are left out."""
    forest, temperature = micro_batch["forest"], settings.temperature
    counts = forest.target_counts  # [targets] A prediction that several answers share is computed once.

    # The fused head computes these three formulas without holding the logits. To change one, give it a new name.
    beta = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": settings.beta}.get(settings.loss)
    if beta is not None and student.fuses_head and teacher.fuses_head:
        with torch.no_grad():
            of_teacher = teacher(forest, lambda logits: logits, temperature=temperature)

        def fused(of_student: Logits) -> Tensor:
            return student.kernels.linear_divergence(of_student, of_teacher, counts, beta=beta, vocab_size=vocab_size)

        return per_token(model(forest, fused, temperature=temperature))

    with torch.no_grad():
        wanted = teacher(forest, "logits", temperature=temperature)[:, :vocab_size].log_softmax(-1)
    found = model(forest, "logits", temperature=temperature)[:, :vocab_size].log_softmax(-1)
    # The engine divides by the whole step's tokens, so no micro-batch size can change the result.
    return per_token(divergence(found, wanted, settings) * counts)
