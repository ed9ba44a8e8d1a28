"""Choosing the next token from a model's logits."""

import torch
from torch import Tensor


def sample_token(
    logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, generator: torch.Generator | None = None
) -> int:
    """Draw one token id from `logits`: [vocabulary]. A token whose logit is -inf is never drawn.

    A `temperature` of 0 returns the most likely token. `top_k` keeps only that many of the most likely tokens, and 0
    keeps all. `top_p` then keeps the smallest set of most likely tokens whose probabilities add up to at least `top_p`.
    """
    if temperature == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / temperature  # Subtract first, so that a tiny temperature cannot overflow.
    scaled, ids = scaled.topk(min(top_k, len(logits))) if top_k else scaled.sort(descending=True)
    probabilities = scaled.softmax(0)
    if top_p < 1:
        probabilities[probabilities.cumsum(0) - probabilities >= top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
