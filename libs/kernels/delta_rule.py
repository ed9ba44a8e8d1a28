"""The gated delta rule and its short convolution on a packed row, in PyTorch. It is written for a CPU.

Each head keeps a state S: [d_key, d_value]. With q and k scaled to length 1, each token does this:

    S = exp(g) * S;    S = S + beta * outer(k, v - k @ S);    output = q @ S / sqrt(d_key)

Every sequence is cut into chunks at the same positions, and the tokens of a chunk are handled together by matmuls
(Yang et al., "Gated Delta Networks"). Sequences with a common prefix have their first chunks in common, so the chunks
form a tree, and each starts from the final state of its parent. The chunks of one depth run as one batch.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 32
_EPSILON = 1e-6


class Chunks:
    """The distinct chunks of `sequences`, each of which is an array of indices into the row."""

    def __init__(self, sequences: Iterable[np.ndarray], size: int = _CHUNK) -> None:
        self.size = size
        # For each depth, {the chunk's last token: its sequence up to that token}
        depths: list[dict[int, np.ndarray]] = []
        for tokens in sequences:
            for depth, start in enumerate(range(0, len(tokens), size)):
                if depth == len(depths):
                    depths.append({})
                depths[depth][int(tokens[: start + size][-1])] = tokens[: start + size]

        self.counts = [len(chunks) for chunks in depths]
        self.continued: list[int] = []
        """For each depth, how many chunks have children. Those come first."""
        self.parents: list[Tensor | None] = []
        """For each depth but the first, each chunk's parent among the chunks of the depth before."""
        self._prefixes: list[tuple[int, np.ndarray]] = []
        places: dict[int, int] = {}
        for depth, (chunks, children) in enumerate(zip(depths, [*depths[1:], {}], strict=True)):
            start = depth * size
            continued = dict.fromkeys(int(tokens[start + size - 1]) for tokens in children.values())
            order = list(dict.fromkeys(chain(continued, chunks)))
            self.continued.append(len(continued))
            self.parents.append(torch.tensor([places[chunks[last][start - 1]] for last in order]) if depth else None)
            self._prefixes += [(start, chunks[last]) for last in order]
            places = {last: place for place, last in enumerate(order)}
        self._indices: dict[int, Tensor] = {}
        # A token's first copy is never padding, because padding repeats the token before it.
        self._first = torch.from_numpy(np.unique(self._index(0).numpy(), return_index=True)[1])

    def spread(self, x: Tensor, before: int = 0) -> Tensor:
        """x: [tokens, d] -> [chunks, before + size, d], with the `before` tokens that precede each chunk, or zeros."""
        index = self._index(before)
        spread = x.index_select(0, index.clamp(min=0).flatten())
        if before:
            spread.index_fill_(0, (index.flatten() < 0).nonzero()[:, 0], 0)
        return spread.unflatten(0, index.shape)

    def gather(self, x: Tensor) -> Tensor:
        """x: [chunks, heads, size, d] -> [tokens, heads, d]"""
        heads = x.shape[1]
        rows = (self._first // self.size * heads)[:, None] + torch.arange(heads)
        rows = rows * self.size + (self._first % self.size)[:, None]
        return x.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def _index(self, before: int) -> Tensor:
        if before not in self._indices:
            offsets = np.arange(-before, self.size)
            rows = [
                np.where(start + offsets < 0, -1, tokens.take(start + offsets, mode="clip"))
                for start, tokens in self._prefixes
            ]
            self._indices[before] = torch.from_numpy(np.stack(rows))
        return self._indices[before]


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks) -> Tensor:
    """A depthwise convolution along each sequence. x: [tokens, d]; weight: [d, 1, width] -> [chunks, size, d]"""
    # As an image of height 1 with its channels last, the tensor needs no transposing.
    image = chunks.spread(x, before=weight.shape[-1] - 1)[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None], bias, groups=len(weight)).permute(0, 2, 3, 1).squeeze(1)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks) -> Tensor:
    """q, k: [chunks, size, key heads, d_key]; v: [chunks, size, heads, d_value]; g, beta: [chunks, size, heads]

    Returns [tokens, heads, d_value]. Consecutive heads share a key head. Give fp32 tensors, and turn autocast off.
    """
    group = v.shape[2] // k.shape[2]
    q, k = (
        x.transpose(1, 2).repeat_interleave(group, 1) if group > 1 else x.transpose(1, 2).contiguous() for x in (q, k)
    )
    v, beta, faded = v.transpose(1, 2), beta.mT[..., None], g.mT.cumsum(-1)[..., None]  # [chunks, heads, size, d or 1]

    # q and k are never normalized. Their norms go into the [size, size] matrices, which are smaller.
    kk = k @ k.mT
    k_scale = (kk.diagonal(dim1=-2, dim2=-1)[..., None] + _EPSILON).rsqrt()
    q_scale = (torch.linalg.vector_norm(q, dim=-1, keepdim=True).square() + _EPSILON).rsqrt() * q.shape[-1] ** -0.5
    identity = torch.eye(chunks.size, dtype=q.dtype)
    # The diagonal is a constant 1. As exp(x - x) it would add large gradients that cancel, and so lose digits of g's.
    decay = (faded - faded.mT).masked_fill(torch.ones_like(identity).triu().bool(), -torch.inf).exp() + identity
    system = kk * decay * (beta * k_scale * k_scale.mT)
    # `write` turns what the chunk's first state fails to predict into what each token adds to the state.
    write = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * (k_scale * beta.mT)
    read = q @ k.mT * decay * q_scale
    since_start, until_end = faded.exp(), decay[:, :, -1:].mT

    tensors = (q, k, v, write, read, -k_scale * since_start, q_scale * since_start, since_start[:, :, -1:], until_end)
    depths = zip(chunks.parents, chunks.continued, *(x.split(chunks.counts) for x in tensors), strict=True)
    outputs, state = [], torch.empty(0)
    for parents, count, q, k, v, write, read, k_gain, q_gain, kept, until_end in depths:
        if parents is None:
            added = write @ v
            outputs.append(read @ added)
        else:
            state = state.index_select(0, parents)
            added = write @ torch.addcmul(v, k @ state, k_gain)
            outputs.append(torch.addcmul(read @ added, q @ state, q_gain))
        if count:
            change = k[:count].mT @ (added * until_end)[:count]
            state = change if parents is None else torch.addcmul(change, state[:count], kept[:count])
    return chunks.gather(torch.cat(outputs))
