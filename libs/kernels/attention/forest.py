"""Attention over a forest: a packed row in which examples that start with the same tokens share those tokens.

For example, the sequences `a b c` and `a b d` form a tree, which is stored in depth-first order:

    token        a  b  c  d
    index        0  1  2  3
    position     0  1  2  2
    subtree_end  4  4  3  4      the index after the token's last descendant

A token attends to itself and to its ancestors, so query q sees key k when `k <= q < subtree_end[k]`. Here `d` sees
`a` and `b`, but not `c`. A *segment* is a run of tokens with no branch in it: `a b`, `c` and `d`.

There are four implementations, called paths. None of them builds the mask of a whole row.

| row | path |
|---|---|
| on CUDA in 16 bits, with no shared tokens | variable-length flash attention |
| other rows on CUDA | FlexAttention, with a block mask computed on the CPU (flex.py) |
| on a CPU in fp32 or with oneDNN, with short examples | matmuls, one block of queries at a time (blocks.py) |
| other rows on a CPU; MPS; short rows; dropout | scaled_dot_product_attention (SDPA), in tiles (tiles.py) |

Each path plans its work from the segments, which are a NumPy array, so no layer has to wait for the GPU.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.attention.blocks import Blocks
from libs.kernels.attention.tiles import Tiles, positions_of
from libs.kernels.matmul import uses_onednn
from libs.kernels.op import Op, Random
from libs.kernels.selection import Kernels

_Path = Literal["tiles", "blocks", "varlen", "flex"]

# SDPA handles a row this short in one or two calls, while FlexAttention would need extra compilations for it.
_SHORT_ROW = 256
# The blocks path saves every attention probability. Past this mean position, its speed is not worth that memory.
_SHALLOW_ROW = 320


class ForestAttention:
    """One row's attention. The plan is made at the first call, and every layer reuses it.

    `segments` is [segments, 3]: each segment's start, stop and subtree end. `position_ids` and `subtree_end` are
    [tokens], on the model's device. If `kernels` is given, the two CUDA paths are used only if `--kernels` allows them
    and they pass the self-check.
    """

    def __init__(
        self,
        segments: np.ndarray,
        position_ids: Tensor,
        subtree_end: Tensor,
        *,
        kernels: Kernels | None = None,
    ) -> None:
        self._segments = segments
        self._position_ids = position_ids
        self._subtree_end = subtree_end
        self._kernels = kernels
        self._fused = position_ids.is_cuda
        self._positions = positions_of(segments)
        self._depth = int(self._positions.max()) + 1
        self._shallow = self._depth <= 4 * _SHALLOW_ROW and self._positions.mean() <= _SHALLOW_ROW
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

        With a sliding `window`, a query sees only that many positions, including its own.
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
            path = "tiles" if dropout else self._choose(q, k, v, window)
            return self._run(path, q, k, v, scale, window, dropout)

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> _Path:
        if not self._fused:
            # The blocks path computes in fp32. For 16-bit inputs, that is known to beat SDPA only with oneDNN.
            faster = q.dtype in (torch.float32, torch.float64) or uses_onednn(q)
            return "blocks" if q.is_cpu and faster and self._shallow else "tiles"
        path: _Path
        if not self._has_branches and _flash_takes(q, v):
            path = "varlen"
        elif len(q) > _SHORT_ROW and min(q.shape[-1], v.shape[-1]) >= 16:
            path = "flex"
        else:
            return "tiles"
        if self._kernels is None:
            return path
        op, shape_class = _CHECKS[path], (q.shape[1], k.shape[1], q.shape[2], v.shape[2], window is not None)
        return path if self._kernels.pick(op, q.dtype, *shape_class) is op.triton else "tiles"

    def _run(
        self, path: _Path, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, dropout: float = 0.0
    ) -> Tensor:
        if (path, window) not in self._plans:
            make = {"tiles": self._tiles, "blocks": self._blocks, "varlen": self._varlen, "flex": self._flex}[path]
            self._plans[path, window] = make(window)
        plan = self._plans[path, window]
        if path in ("flex", "blocks"):
            return plan(q, k, v, scale=scale)
        options = {"dropout": dropout} if path == "tiles" else {}
        return _with_equal_heads(plan, q, k, v, scale=scale, **options)

    def _tiles(self, window: int | None) -> Callable[..., Tensor]:
        return Tiles(self._segments, self._positions, window, self._position_ids.device)

    def _blocks(self, window: int | None) -> Callable[..., Tensor]:
        return Blocks(self._segments, self._positions, window)

    def _flex(self, window: int | None) -> Callable[..., Tensor]:
        from libs.kernels.attention.flex import FlexPlan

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

    # torch 2.11 has no enable_gqa argument, and always accepts grouped heads.
    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if asks else varlen_attn


def _flash_takes(q: Tensor, v: Tensor) -> bool:
    size = max(q.shape[-1], v.shape[-1])
    half = q.dtype in (torch.float16, torch.bfloat16)
    return half and size % 8 == 0 and size <= 192 and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _with_equal_heads(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
    """Flash attention needs one head size for q, k and v. Pads the smaller with zeros, which changes no result."""
    extra = q.shape[-1] - v.shape[-1]
    if extra > 0:
        return attend(q, k, F.pad(v, (0, extra)), **kwargs)[..., :-extra]
    if extra < 0:
        q, k = F.pad(q, (0, -extra)), F.pad(k, (0, -extra))
    return attend(q, k, v, **kwargs)


def _check(path: _Path, segments: list[tuple[int, int, int]]) -> Op:
    """An `Op` whose self-check compares `path` with SDPA in fp64, on a row with empty, partial and full blocks."""
    row = np.array(segments)

    def run(path: _Path, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        arrays = positions_of(row), np.repeat(row[:, 2], row[:, 1] - row[:, 0])
        position_ids, subtree_end = (torch.from_numpy(array).to(q.device) for array in arrays)
        return ForestAttention(row, position_ids, subtree_end)._run(path, q, k, v, q.shape[-1] ** -0.5, window)

    def example(
        random: Random, dtype: torch.dtype, heads: int, kv_heads: int, size: int, value_size: int, windowed: bool
    ) -> tuple[Any, ...]:
        shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
        return *(random(segments[-1][1], *shape, dtype=dtype) for shape in shapes), 300 if windowed else None

    return Op(f"{path}_attention", partial(run, "tiles"), partial(run, "tiles"), partial(run, path), example)


_CHECKS = {
    "varlen": _check("varlen", [(0, 410, 410), (410, 601, 601)]),
    "flex": _check("flex", [(0, 150, 540), (150, 410, 410), (410, 540, 540), (540, 601, 601)]),
}
