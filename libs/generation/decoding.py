"""Generating one sequence from a transformers model, also while it is being trained and is sharded over ranks."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from libs.data import Branch, Forest
from libs.generation.sampling import sample_token
from libs.models.causal_lm import CausalLM
from libs.models.layers import KeyValueCache
from libs.parallel import Mesh


def generate(
    model: CausalLM,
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
    """Yield the token ids that follow `prompt_ids`, until one of `stop_ids`, which is not yielded.

    Every rank must call this and iterate to the end. `sample_token` describes `temperature`, `top_k` and `top_p`. Many
    models have more embedding rows than tokens: pass `vocab_size=len(tokenizer)`, and those ids are never chosen.
    """
    cache, ids = KeyValueCache(), list(prompt_ids)
    for _ in range(max_new_tokens):
        logits = _next_logits(model, ids, cache, mesh.device)[:vocab_size].cpu()
        # All ranks use rank 0's token. Otherwise a rounding difference could stop one rank and leave the rest waiting.
        token = mesh.broadcast(sample_token(logits, temperature, top_k, top_p, generator))
        if token in stop_ids:
            return
        yield token
        ids = [token]


@torch.no_grad()
def _next_logits(model: CausalLM, ids: list[int], cache: KeyValueCache, device: torch.device) -> Tensor:
    forest = Forest.of([Branch(np.array(ids), np.zeros(len(ids), dtype=bool))])
    # A forest with no trained token has one placeholder target. Move it to the last token, to get the logits there.
    forest.target_positions[0] = len(ids) - 1
    was_training = model.training
    autocast = torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32)
    # Run eagerly: torch.compile would compile the blocks again for the shapes of the key-value cache.
    with autocast, torch.compiler.set_stance("force_eager"):
        logits = model.eval()(forest.to(device), output="logits", cache=cache)[0]
    model.train(was_training)
    for unit in model.modules():  # FSDP2 keeps weights gathered for a backward pass, and none follows here.
        getattr(unit, "reshard", lambda: None)()
    return logits
