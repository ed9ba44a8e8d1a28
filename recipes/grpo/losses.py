"""The advantages, and the policy-gradient losses.

All losses start from each sampled token's probability ratio, r = π(token) / π_old(token), where π_old is the model
before the batch's first update. They differ in how they limit that ratio, and in what they average over.
"""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor, nn

from config import Settings
from libs.data import MicroBatch
from libs.training import Loss, per_example, per_token


def advantages_of(rewards: Sequence[float | None]) -> list[float]:
    """How much better each of one prompt's samples is than the others, in standard deviations."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, std = fmean(known), stdev(known)
    return [0.0 if reward is None else (reward - mean) / (std + 1e-4) for reward in rewards]


def token_log_probs(model: nn.Module, micro_batch: MicroBatch, settings: Settings) -> Tensor:
    """[sampled tokens] At the sampling temperature, since that is the distribution that they were drawn from."""
    return model(micro_batch["forest"], output="log_probs", temperature=settings.temperature)


def policy_loss(model: nn.Module, micro_batch: MicroBatch, settings: Settings) -> Loss:
    forest = micro_batch["forest"]
    branch_of = forest.trained_branches  # [sampled tokens] A sample is one branch, unless it is an episode that forks.
    log_probs, advantages = token_log_probs(model, micro_batch, settings), micro_batch["advantage"][branch_of]
    # In a batch's first update the model still is π_old. So that pass gives the old values, at no extra cost.
    old_log_probs = micro_batch["memory"].setdefault("old_log_probs", log_probs.detach())
    log_ratio, gap = log_probs - old_log_probs, old_log_probs - micro_batch["sampler_log_probs"]

    ratio = log_ratio.exp()
    if settings.loss == "gspo":  # Zheng et al., 2025: one ratio for a whole sample, the geometric mean of its tokens'.
        same = micro_batch["group_ids"][:, None] == micro_batch["group_ids"]  # [branches, branches]
        sums, counts = ((same * each).sum(1) for each in (forest.sum_per_branch(log_ratio), forest.trained_counts))
        ratio = (sums / counts.clamp(min=1)).exp()[branch_of]
    lowest, highest = settings.ratio_limits
    if settings.loss == "cispo":  # MiniMax, 2025: the ratio is only a weight, so a clipped token still has a gradient.
        losses = -ratio.detach().clamp(max=highest) * advantages * log_probs
    else:  # PPO's objective: a token stops learning once it has moved far enough in the wanted direction.
        losses = -torch.minimum(ratio * advantages, ratio.clamp(lowest, highest) * advantages)

    metrics = {"sampler_gap": per_token(gap.abs() / micro_batch["share_run"])}  # A mean over the tokens that are run.
    if settings.beta:
        # Schulman's k3 estimate of the KL divergence from the reference. The ratio makes its gradient unbiased.
        difference = micro_batch["reference"] - log_probs
        kl = (difference.exp() - difference - 1) * log_ratio.exp()
        losses, metrics = losses + settings.beta * kl, metrics | {"kl": per_token(kl)}
    if settings.sampler_url:
        # The server drew the token, with older weights and other kernels. The importance ratio π_old / π_server
        # corrects for that. Truncating it (Ionides, 2008) keeps one rare token from taking over the step.
        losses = losses * gap.exp().clamp(max=settings.max_sampler_ratio).to(losses.dtype)

    # The engine divides by the whole step's tokens or samples, so no micro-batch size can change the result.
    match settings.loss:
        case "dapo" | "cispo":  # Yu et al., 2025: every token counts the same.
            loss = per_token(losses)
        case "grpo" | "gspo":  # Shao et al., 2024: every sample counts the same, however long it is.
            loss = per_example(losses / micro_batch["length"][branch_of])
        case "dr_grpo":  # Liu et al., 2025: divide by a constant, so that no length is favoured.
            loss = per_example(losses / settings.max_new_tokens)
    return Loss(loss, metrics=metrics)
