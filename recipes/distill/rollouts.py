"""The sequences that both models read: the student's own answers, the data's, or some of each."""

import random
import time
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from config import Settings
from libs.data import Batch, Branch, ChatData, Examples, Group, GroupBatches, pack_groups
from libs.finetuning import Finetuning, episode_columns, sampling_for
from libs.generation import Episodes, Generator, episode_metrics
from libs.parallel import Mesh, derive_seed


class Rollout(NamedTuple):
    groups: list[Group]
    """One for each example."""
    rows: list[dict[str, Any]]
    """The sampled answers, for completions.jsonl."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class HeldOut:
    """Validation steps that have been answered. The answers change as the student does, but the data is the same."""

    order: GroupBatches
    steps: GroupBatches | None
    parts: dict[str, "HeldOut"] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        return self.order.fingerprint

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, step: int) -> Batch:
        return (self.steps or self.order)[step]


class Rollouts:
    """Every rank must make the same calls, after `run.start`. The draws depend only on the seed and the step."""

    def __init__(self, job: Finetuning, data: ChatData, episodes: Episodes, settings: Settings, mesh: Mesh) -> None:
        self._data, self._episodes, self._settings, self._mesh = data, episodes, settings, mesh
        self._sampling = sampling_for(job.source, data, settings.max_new_tokens, temperature=settings.temperature)
        self._generator = Generator(job.model, mesh)

    def step(self, order: GroupBatches, step: int) -> tuple[Batch, Rollout]:
        rollout = self._answer(order.examples, order.indices(step), derive_seed(self._settings.seed, step))
        # The loss is a mean over tokens, so a tree that is too large for one micro-batch can be split.
        branches = [Group([branch]) for group in rollout.groups for branch in group.branches]
        batch = pack_groups(branches, order.batching, self._settings.share_prefixes)
        return replace(batch, examples=len(rollout.groups)), rollout

    def held_out(self, order: GroupBatches) -> HeldOut:
        """Every evaluation uses the same random numbers, so that only the weights differ."""
        if order.parts:
            return HeldOut(order, None, {name: self.held_out(part) for name, part in order.parts.items()})
        count = min(len(order.examples), (self._settings.eval_iters or len(order)) * order.batching.global_batch_size)
        groups = self._answer(order.examples, list(range(count)), self._settings.seed).groups
        return HeldOut(order, GroupBatches(groups, order.batching, self._settings.share_prefixes))

    def _answer(self, examples: Examples, indices: list[int], seed: int) -> Rollout:
        settings, draw, started = self._settings, random.Random(seed), time.perf_counter()
        groups, every_prompt = [Group(examples[index]) for index in indices], self._data.prompts(examples)
        drawn = {place: every_prompt[at] for place, at in enumerate(indices) if draw.random() < settings.on_policy}
        # A record with no prompt, such as a plain text, keeps its own tokens.
        prompts = {place: prompt for place, prompt in drawn.items() if 0 < len(prompt.ids) < settings.seq_len}
        if not prompts:
            return Rollout(groups, [], {})
        with self._generator.loaded():  # It takes the weights as they are now.
            asked, sampling = list(prompts.values()), replace(self._sampling, seed=seed)
            template, limit = self._data.template, settings.seq_len
            found = self._episodes.answer(self._generator, template, asked, self._mesh, sampling, 1, limit)
        answers = [each for (each,) in found]

        rows: list[dict[str, Any]] = []
        for (place, prompt), answer in zip(prompts.items(), answers, strict=True):
            # These are the ids that were sampled, so an answer that was cut off has no stop token. Below --on_policy 1,
            # a prompt need not leave room for --max_new_tokens, so --seq_len can cut an answer too.
            whole = answer.branches(prompt.ids)
            branches = [Branch(each.ids[:limit], each.trained[:limit]) for each in whole]
            stopped = answer.stopped and all(len(each.ids) <= limit for each in whole)
            groups[place] = Group(branches or [Branch(np.zeros(2, int), np.zeros(2, bool))])
            row = {"record": prompt.where, "prompt": prompt.messages[-1]["content"], "completions": [answer.text]}
            rows.append(row | {"rewards": [None], "stopped": [stopped]} | episode_columns([answer]))
        metrics = {
            "completion_tokens": fmean(sum(each.trained.sum() for each in groups[at].branches) for at in prompts),
            "truncated": fmean(not row["stopped"][0] for row in rows),
            "generate_s": time.perf_counter() - started,
        }
        return Rollout(groups, rows, metrics | episode_metrics(found))
