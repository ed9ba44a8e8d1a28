"""Generating in one call: `complete` for many prompts, and `generate` for one, token by token."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from libs.errors import UserError
from libs.generation.generator import Generator, check_request, too_large_to_gather
from libs.generation.ranks import failing_together
from libs.generation.runner import max_positions
from libs.generation.sampling import Completion, Request, Sampling
from libs.generation.single import Single
from libs.generation.snapshot import is_sharded
from libs.parallel import Mesh


def complete(
    model: nn.Module | Generator,
    prompts: Sequence[Sequence[int]],
    mesh: Mesh | None,
    sampling: Sampling,
    *,
    num_samples: int = 1,
    prompt_indices: Sequence[int] | None = None,
    cache_bytes: int | None = None,
) -> Iterator[Completion]:
    """Yield `num_samples` completions of each prompt, as they finish. That is not in the order of `prompts`.

    If the model is sharded, every rank must call this, with its own prompts or with none, and iterate to the end. A
    whole model needs no other rank, and `mesh` may be None. Do not update the weights before the iteration ends.

    A sample depends only on `sampling.seed`, its number, and its prompt's entry in `prompt_indices`, which are 0, 1,
    2, ... by default. So when ranks divide a list of prompts, give each prompt its index in the whole list.

    Given a model, this opens a `Generator` with `cache_bytes` for the one call. Give an open one to keep its cache.
    """
    if num_samples < 1:
        raise UserError(f"num_samples is {num_samples}, and must be at least 1.")
    indices = range(len(prompts)) if prompt_indices is None else prompt_indices
    if len(indices) != len(prompts):
        raise UserError(f"There are {len(prompts)} prompts and {len(indices)} prompt_indices. Give one for each.")
    places = {
        Request(ids, sampling, index, sample): place
        for place, (ids, index) in enumerate(zip(prompts, indices, strict=True))
        for sample in range(num_samples)
    }
    _check_together(list(places)[::num_samples], model, mesh)
    opened = model if isinstance(model, Generator) else Generator(model, mesh, cache_bytes)
    return (completion_of(request, places[request]) for request in opened.run(places))


def generate(
    model: nn.Module | Generator,
    prompt_ids: Sequence[int],
    mesh: Mesh,
    *,
    stop_ids: Collection[int | None] = (),
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    vocab_size: int | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[int]:
    """Yield the token ids that follow `prompt_ids` one by one, until one of `stop_ids`, which is not yielded.

    Every rank must call this and iterate to the end, and all get rank 0's tokens. `Sampling` describes the options.
    The seed is drawn from `generator`. A sharded model that one rank cannot hold is gathered again for each token.
    """
    if max_new_tokens < 1:
        return
    seed = int(torch.randint(2**62, (), generator=generator)) if temperature else 0
    request = Request(prompt_ids, Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop_ids, vocab_size))
    _check_together([request], model, mesh)
    if not isinstance(model, Generator) and too_large_to_gather(model, mesh):
        ids = _while_sharded(model, request, mesh)
    else:
        opened = model if isinstance(model, Generator) else Generator(model, mesh)
        ids = answer_ids(opened, request if mesh.is_main else None)
    yield from ids if mesh.world_size == 1 else mesh.broadcast(list(ids))


def answer_ids(generator: Generator, request: Request | None) -> Iterator[int]:
    """Yield the answer's ids as they come, without the stop token. A rank with no request serves its experts."""
    sent = 0
    for so_far in generator.run([request] if request else [], every_token=True):
        new = so_far.tokens[sent : len(so_far.tokens) - so_far.stopped]
        sent += len(new)
        yield from (token.id for token in new)


def _while_sharded(model: Any, request: Request, mesh: Mesh) -> Iterator[int]:
    request.prompt, request.left = np.asarray(request.prompt), request.sampling.max_new_tokens
    if positions := max_positions(model):
        request.left = min(request.left, positions + 1 - len(request.prompt))
    single = Single(model, deque([request]), together=mesh)
    while single.step() and not request.stopped:
        yield request.tokens[-1].id


def completion_of(request: Request, place: int) -> Completion:
    log_probs = [token.log_prob for token in request.tokens]
    total = sum(log_probs) if request.sampling.temperature else 0.0
    return Completion(place, request.sample, request.ids, request.stopped, total, log_probs)


def _check_together(requests: list[Request], model: Any, mesh: Mesh | None) -> None:
    """Ranks that gather weights together also refuse a bad prompt together, so that none waits."""
    model = model.model if isinstance(model, Generator) else model
    with failing_together(mesh if mesh and is_sharded(model) else None):
        for request in requests:
            check_request(request, model)
