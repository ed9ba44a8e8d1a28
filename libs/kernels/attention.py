"""Attention over a packed forest: query q sees key k when `k <= q < subtree_end[k]`.

No path builds that mask for a whole row.

| row | path |
|---|---|
| CUDA, half precision, nothing branches | variable-length flash attention |
| CUDA otherwise | FlexAttention, with a block mask worked out on the host (attention_flex.py) |
| CPU, MPS, short rows, dropout | SDPA, one tile of queries at a time (attention_tiles.py) |

Every plan comes from `segments`, which is on the host, so no layer waits for the GPU.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.attention_tiles import Tiles, positions_of

# Up to two of FlexAttention's blocks are a tile or two for SDPA, and would each cost it another compilation.
_SHORT_ROW = 256


class ForestAttention:
    """One row's attention, planned on first use and shared by every layer.

    segments: [segments, 3] start, stop and subtree end of each unbranched run. position_ids, subtree_end:
    [tokens], on the model's device. `fused=False` keeps to SDPA, which needs no compiler.
    """

    def __init__(
        self, segments: np.ndarray, position_ids: Tensor, subtree_end: Tensor, *, fused: bool = True
    ) -> None:
        self._segments = segments
        self._position_ids = position_ids
        self._subtree_end = subtree_end
        self._fused = fused and position_ids.is_cuda
        self._positions = positions_of(segments)
        self._depth = int(self._positions.max()) + 1
        self._has_branches = bool((segments[:, 1] != segments[:, 2]).any())
        self._plans: dict[tuple[str, int | None], Callable[..., Tensor]] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """q: [tokens, heads, d], k: [tokens, kv_heads, d], v: [tokens, kv_heads, d_v] -> [tokens, heads, d_v]

        With a `window`, a query sees that many positions, its own included.
        """
        # The plan differs from row to row, so a compiled block that traced it would compile for each row.
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(q, k, v, scale, window, dropout)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        device = q.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
        q, k, v = (x.to(dtype) if x.stride(-1) == 1 else x.to(dtype).contiguous() for x in (q, k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if window is not None and window >= self._depth:
            window = None
        with torch.autocast(device, enabled=False):
            if self._fused and not dropout:
                if not self._has_branches and _flash_takes(q, v):
                    return _with_equal_heads(self._plan(self._varlen, window), q, k, v, scale=scale)
                if len(q) > _SHORT_ROW and min(q.shape[-1], v.shape[-1]) >= 16:
                    return self._plan(self._flex, window)(q, k, v, scale=scale)
            return _with_equal_heads(self._plan(self._tiles, window), q, k, v, scale=scale, dropout=dropout)

    def _plan(self, make: Callable[[int | None], Any], window: int | None) -> Callable[..., Tensor]:
        key = (make.__name__, window)
        if key not in self._plans:
            self._plans[key] = make(window)
        return self._plans[key]

    def _tiles(self, window: int | None) -> Callable[..., Tensor]:
        return Tiles(self._segments, self._positions, window, self._position_ids.device)

    def _flex(self, window: int | None) -> Callable[..., Tensor]:
        from libs.kernels.attention_flex import FlexPlan

        return FlexPlan(self._segments, self._positions, window, self._position_ids, self._subtree_end)

    def _varlen(self, window: int | None) -> Callable[..., Tensor]:
        bounds = torch.tensor([0, *self._segments[:, 1].tolist()], dtype=torch.int32, pin_memory=True)
        bounds = bounds.to(self._position_ids.device, non_blocking=True)
        return partial(
            _varlen_attention(),
            cu_seq_q=bounds,
            cu_seq_k=bounds,
            max_q=self._depth,
            max_k=self._depth,
            window_size=(-1 if window is None else window - 1, 0),
        )


@cache
def _varlen_attention() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes grouped heads without being asked.
    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if asks else varlen_attn


def _flash_takes(q: Tensor, v: Tensor) -> bool:
    size = max(q.shape[-1], v.shape[-1])
    half = q.dtype in (torch.float16, torch.bfloat16)
    return half and size % 8 == 0 and size <= 192 and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _with_equal_heads(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **kwargs: Any
) -> Tensor:
    """Flash kernels take one head size. Zeros added to the smaller change no score and no output."""
    extra = q.shape[-1] - v.shape[-1]
    if extra > 0:
        return attend(q, k, F.pad(v, (0, extra)), **kwargs)[..., :-extra]
    if extra < 0:
        q, k = F.pad(q, (0, -extra)), F.pad(k, (0, -extra))
    return attend(q, k, v, **kwargs)
