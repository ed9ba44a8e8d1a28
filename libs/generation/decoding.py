"""The generator's two entry points: `complete` for many prompts, and `generate` for one, token by token."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from libs.errors import UserError
from libs.generation.batch import Batch
from libs.generation.prompts import Prompts
from libs.generation.runner import Runner
from libs.generation.sampling import Completion, Sampling
from libs.generation.stock import one_at_a_time
from libs.parallel import Mesh


def complete(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    mesh: Mesh,
    sampling: Sampling,
    *,
    num_samples: int = 1,
    prompt_indices: Sequence[int] | None = None,
    cache_bytes: int | None = None,
) -> Iterator[Completion]:
    """Yield `num_samples` completions of each prompt, as they finish. That is not in the order of `prompts`.

    Every rank must call this, with its own prompts or with none, and iterate to the end. Do not update the weights
    until then. A sample depends only on `sampling.seed`, its number, and its prompt's entry in `prompt_indices`, which
    are 0, 1, 2, ... by default. So when ranks divide a list of prompts, give each prompt its index in the whole list.

    `cache_bytes` limits the memory of the keys, values and recurrent states. The default is half of the GPU's free
    memory, or 2 GiB on a CPU. Sequences that do not fit wait for others to finish.
    """
    if num_samples < 1:
        raise UserError(f"num_samples is {num_samples}, and must be at least 1.")
    indices = range(len(prompts)) if prompt_indices is None else prompt_indices
    if len(indices) != len(prompts):
        raise UserError(f"There are {len(prompts)} prompts and {len(indices)} prompt_indices. Give one for each.")
    queue = Prompts(prompts, indices, num_samples, sampling, *_limits(model))
    return _run(Runner(model, mesh), queue, sampling, cache_bytes)


def generate(
    model: nn.Module,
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
    The seed is drawn from `generator`.
    """
    if max_new_tokens < 1:
        return
    seed = int(torch.randint(2**62, (), generator=generator)) if temperature else 0
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop_ids, vocab_size)
    prompts = [prompt_ids] if mesh.is_main else []
    queue = Prompts(prompts, range(len(prompts)), 1, sampling, *_limits(model))
    growing = _run(Runner(model, mesh), queue, sampling, stream=True)
    tokens = (so_far.ids[-1] for so_far in growing if not so_far.stopped)
    yield from tokens if mesh.world_size == 1 else mesh.broadcast(list(tokens))


def _run(
    runner: Runner, prompts: Prompts, sampling: Sampling, cache_bytes: int | None = None, stream: bool = False
) -> Iterator[Completion]:
    if getattr(runner.model, "path", None) == "stock":
        yield from one_at_a_time(runner, prompts, sampling, stream)
    elif prompts.sorted:
        yield from Batch(runner, prompts, sampling, cache_bytes).run(stream)
    runner.finish()


def _limits(model: Any) -> tuple[int | None, int]:
    """The model's number of positions, if it cannot run past them, and its number of token ids."""
    config = model.config
    learned = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    return getattr(model, "max_positions", learned), config.vocab_size
