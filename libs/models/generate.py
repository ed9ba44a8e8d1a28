"""Generating from a model where it trains, sharded or not."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from libs.data.forest import Branch, Forest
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
    top_p: float = 1.0,
    vocab_size: int | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[int]:
    """The tokens after `prompt_ids`, up to and without a stop token. Every rank must read them all.

    A temperature of 0 takes the likeliest token. Ids from `vocab_size` on are padding, and never chosen.
    """
    cache, ids = KeyValueCache(), list(prompt_ids)
    for _ in range(max_new_tokens):
        logits = _next_logits(model, ids, cache, mesh.device)[:vocab_size].cpu()
        # Ranks that rounded differently would stop at different tokens, and leave each other waiting.
        token = mesh.broadcast(_choose(logits, temperature, top_p, generator))
        if token in stop_ids:
            return
        yield token
        ids = [token]


@torch.no_grad()
def _next_logits(model: CausalLM, ids: list[int], cache: KeyValueCache, device: torch.device) -> Tensor:
    forest = Forest.of([Branch(np.array(ids), np.zeros(len(ids), dtype=bool))])
    forest.target_positions[0] = len(ids) - 1  # A row with nothing trained has one spare target.
    was_training = model.training
    autocast = torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32)
    # Compiled blocks would be compiled again for the cache.
    with autocast, torch.compiler.set_stance("force_eager"):
        logits = model.eval()(forest.to(device), output="logits", cache=cache)[0]
    model.train(was_training)
    for unit in model.modules():  # FSDP2 leaves weights gathered for a backward that will not come.
        getattr(unit, "reshard", lambda: None)()
    return logits


def _choose(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator | None) -> int:
    if temperature == 0:
        return int(logits.argmax())
    probabilities, ids = (logits / temperature).softmax(0).sort(descending=True)
    probabilities[probabilities.cumsum(0) - probabilities >= top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
