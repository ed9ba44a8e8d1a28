"""From prompts to samples, and from scored samples to a training batch.

`sample` is the only place that generates. To let the model call tools or play several turns, change that function:
the README has an example.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from config import Settings
from libs.data import Batch, Branch, Group, Prompt, pack_groups
from libs.generation import Answer, Generator, Sampling, answer_prompts
from libs.parallel import Mesh

logger = logging.getLogger(__name__)

_WATCHED_STEPS = 5


def sample(
    generator: Generator, tokenizer: Any, prompts: Sequence[Prompt], mesh: Mesh, sampling: Sampling, count: int
) -> list[list[Answer]]:
    """`count` answers to each prompt. Every rank calls this, and gets all of them."""
    ids, tools = [prompt.ids for prompt in prompts], [prompt.tools for prompt in prompts]
    return answer_prompts(generator, tokenizer, ids, mesh, sampling, count, tools)


def training_batch(
    prompts: Sequence[Prompt],
    answers: list[list[Answer]],
    advantages: list[list[float]],
    settings: Settings,
    mesh: Mesh,
) -> Batch:
    """The samples, on the ids that were sampled. Those of one prompt share it, so it is computed once in a pass."""
    samples = [
        Group([_branch(prompt, answer)], {"advantage": [advantage]})
        for prompt, group, values in zip(prompts, answers, advantages, strict=True)
        for answer, advantage in zip(group, values, strict=True)
        if answer.stopped or not settings.mask_truncated
    ]
    # A sample with no advantage adds nothing to the policy's gradient. It is not run, but it still counts in the mean.
    has_other_terms = settings.beta or settings.balance_loss_weight
    useful = [each for each in samples if each.values["advantage"][0] or has_other_terms]
    nothing = Group([Branch(np.zeros(2, int), np.zeros(2, bool))], {"advantage": [0.0]})
    batch = pack_groups(useful or [nothing], settings.batching(mesh), settings.share_prefixes)
    return replace(
        batch,
        micro_batches=[micro_batch | {"memory": {}} for micro_batch in batch.micro_batches],
        tokens=sum(int(each.branches[0].trained.sum()) for each in samples),
        input_tokens=sum(len(each.branches[0].ids) for each in samples),
        examples=sum(map(len, answers)),
    )


def _branch(prompt: Prompt, answer: Answer) -> Branch:
    return Branch(np.array(prompt.ids + answer.ids), np.array([False] * len(prompt.ids) + answer.sampled))


class Monitor:
    """Sums up a step's samples for the log, and warns once if they leave little to learn from."""

    def __init__(self, settings: Settings) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=_WATCHED_STEPS)
        self._warnings = {
            ("equal_rewards", 0.9): "In nearly every group, all samples get the same reward, so they teach nothing. "
            "The task may be too hard or too easy. Read completions.jsonl, and check the reward function.",
            ("truncated", 0.5): f"Most samples are cut off at --max_new_tokens {settings.max_new_tokens}. Raise it, "
            "unless you want the model to learn to stop sooner.",
        }

    def metrics(self, answers: list[list[Answer]], rewards: list[list[float | None]]) -> dict[str, float]:
        samples = [answer for group in answers for answer in group]
        tokens = sum(sum(answer.sampled) for answer in samples)
        known = [[reward for reward in group if reward is not None] for group in rewards]
        metrics = {
            "reward_std": fmean(stdev(group) if len(group) > 1 else 0 for group in known),
            "equal_rewards": fmean(len(set(group)) < 2 for group in known),
            "completion_tokens": tokens / len(samples),
            "truncated": fmean(not answer.stopped for answer in samples),
            "entropy": -sum(answer.log_prob for answer in samples) / tokens,  # Estimated from the sampled tokens.
        }
        self._recent.append(metrics)
        for name, limit in list(self._warnings):
            if len(self._recent) == _WATCHED_STEPS and fmean(step[name] for step in self._recent) > limit:
                logger.warning("%s", self._warnings.pop((name, limit)))
        return metrics
