"""Prompts that share prefixes in many ways, and the plain loop that the generator must equal."""

import numpy as np
import torch

from libs.generation import complete


def branching_prompts(vocabulary=200):
    """A nested tree. One prompt repeats another, one is a prefix of others, and two share nothing."""
    random = np.random.default_rng(0)
    trunk, limb, other, *tails = (random.integers(3, vocabulary, n).tolist() for n in (35, 20, 16, 3, 9, 5, 1, 18, 1))
    nested = [trunk + limb + tails[0], trunk + limb + tails[1], trunk + tails[2], trunk[:32]]
    other = trunk[:21] + other[:11]  # It parts from the trunk inside a block of the cache.
    return [nested[0], other + tails[3], tails[4], nested[2], nested[1], other, tails[5], nested[3], nested[0]]


@torch.no_grad()
def greedy(reference, prompt, count, stop_ids=()):
    """A transformers model's most likely tokens, with the whole sequence run again for each."""
    ids = list(prompt)
    while len(ids) < len(prompt) + count and (len(ids) == len(prompt) or ids[-1] not in stop_ids):
        ids.append(int(reference(torch.tensor([ids], device=reference.device), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def completed(model, prompts, mesh, sampling, **options):
    """Each completion's ids, in the order of the prompts and their samples."""
    done = sorted(complete(model, prompts, mesh, sampling, **options), key=lambda c: (c.prompt, c.sample))
    return [completion.ids for completion in done]
