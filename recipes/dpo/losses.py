"""The preference losses. Each gives one loss for each pair of a micro-batch or, in KTO, for each labelled answer.

With y a prompt's answer, π the model in training and π_ref the reference model, an answer's *reward* is

    beta * (log π(y) - log π_ref(y))      for sigmoid, ipo, hinge and kto
    beta * log π(y) / |y|                 for simpo and orpo, which need no reference model
"""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Settings
from libs.data import Batch, MicroBatch
from libs.training import Engine, Loss, per_example


def preference_loss(model: nn.Module, micro_batch: MicroBatch, settings: Settings) -> Loss:
    forest, beta, per_answer = micro_batch["forest"], settings.beta, partial(_per_answer, micro_batch)
    # The prompt is in the forest once, and both answers attend to it. Only the answers' tokens are scored.
    log_probs = per_answer(forest.sum_per_branch(model(forest, output="log_probs")))
    lengths = per_answer(forest.trained_counts)
    mean_log_probs = log_probs / lengths
    rewards = beta * (log_probs - per_answer(micro_batch["reference"]) if settings.has_reference else mean_log_probs)
    margins = _margin(rewards)

    match settings.loss:
        case "sigmoid":  # DPO (Rafailov et al., 2023)
            losses = -F.logsigmoid(margins)
        case "hinge":  # SLiC's loss (Zhao et al., 2023), on DPO's rewards
            losses = F.relu(1 - margins)
        case "ipo":  # Azar et al., 2023. The log-ratios are averaged over each answer's tokens, as in TRL.
            losses = (_margin(rewards / beta / lengths) - 1 / (2 * beta)) ** 2
        case "simpo":  # Meng et al., 2024
            losses = -F.logsigmoid(margins - settings.simpo_gamma)
        case "orpo":  # Hong et al., 2024. The odds of an answer are p / (1 - p), where p is its mean token's.
            log_odds = mean_log_probs - torch.log(-torch.expm1(mean_log_probs.clamp(max=-1e-7)))
            losses = -beta * F.logsigmoid(_margin(log_odds))
    losses = losses - settings.chosen_weight * mean_log_probs[:, 0]  # Plain fine-tuning on the chosen answer.

    # The engine divides each sum by the whole step's number of pairs, so no micro-batch size can change the result.
    metrics = {"chosen": rewards[:, 0], "rejected": rewards[:, 1], "margin": margins, "accuracy": margins > 0}
    return Loss(per_example(losses), metrics={f"reward_{name}": per_example(each) for name, each in metrics.items()})


def kto_loss(model: nn.Module, micro_batch: MicroBatch, settings: Settings, totals: Tensor) -> Loss:
    """KTO (Ethayarajh et al., 2024): a good answer's reward should lie above beta * KL, and a bad answer's below.

    A labelled answer is a pair with one side empty. The loss of a whole pair is the mean of its two answers'.
    """
    forest, beta, per_answer = micro_batch["forest"], settings.beta, partial(_per_answer, micro_batch)
    log_ratio, mismatches, examples, *answers = totals
    kl = (log_ratio / mismatches).clamp(min=0)

    log_probs = per_answer(forest.sum_per_branch(model(forest, output="log_probs")))
    lengths = per_answer(forest.trained_counts)
    rewards = beta * (log_probs - per_answer(micro_batch["reference"]))
    good = settings.desirable_weight * torch.sigmoid(beta * kl - rewards[:, 0])
    bad = settings.undesirable_weight * torch.sigmoid(rewards[:, 1] - beta * kl)
    losses = (torch.stack([good, bad], dim=1) * (lengths > 0)).sum(1) / (lengths > 0).sum(1)
    losses = losses - settings.chosen_weight * log_probs[:, 0] / lengths[:, 0].clamp(min=1)

    # The engine divides by the number of examples, and each mean reward is over the answers of its own kind.
    # With none of a kind, that is 0 / 0, which the log writes as null.
    chosen, rejected = (rewards[:, side] * examples / count for side, count in enumerate(answers))
    metrics = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
    metrics["kl"] = kl.expand(len(losses))
    return Loss(per_example(losses), metrics={name: per_example(each) for name, each in metrics.items()})


def kto_totals(engine: Engine, batches: Iterable[Batch]) -> Tensor:
    """What `kto_loss` needs to know of all of `batches`, on all ranks. This takes a pass without gradients.

    The KL divergence is estimated from mismatched answers: each prompt with the answer of the example before it.
    """

    def sums(model: nn.Module, micro_batch: MicroBatch) -> Tensor:
        forest, reference = micro_batch["mismatched"], micro_batch["mismatched_reference"]
        log_ratios = forest.sum_per_branch(model(forest, output="log_probs")) - reference
        has_answer = _per_answer(micro_batch, micro_batch["forest"].trained_counts) > 0
        counts = (torch.ones_like(log_ratios), has_answer.any(1), *has_answer.T)
        return torch.stack([each.float().sum() for each in (log_ratios, *counts)])

    mine = [each for batch in batches for each in engine.predict(batch, sums)]
    return engine.mesh.dp_cp.sum(torch.stack(mine).sum(0))


def _per_answer(micro_batch: MicroBatch, values: Tensor) -> Tensor:
    """values: [branches] -> [pairs, 2], the sums for the chosen and the rejected answer."""
    sums = values.new_zeros(2 * len(micro_batch["pairs"]))
    return sums.index_add(0, micro_batch["answer_ids"], values).view(-1, 2)


def _margin(values: Tensor) -> Tensor:
    """values: [pairs, 2] -> [pairs], the chosen answer's value minus the rejected answer's."""
    return values[:, 0] - values[:, 1]
