"""Keeping the most likely tokens of each row, for top-k and top-p sampling, without sorting the vocabulary.

All that is needed is the least probability to keep. Positive floats are ordered as their bits are, so a bisection over
30 bits finds it exactly.
"""

from typing import Any

import torch
from torch import Tensor

from libs.kernels.op import Op, Random

# On a CPU these many candidates are tried first. A few tokens nearly always reach top_p.
_CANDIDATES = (64, 2048)


def reference(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """probs: [rows, vocabulary]; top_k, top_p: [rows] -> probs, with 0 for the tokens that are not kept.

    A row keeps its `top_k` largest values, or all with 0. Of those it keeps the fewest whose share of their sum is at
    least `top_p`. Values that tie with a kept one are kept.
    """
    return probs * (probs >= _least(probs.sort(descending=True).values, probs.sum(1), top_k, top_p)[0])


def _least(largest: Tensor, total: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """From each row's `largest` values, in order: [rows, 1] the least to keep, and [rows] whether they sufficed."""
    kth = largest.gather(1, top_k.clamp(1, largest.shape[1])[:, None] - 1) * (top_k > 0)[:, None]
    sums = (largest * (largest >= kth)).cumsum(1)
    wanted = top_p * torch.where(top_k > 0, sums[:, -1], total)
    least = largest.gather(1, (sums[:, :-1] < wanted[:, None]).sum(1, keepdim=True)) * (top_p < 1)[:, None]
    sufficed = torch.where(top_k > 0, kth[:, 0] > largest[:, -1], (sums[:, -1] >= wanted) | (top_p == 1))
    return least.maximum(kth), sufficed


def pytorch(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    if not probs.is_cpu:  # Nothing may wait for the host.
        return probs * (probs >= _bisect(probs, top_k, top_p))
    least, rows, left = probs.new_zeros(len(probs), 1), torch.arange(len(probs)), probs
    for count in _CANDIDATES:
        least[rows], sufficed = _least(
            left.topk(min(count, left.shape[1])).values, left.sum(1), top_k[rows], top_p[rows]
        )
        rows, left = rows[~sufficed], left[~sufficed]
        if not len(rows):
            break
    else:
        least[rows] = _bisect(left, top_k[rows], top_p[rows])
    return torch.where(probs >= least, probs, 0)


def _bisect(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1] The least value to keep."""
    bits = probs.view(torch.int32)

    def highest_with(wanted: Tensor, amounts: Tensor | int) -> Tensor:
        found = bits.new_zeros(len(bits), 1)
        for bit in reversed(range(30)):
            trial = found | 1 << bit
            found = torch.where(torch.where(bits >= trial, amounts, 0).sum(1, keepdim=True) >= wanted, trial, found)
        return found.view(torch.float32)

    kth = highest_with(top_k[:, None], 1) * (top_k > 0)[:, None]
    total = torch.where(probs >= kth, probs, 0).sum(1, keepdim=True)
    return kth.maximum(highest_with(top_p[:, None] * total, probs) * (top_p < 1)[:, None])


def triton(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    from libs.kernels.likeliest.kernel import likeliest

    return likeliest(probs, top_k, top_p)


def example(random: Random) -> tuple[Any, ...]:
    probs = (3 * random(4, 5000, dtype=torch.float32)).softmax(1)
    top_k, top_p = [0, 7, 0, 300], [0.9, 1, 1, 0.5]
    return probs, torch.tensor(top_k, device=probs.device), torch.tensor(top_p, device=probs.device)


OP = Op("likeliest", reference, pytorch, triton, example, has_backward=False)
