"""Attention over a forest: a packed row in which examples that start with the same tokens share those tokens.

For example, the sequences `a b c` and `a b d` form a tree, which is stored in depth-first order:

    token        a  b  c  d
    index        0  1  2  3
    position     0  1  2  2
    subtree_end  4  4  3  4      the index after the token's last descendant

A token attends to itself and to its ancestors, so query q sees key k when `k <= q < subtree_end[k]`. Here `d` sees
`a` and `b`, but not `c`. A *segment* is a run of tokens with no branch in it: `a b`, `c` and `d`.

There are five implementations, called paths. None of them builds the mask of a whole row.

| row | path |
|---|---|
| on CUDA in 16 bits, with no cap or sinks, and unless most tokens are shared | flash attention (varlen.py) |
| other rows on CUDA | FlexAttention, with a block mask computed on the CPU (flex.py) |
| on a CPU, with examples of up to 1,280 tokens | matmuls, one block of queries at a time (blocks.py) |
| other rows on a CPU; MPS; short rows; dropout | scaled_dot_product_attention (SDPA), in tiles (tiles.py) |
| what tiles cannot do: a cap, sinks, or masks too large to keep | recomputed in backward (streamed.py) |

Each path plans its work from the segments, which are a NumPy array, so no layer has to wait for the GPU.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.attention.blocks import Blocks
from libs.kernels.attention.sdpa import flash_takes
from libs.kernels.attention.streamed import Streamed
from libs.kernels.attention.tiles import Tiles, stored_pairs
from libs.kernels.attention.varlen import VarlenPlan, copied_keys
from libs.kernels.attention.visibility import Visibility, positions_of
from libs.kernels.op import Op, Random
from libs.kernels.selection import Kernels

_Path = Literal["tiles", "blocks", "streamed", "varlen", "flex"]
_Reach = tuple[int | None, int | None]  # window, chunk

# SDPA handles a row this short in one or two calls, while FlexAttention would need extra compilations for it.
_SHORT_ROW = 256
# The longest example for the blocks path. Past it, the CPU's flash attention wastes little, and is as fast.
_DEEPEST_BLOCKS = 1280
# It is as fast from this mean position on, if it gets fp32 and needs no mask.
_SHALLOW_ROW = 320
# The most query-key pairs that the tiles path may hold. A pair of its masks takes up to 5 bytes.
_MOST_STORED_PAIRS = 2**26


class ForestAttention:
    """One row's attention. The plan is made at the first call, and every layer reuses it.

    `segments` is [segments, 3]: each segment's start, stop and subtree end. If `kernels` is given, the two CUDA paths
    are used only if `--kernels` allows them and they pass the self-check.
    """

    def __init__(self, segments: np.ndarray, device: torch.device, kernels: Kernels | None = None) -> None:
        self._segments = segments
        self._device = device
        self._kernels = kernels
        self._fused = device.type == "cuda"
        positions = positions_of(segments)
        self._depth = int(positions.max()) + 1
        self._deep_and_unforked = positions.mean() > _SHALLOW_ROW and (segments[:, 1] == segments[:, 2]).all()
        self._plans: dict[tuple[_Path, _Reach], Callable[..., Tensor]] = {}
        self._copied_keys = cache(lambda reach: copied_keys(Visibility.of(segments, *reach)))
        self._stored_pairs = cache(lambda reach, scores: stored_pairs(Visibility.of(segments, *reach), scores))

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """q: [tokens, heads, d], k: [tokens, kv_heads, d], v: [tokens, kv_heads, d_v] -> [tokens, heads, d_v]

        With a sliding `window`, a query sees only that many positions, including its own. With `chunk`, it sees only
        the positions p with the same `p // chunk` as its own. `softcap` turns each scaled score s into
        `softcap * tanh(s / softcap)`. `sinks`: [heads] is one more score in each softmax, which has no value and is
        neither scaled nor capped. The sizes and the options may differ from one layer to the next.
        """
        # The plan differs from row to row, so a compiled block that traced it would compile for each row.
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        options = {"softcap": softcap or None, "sinks": sinks, "dropout": dropout or None}
        return attend(q, k, v, scale, (window, chunk), **{name: x for name, x in options.items() if x is not None})

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: _Reach, **options: Any) -> Tensor:
        """`options` has only those of softcap, sinks and dropout that are in use."""
        device = q.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
        q, k, v = (x.to(dtype) if x.stride(-1) == 1 else x.to(dtype).contiguous() for x in (q, k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        window, chunk = (limit if limit and limit < self._depth else None for limit in reach)
        reach = window, chunk  # A limit that no sequence of the row reaches needs no plan of its own.
        with torch.autocast(device, enabled=False):
            return self._run(self._choose(q, k, v, reach, options), q, k, v, reach, scale=scale, **options)

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, reach: _Reach, options: dict[str, Any]) -> _Path:
        if "dropout" not in options:
            if self._fused and (path := self._choose_fused(q, k, v, reach, options)):
                return path
            suits_flash = self._depth > _DEEPEST_BLOCKS or (self._deep_and_unforked and q.element_size() > 2)
            if q.is_cpu and not suits_flash:
                return "blocks"  # It computes in fp32, and still beats SDPA in 16 bits.
        if "softcap" in options or "sinks" in options:
            return "streamed"
        # SDPA has only its math kernel for training on MPS, and for dropout on a CPU.
        stores_scores = q.is_mps or (q.is_cpu and "dropout" in options)
        return "tiles" if self._stored_pairs(reach, stores_scores) <= _MOST_STORED_PAIRS else "streamed"

    def _choose_fused(self, q: Tensor, k: Tensor, v: Tensor, reach: _Reach, options: dict[str, Any]) -> _Path | None:
        sizes = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
        switches = *(limit is not None for limit in reach), "softcap" in options, "sinks" in options

        def passes(check: str) -> bool:
            op = _CHECKS[check]
            return self._kernels is None or self._kernels.pick(op, q.dtype, *sizes, *switches) is op.triton

        # Flash attention needs no compiling. It is used unless its copies would more than double the keys' memory.
        copies = self._copied_keys(reach)
        if copies <= len(q) and not options and flash_takes(q, v) and passes("forked" if copies else "varlen"):
            return "varlen"
        return "flex" if len(q) > _SHORT_ROW and min(sizes[2:]) >= 16 and passes("flex") else None

    def _run(self, path: _Path, q: Tensor, k: Tensor, v: Tensor, reach: _Reach, **options: Any) -> Tensor:
        if (path, reach) not in self._plans:
            self._plans[path, reach] = self._plan(path, reach)
        plan = self._plans[path, reach]
        return plan(q, k, v, **options) if path in ("flex", "blocks") else _with_equal_heads(plan, q, k, v, **options)

    def _plan(self, path: _Path, reach: _Reach) -> Callable[..., Tensor]:
        visibility = Visibility.of(self._segments, *reach)
        if path == "flex":
            from libs.kernels.attention.flex import FlexPlan

            return FlexPlan(visibility, self._device)
        if path == "varlen":
            return VarlenPlan(visibility, reach[0], self._device)
        if path == "blocks":
            return Blocks(visibility)
        return Tiles(visibility, self._device) if path == "tiles" else Streamed(visibility, self._device)


def _with_equal_heads(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
    """Flash attention needs one head size for q, k and v. Pads the smaller with zeros, which changes no result."""
    extra = q.shape[-1] - v.shape[-1]
    if extra > 0:
        return attend(q, k, F.pad(v, (0, extra)), **kwargs)[..., :-extra]
    if extra < 0:
        q, k = F.pad(q, (0, -extra)), F.pad(k, (0, -extra))
    return attend(q, k, v, **kwargs)


def _check(name: str, path: _Path, segments: list[tuple[int, int, int]]) -> Op:
    """An `Op` whose self-check compares `path` with plain PyTorch, on a row with empty, partial and full blocks."""
    row = np.array(segments)

    def run(path: _Path, q: Tensor, k: Tensor, v: Tensor, reach: _Reach, softcap: Any, sinks: Any) -> Tensor:
        options = {key: x for key, x in (("softcap", softcap), ("sinks", sinks)) if x is not None}
        return ForestAttention(row, q.device)._run(path, q, k, v, reach, scale=q.shape[-1] ** -0.5, **options)

    def example(
        random: Random, dtype: torch.dtype, heads: int, kv_heads: int, size: int, value_size: int, *switches: bool
    ) -> tuple[Any, ...]:
        windowed, chunked, capped, has_sinks = switches
        shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
        return (
            *(random(segments[-1][1], *shape, dtype=dtype) for shape in shapes),
            (300 if windowed else None, 350 if chunked else None),
            2.0 if capped else None,
            random(heads, dtype=dtype) if has_sinks else None,
        )

    return Op(name, partial(run, "streamed"), partial(run, "streamed"), partial(run, path), example)


_FORKED = [(0, 150, 540), (150, 410, 410), (410, 540, 540), (540, 601, 601)]
_CHECKS = {
    "varlen": _check("varlen_attention", "varlen", [(0, 410, 410), (410, 601, 601)]),
    "forked": _check("forked_varlen_attention", "varlen", _FORKED),
    "flex": _check("flex_attention", "flex", _FORKED),
}
