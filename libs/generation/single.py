"""Generating one sequence at a time, for the models that cannot run in a batch on the shared cache."""

import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.data.forest import Branch, Forest
from libs.generation.prompts import Prompts
from libs.generation.runner import computing
from libs.generation.sampling import Completion, Sampler, Sampling
from libs.models.layers import KeyValueCache
from libs.parallel import Mesh

# What transformers' models call their cache, as an argument and as an output. A model with none recomputes.
_CACHES = ("cache", "past_key_values", "cache_params", "state")

Continuation = Callable[[list[int]], Tensor]
"""Takes a sequence, which is one token longer in each call, and returns the next logits: [1, vocabulary]."""


def one_at_a_time(
    model: Any,
    start: Callable[[Any], Continuation],
    prompts: Prompts,
    sampling: Sampling,
    stream: bool,
    together: Mesh | None = None,
) -> Iterator[Completion]:
    """The same as `Batch.run`. The ranks of `together` run the same prompts, and all continue with rank 0's token."""
    device = model.kernels.device
    sampler = Sampler(sampling, device, static=False)
    for prompt, sample in product(prompts.sorted, range(prompts.num_samples)):
        ids: list[int] = []
        next_logits, log_prob, ended = start(model), 0.0, False
        while not ended:
            with computing(model, inference=together is None):
                seed, count = torch.tensor([[prompt.seeds[sample]], [len(ids)]], device=device)
                token, token_log_prob = sampler(next_logits(prompt.ids.tolist() + ids).float(), seed, count)
            ids = [*ids, together.broadcast(int(token)) if together else int(token)]
            log_prob += 0.0 if token_log_prob is None else float(token_log_prob)
            stopped = ids[-1] in sampling.stop_ids
            ended = stopped or len(ids) == prompt.limit
            if stream or ended:
                yield Completion(prompt.place, sample, ids, stopped, log_prob)


def with_transformers_cache(model: Any) -> Continuation:
    """For a snapshot on the stock path."""
    stock, cache = model.stock, dict[str, Any]()
    arguments = inspect.signature(stock.forward).parameters
    options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    cache_names = [name for name in _CACHES if name in arguments][:1]

    def next_logits(ids: list[int]) -> Tensor:
        input_ids = torch.tensor([ids[-1:] if cache else ids], device=model.kernels.device)
        try:
            output = stock(input_ids=input_ids, use_cache=bool(cache_names), **cache, **options)
        except AttributeError:  # transformers cannot build a cache from every config.
            if cache or not cache_names:
                raise
            cache_names.clear()
            output = stock(input_ids=input_ids, use_cache=False, **options)
        cache.update({name: output[key] for name in cache_names for key in _CACHES if key in output})
        return output.logits[:, -1]

    return next_logits


def with_plain_cache(model: Any) -> Continuation:
    """For any `CausalLM`, also one that is being trained and gathers its shards in every pass."""
    cache, seen = KeyValueCache(), 0

    def next_logits(ids: list[int]) -> Tensor:
        nonlocal seen
        new, seen, was_training = ids[seen:], len(ids), model.training
        forest = Forest.of([Branch(np.array(new), np.zeros(len(new), dtype=bool))])
        # A forest with no trained token has one placeholder target. Move it to the last token, to get the logits there.
        forest.target_positions[0] = len(new) - 1
        # Run eagerly: torch.compile would compile the blocks again for the shapes of the cache.
        with torch.compiler.set_stance("force_eager"):
            logits = model.eval()(forest.to(model.kernels.device), "logits", cache)
        model.train(was_training)
        for unit in model.modules():  # FSDP2 keeps weights gathered for a backward pass, and none follows here.
            getattr(unit, "reshard", lambda: None)()
        return logits

    return next_logits
