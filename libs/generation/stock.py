"""Generating from a model on the stock path: one sequence at a time, with transformers' own forward and cache."""

import inspect
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from libs.generation.prompts import Prompts
from libs.generation.runner import Runner
from libs.generation.sampling import Completion, Sampler, Sampling

# What transformers' models call their cache, as an argument and as an output. A model with none recomputes.
_CACHES = ("cache", "past_key_values", "cache_params", "state")


def one_at_a_time(runner: Runner, prompts: Prompts, sampling: Sampling, stream: bool) -> Iterator[Completion]:
    """The same as `Batch.run`."""
    model, sampler = runner.model.stock, Sampler(sampling, runner.device, static=False)
    arguments = inspect.signature(model.forward).parameters
    options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    cache_names = [name for name in _CACHES if name in arguments][:1]
    for prompt, sample in product(prompts.sorted, range(prompts.num_samples)):
        ids: list[int] = []
        cache: dict[str, Any] = {}
        log_prob, ended = 0.0, False
        while not ended:
            with runner.computing():
                input_ids = torch.tensor([ids[-1:] if cache else [*prompt.ids, *ids]], device=runner.device)
                output = model(input_ids=input_ids, use_cache=True, **cache, **options)
                cache = {name: output[key] for name in cache_names for key in _CACHES if key in output}
                seed, count = torch.tensor([[prompt.seeds[sample]], [len(ids)]], device=runner.device)
                token, token_log_prob = sampler(output.logits[:, -1].float(), seed, count)
            ids = [*ids, int(token)]
            log_prob += 0.0 if token_log_prob is None else float(token_log_prob)
            stopped = ids[-1] in sampling.stop_ids
            ended = stopped or len(ids) == prompt.limit
            if stream or ended:
                yield Completion(prompt.place, sample, ids, stopped, log_prob)
