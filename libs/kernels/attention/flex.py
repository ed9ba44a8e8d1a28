"""Forest attention with FlexAttention. forest.py explains the terms.

FlexAttention needs to know which 128 × 128 blocks of the mask are empty, partly visible or fully visible. That follows
from the smallest and largest `subtree_end` in each block of keys, so the CPU can work it out in (tokens / 128)² steps.
One compilation serves every row length.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from libs.kernels.attention.visibility import Visibility, send
from libs.kernels.launch import power_of_two, shared_memory

_BLOCK = 128
# Each combination of heads, options, gradient mode and frozen projections compiles once. torch's limit is 8.
_RECOMPILE_LIMIT = 64
# torch's tiles keep up to this many rows of a head in shared memory, of which an RTX 4090 has 99 KiB.
_ROWS_OF_OWN_TILES = 390
_TILE_BYTES = 2**14


class FlexPlan:
    """The lists of one row's partly and fully visible blocks, on the device and under `BlockMask`'s names for them."""

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        partial, full = _classify_blocks(visibility)
        self.limited = bool(visibility.earliest.any())
        self.visibility = visibility.to(device)
        self.lists: dict[str, Tensor] = {}
        for name, blocks in ("kv", partial), ("full_kv", full), ("q", partial.T), ("full_q", full.T):
            counts, indices = blocks.sum(axis=1), np.argsort(~blocks, axis=1, kind="stable")
            for field, array in ("num_blocks", counts), ("indices", indices):
                tensor = self.lists[f"{name}_{field}"] = send(np.ascontiguousarray(array, np.int32)[None, None], device)
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(2, tensor.dim())))

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # Contiguous inputs make every stride a constant, which the kernel needs for vector loads.
        tensors = (q.contiguous(), k.contiguous(), v.contiguous(), *self.visibility)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # torch would make every number that changes between calls dynamic. Only the row's length should be.
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, automatic_dynamic_shapes=False):
            return _compiled()(*tensors, self.lists, self.limited, scale, softcap, sinks, _tiles(q, v))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position_ids: Tensor,
    subtree_end: Tensor,
    earliest: Tensor,
    lists: dict[str, Any],
    limited: bool,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    tiles: Any,
) -> Tensor:
    """The function that is compiled. It builds the BlockMask itself, so that the mask's lengths are dynamic too."""

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < subtree_end[key])
        return is_ancestor & (earliest[query] <= position_ids[key]) if limited else is_ancestor

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    block_mask = BlockMask(seq_lengths=(q.shape[0], k.shape[0]), BLOCK_SIZE=(_BLOCK, _BLOCK), mask_mod=visible, **lists)
    q, k, v = q[None].transpose(1, 2), k[None].transpose(1, 2), v[None].transpose(1, 2)
    aux = None if sinks is None else AuxRequest(lse=True)
    output: Any = flex_attention(
        q, k, v, capped, block_mask, scale, enable_gqa=True, kernel_options=tiles, return_aux=aux
    )
    if sinks is not None:  # The keys keep their share of a softmax that also has the sink in it.
        output, sums = output
        output = (output * torch.sigmoid(sums.lse - sinks[:, None])[..., None]).to(q.dtype)
    return output.transpose(1, 2).squeeze(0)


def _tiles(q: Tensor, v: Tensor) -> dict[str, int] | None:
    """Smaller tiles than torch's own, where those would not fit in the card's shared memory."""
    head_bytes = q.itemsize * power_of_two(max(q.shape[-1], v.shape[-1]))
    if not q.is_cuda or head_bytes * _ROWS_OF_OWN_TILES <= shared_memory(q):
        return None
    rows = max(16, min(64, _TILE_BYTES // head_bytes))
    blocks = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    return dict.fromkeys(blocks, rows) | {"fwd_num_stages": 2, "bwd_num_stages": 1, "num_warps": 4}


@cache
def _compiled() -> Callable[..., Tensor]:
    # Uncompiled FlexAttention keeps every score in memory. fullgraph makes falling back to it an error.
    return torch.compile(attend, fullgraph=True)


def _classify_blocks(visibility: Visibility) -> tuple[np.ndarray, np.ndarray]:
    """Two masks of [query blocks, key blocks]: the blocks that may be partly visible, and the fully visible ones."""
    positions, subtree_end, earliest = visibility
    starts = np.arange(0, len(positions), _BLOCK)
    first_query = starts[:, None]
    some = (starts <= first_query) & (first_query < np.maximum.reduceat(subtree_end, starts))
    full = (starts < first_query) & (first_query + _BLOCK <= np.minimum.reduceat(subtree_end, starts))
    some &= np.minimum.reduceat(earliest, starts)[:, None] <= np.maximum.reduceat(positions, starts)
    full &= np.maximum.reduceat(earliest, starts)[:, None] <= np.minimum.reduceat(positions, starts)
    return some & ~full, full
