"""Forest attention on FlexAttention.

Which blocks are empty, partial or full follows from each block's least and greatest `subtree_end`, so the
block mask takes (tokens / 128)² steps on the host. One compilation serves every row length.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
import torch._dynamo
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from libs.kernels.attention.tiles import send

_BLOCK = 128
# Each mix of window, gradient mode and frozen projections compiles once, which can pass torch's limit of 8.
_RECOMPILE_LIMIT = 64


class FlexPlan:
    """A row's block lists, on the device."""

    def __init__(
        self,
        segments: np.ndarray,
        positions: np.ndarray,
        window: int | None,
        position_ids: Tensor,
        subtree_end: Tensor,
    ) -> None:
        partial, full = _classify_blocks(segments, positions, window)
        self.window = window
        self.position_ids, self.subtree_end = position_ids.int(), subtree_end.int()
        self.lists = [
            send(array[None, None], position_ids.device)
            for blocks in (partial, full, partial.T, full.T)
            for array in _counts_and_indices(blocks)
        ]
        for tensor in self.lists:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(2, tensor.dim())))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
        # Dense inputs make every stride a constant, which the kernel needs for vector loads.
        tensors = (q.contiguous(), k.contiguous(), v.contiguous(), self.position_ids, self.subtree_end)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # Numbers that change between calls would become symbols; only the row's length should.
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, automatic_dynamic_shapes=False):
            return _compiled()(*tensors, self.lists, self.window, scale)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position_ids: Tensor,
    subtree_end: Tensor,
    lists: Sequence[Tensor],
    window: int | None,
    scale: float,
) -> Tensor:
    """The function that is compiled. It builds the BlockMask itself, so that its lengths are symbolic too."""

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < subtree_end[key])
        if window is None:
            return is_ancestor
        return is_ancestor & (position_ids[query] - position_ids[key] < window)

    block_mask = BlockMask(
        seq_lengths=(q.shape[0], k.shape[0]),
        kv_num_blocks=lists[0],
        kv_indices=lists[1],
        full_kv_num_blocks=lists[2],
        full_kv_indices=lists[3],
        q_num_blocks=lists[4],
        q_indices=lists[5],
        full_q_num_blocks=lists[6],
        full_q_indices=lists[7],
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=visible,
    )
    q, k, v = q[None].transpose(1, 2), k[None].transpose(1, 2), v[None].transpose(1, 2)
    output = flex_attention(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output.transpose(1, 2).squeeze(0)


@cache
def _compiled() -> Callable[..., Tensor]:
    # fullgraph: uncompiled FlexAttention holds every score, so falling back to it must be an error.
    return torch.compile(attend, fullgraph=True)


def _classify_blocks(segments: np.ndarray, positions: np.ndarray, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """[query blocks, key blocks] twice: where some pairs may be visible, and where all are."""
    subtree_end = np.repeat(segments[:, 2], segments[:, 1] - segments[:, 0])
    starts = np.arange(0, len(positions), _BLOCK)
    first_query = starts[:, None]
    some = (starts <= first_query) & (first_query < np.maximum.reduceat(subtree_end, starts))
    full = (starts < first_query) & (first_query + _BLOCK <= np.minimum.reduceat(subtree_end, starts))
    if window is not None:
        lowest, highest = np.minimum.reduceat(positions, starts), np.maximum.reduceat(positions, starts)
        some &= lowest[:, None] - highest < window
        full &= highest[:, None] - lowest < window
    return some & ~full, full


def _counts_and_indices(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argsort(~blocks, axis=1, kind="stable")
    return blocks.sum(axis=1, dtype=np.int32), np.ascontiguousarray(indices, dtype=np.int32)
