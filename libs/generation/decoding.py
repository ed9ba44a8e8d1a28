"""The generator's entry points: `complete` for many prompts, and `generate` and `stream` for one, token by token."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from libs.errors import UserError
from libs.generation.batch import Batch
from libs.generation.prompts import Prompts
from libs.generation.runner import Runner, max_positions
from libs.generation.sampling import Completion, Sampling
from libs.generation.single import one_at_a_time, with_plain_cache, with_transformers_cache
from libs.generation.snapshot import is_sharded, spare_bytes, weight_bytes
from libs.parallel import Mesh


def complete(
    model: nn.Module,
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

    `cache_bytes` limits the memory of the keys, values and recurrent states. The default is half of the GPU's free
    memory, or 2 GiB on a CPU. Sequences that do not fit wait for others to finish.
    """
    if num_samples < 1:
        raise UserError(f"num_samples is {num_samples}, and must be at least 1.")
    indices = range(len(prompts)) if prompt_indices is None else prompt_indices
    if len(indices) != len(prompts):
        raise UserError(f"There are {len(prompts)} prompts and {len(indices)} prompt_indices. Give one for each.")
    queue = _queue(model, prompts, indices, num_samples, sampling, mesh)
    if _too_large_to_gather(model, mesh):
        raise UserError(
            f"Generating gathers the whole model on every rank, and its {weight_bytes(model) / 2**30:.1f} GiB do not "
            "fit beside the training state. Shard the training over more GPUs, or generate after the run."
        )
    return _run(Runner(model), queue, sampling, cache_bytes)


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
    The seed is drawn from `generator`. A sharded model that one rank cannot hold is gathered again for each token.
    """
    if max_new_tokens < 1:
        return
    seed = int(torch.randint(2**62, (), generator=generator)) if temperature else 0
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop_ids, vocab_size)
    yield from (so_far.ids[-1] for so_far in stream(model, prompt_ids, mesh, sampling) if not so_far.stopped)


def stream(model: nn.Module, prompt_ids: Sequence[int], mesh: Mesh, sampling: Sampling) -> Iterator[Completion]:
    """Yield one prompt's completion so far, after each token. Every rank must iterate to the end, and gets rank 0's."""
    queue = _queue(model, [prompt_ids], [0], 1, sampling, mesh)
    if _too_large_to_gather(model, mesh):
        growing = one_at_a_time(model, with_plain_cache, queue, sampling, stream=True, together=mesh)
    else:
        if not mesh.is_main:
            queue.sorted.clear()
        growing = _run(Runner(model), queue, sampling, stream=True)
    yield from growing if mesh.world_size == 1 else mesh.broadcast(list(growing))


def _queue(
    model: Any,
    prompts: Sequence[Sequence[int]],
    indices: Sequence[int],
    num_samples: int,
    sampling: Sampling,
    mesh: Mesh | None,
) -> Prompts:
    """Ranks that are about to gather weights together also refuse a bad prompt together, so that none waits."""
    refusal = None
    try:
        queue = Prompts(prompts, indices, num_samples, sampling, max_positions(model), model.config.vocab_size)
    except UserError as error:
        refusal = str(error)
    for message in mesh.gather(refusal) if mesh and is_sharded(model) else [refusal]:
        if message:
            raise UserError(message)
    return queue


def _too_large_to_gather(model: Any, mesh: Mesh | None) -> bool:
    if mesh is None or not is_sharded(model):
        return False
    return any(mesh.gather(weight_bytes(model) > 0.8 * spare_bytes(model.kernels.device)))


def _run(
    runner: Runner, prompts: Prompts, sampling: Sampling, cache_bytes: int | None = None, stream: bool = False
) -> Iterator[Completion]:
    model = runner.model
    if getattr(model, "path", None) == "stock":
        yield from one_at_a_time(model, with_transformers_cache, prompts, sampling, stream)
    elif not all(mixer.continues for mixer in getattr(model, "mixers", ())):  # It keeps no state that can be stored.
        yield from one_at_a_time(model, with_plain_cache, prompts, sampling, stream)
    elif prompts.sorted:
        yield from Batch(runner, prompts, sampling, cache_bytes).run(stream)
    runner.finish()
