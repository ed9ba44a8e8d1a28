"""Generating one sequence at a time, for the models that cannot run in a batch on the shared cache."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.data.forest import Branch, Forest
from libs.generation.runner import computing
from libs.generation.sampling import Request, Sampler, choose, scored, tokens_of
from libs.models.layers import KeyValueCache
from libs.parallel import Mesh

# What transformers' models call their cache, as an argument and as an output. A model with none recomputes.
_CACHES = ("cache", "past_key_values", "cache_params", "state")

Continuation = Callable[[list[int]], Tensor]
"""Takes a sequence, which is one token longer in each call, and returns the next logits: [1, vocabulary]."""


class Single:
    """Has the methods of `Batch`. The ranks of `together` run the same prompts, and all take rank 0's token."""

    def __init__(self, model: Any, waiting: deque[Request], together: Mesh | None = None) -> None:
        self._model, self._waiting, self._together = model, waiting, together
        self._start = with_transformers_cache if model.path == "stock" and not together else with_plain_cache
        self.running: list[tuple[Request, Continuation]] = []
        self.capacity, self.prefilled = 2**20, 0

    def clear(self) -> None:
        self._waiting.extendleft(request for request, _ in self.running)
        self.running = []

    def step(self) -> list[Request]:
        if not self.running and self._waiting:
            self.running = [(self._waiting.popleft(), self._start(self._model))]
            self.prefilled += len(self.running[0][0].prompt)
        advanced = [self._advance(*each) for each in self.running if not each[0].done]
        self.running = [each for each in self.running if not each[0].done]
        return advanced

    def finish(self) -> None:
        pass

    def _advance(self, request: Request, next_logits: Continuation) -> Request:
        ids, kernels = request.prompt.tolist() + request.ids, self._model.kernels
        with computing(self._model, inference=self._together is None):
            for end in range(1, len(ids)) if request.echo and not request.tokens else ():
                request.prompt_tokens += scored(next_logits(ids[:end]).float(), [ids[end]], request.top)
            logits = next_logits(ids).float()
            sampler = Sampler([(request, len(request.tokens))], logits.shape[1], kernels.device)
            [[token]] = tokens_of([choose(kernels, logits, sampler.noise(1)[0], *sampler.settings)])
        request.add(self._together.broadcast(token) if self._together else token)
        return request


def with_transformers_cache(model: Any) -> Continuation:
    """For a snapshot on the stock path."""
    stock, cache = model.stock, dict[str, Any]()
    arguments = inspect.signature(stock.forward).parameters
    options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    cache_names = [name for name in _CACHES if name in arguments][:1]

    def next_logits(ids: list[int]) -> Tensor:
        nonlocal stock
        input_ids = torch.tensor(ids[-1:] if cache else ids, device=model.kernels.device)
        stock, inputs = (stock, {"input_ids": input_ids[None]}) if cache else model.stock_for(input_ids)
        try:
            output = stock(**inputs, use_cache=bool(cache_names), **cache, **options)
        except AttributeError:  # transformers cannot build a cache from every config.
            if cache or not cache_names:
                raise
            cache_names.clear()
            output = stock(**inputs, use_cache=False, **options)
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
