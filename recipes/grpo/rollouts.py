"""From scored samples to a training batch, and the figures that describe the samples."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from config import Settings
from libs.data import Batch, Branch, Group, Prompt, pack_groups
from libs.generation import Answer, episode_metrics
from libs.parallel import Mesh

logger = logging.getLogger(__name__)

_WATCHED_STEPS = 5


def training_batch(
    prompts: Sequence[Prompt],
    answers: list[list[Answer]],
    advantages: list[list[float]],
    settings: Settings,
    mesh: Mesh,
) -> Batch:
    """The samples, on the ids that were sampled. Those of one prompt share it, so it is computed once in a pass."""
    samples = [
        sample
        for prompt, group, values in zip(prompts, answers, advantages, strict=True)
        for answer, advantage in zip(group, values, strict=True)
        if answer.stopped or not settings.mask_truncated
        for sample in _groups_of(prompt, answer, advantage, settings)
    ]
    # A sample with no advantage adds nothing to the policy's gradient. It is not run, but it still counts in the mean.
    has_other_terms = settings.beta or settings.balance_loss_weight
    useful = [each for each in samples if each.values["advantage"][0] or has_other_terms]
    values: dict[str, Any] = {"advantage": [0.0], "length": [1], "sampler_log_probs": [np.zeros(0)]}
    nothing = Group([Branch(np.zeros(2, int), np.zeros(2, bool))], values)
    batch = pack_groups(useful or [nothing], settings.batching(mesh), settings.share_prefixes)
    branches = [branch for each in samples for branch in each.branches]
    tokens = sum(int(branch.trained.sum()) for branch in branches)
    share_run = batch.tokens / tokens if batch.tokens else 1.0
    return replace(
        batch,
        micro_batches=[micro_batch | {"memory": {}, "share_run": share_run} for micro_batch in batch.micro_batches],
        tokens=tokens,
        input_tokens=sum(len(branch.ids) for branch in branches),
        examples=sum(map(len, answers)),
    )


def _groups_of(prompt: Prompt, answer: Answer, advantage: float, settings: Settings) -> list[Group]:
    """An episode's branches may go to different micro-batches, unless GSPO needs one ratio for them all."""
    branches = answer.branches(prompt.ids)
    ends = np.cumsum([branch.trained.sum() for branch in branches], dtype=int)
    log_probs = np.split(np.array(answer.log_probs), ends[:-1])
    size = max(1, len(branches)) if settings.loss == "gspo" and settings.updates_per_batch > 1 else 1
    same: dict[str, Any] = {"advantage": [advantage] * size, "length": [sum(answer.sampled)] * size}
    return [
        Group(branches[at : at + size], same | {"sampler_log_probs": log_probs[at : at + size]})
        for at in range(0, len(branches), size)
    ]


class Monitor:
    """Sums up a step's samples for the log, and warns once if they leave little to learn from."""

    def __init__(self, settings: Settings) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=_WATCHED_STEPS)
        self._warnings = {
            ("equal_rewards", 0.9): "In nearly every group, all samples get the same reward, so they teach nothing. "
            "The task may be too hard or too easy. Read completions.jsonl, and check the reward function.",
            ("truncated", 0.5): f"Most samples are cut off at --max_new_tokens {settings.max_new_tokens}"
            f"{', --max_turns or --seq_len' * settings.has_episodes}. Raise it, unless you want the model to learn "
            "to stop sooner.",
            ("sampler_gap", 0.5): "The samples' probabilities are far from the trainer's: see sampler_gap. Check that "
            "the server still has this run's base model, or lower --learning_rate.",
        }

    def metrics(
        self, answers: list[list[Answer]], rewards: list[list[float | None]], updates: list[dict[str, float]]
    ) -> dict[str, float]:
        samples = [answer for group in answers for answer in group]
        tokens = sum(sum(answer.sampled) for answer in samples)
        known = [[reward for reward in group if reward is not None] for group in rewards]
        metrics = {
            "reward_std": fmean(stdev(group) if len(group) > 1 else 0 for group in known),
            "equal_rewards": fmean(len(set(group)) < 2 for group in known),
            "completion_tokens": tokens / len(samples),
            "truncated": fmean(not answer.stopped for answer in samples),
            "entropy": -sum(answer.log_prob for answer in samples) / tokens,  # Estimated from the sampled tokens.
        } | episode_metrics(answers)
        metrics |= {name: fmean(update[name] for update in updates) for name in updates[0]}
        self._recent.append(metrics)
        for name, limit in list(self._warnings):
            if len(self._recent) == _WATCHED_STEPS and fmean(step[name] for step in self._recent) > limit:
                logger.warning("%s", self._warnings.pop((name, limit)))
        return metrics
