"""The sequences that both models read: the student's own answers, the data's, or some of each."""

import random
import time
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from config import Settings
from libs.data import Batch, Branch, ChatData, Examples, Group, GroupBatches, pack_groups
from libs.finetuning import Finetuning, sampling_for
from libs.generation import Generator, answer_prompts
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

    def __init__(self, job: Finetuning, data: ChatData, settings: Settings, mesh: Mesh) -> None:
        self._data, self._tokenizer, self._settings, self._mesh = data, job.source.tokenizer, settings, mesh
        self._sampling = sampling_for(job.source, data, settings.max_new_tokens, temperature=settings.temperature)
        self._generator = Generator(job.model, mesh)

    def step(self, order: GroupBatches, step: int) -> tuple[Batch, Rollout]:
        rollout = self._answer(order.examples, order.indices(step), derive_seed(self._settings.seed, step))
        return pack_groups(rollout.groups, order.batching, self._settings.share_prefixes), rollout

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
            ids, sampling = [prompt.ids for prompt in prompts.values()], replace(self._sampling, seed=seed)
            answers = [each for (each,) in answer_prompts(self._generator, self._tokenizer, ids, self._mesh, sampling)]

        rows = []
        for (place, prompt), answer in zip(prompts.items(), answers, strict=True):
            # These are the ids that were sampled, so an answer that was cut off has no stop token.
            sequence = np.array(prompt.ids + answer.ids)[: settings.seq_len]
            groups[place] = Group([Branch(sequence, np.arange(len(sequence)) >= len(prompt.ids))])
            row = {"record": prompt.where, "prompt": prompt.messages[-1]["content"], "completions": [answer.text]}
            rows.append(row | {"rewards": [None], "stopped": [answer.stopped]})
        metrics = {
            "completion_tokens": fmean(len(answer.ids) for answer in answers),
            "truncated": fmean(not answer.stopped for answer in answers),
            "generate_s": time.perf_counter() - started,
        }
        return Rollout(groups, rows, metrics)
