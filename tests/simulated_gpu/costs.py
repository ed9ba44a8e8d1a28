"""The launches, bytes and FLOPs of one call to an operator on a GPU.

An operator is one launch, and reads or writes each of its tensors once. The tables list the exceptions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tests.simulated_gpu.trace import Launch

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"}
_FREE |= {"is_pinned", "is_same_size", "record_stream", "sym_size", "unsafe_split", "unsafe_split_with_sizes"}
_IGNORE_FIRST = {"zeros_like", "ones_like", "full_like", "rand_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "_foreach_copy_"}
_GATHER = {"embedding", "index", "index_select", "gather"}
_SCATTER = {"index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_MATMULS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
# Flash attention's backward has a kernel before and after its main one, and two that sum over grouped heads.
_SEVERAL = {"_scaled_dot_product_flash_attention_backward": 5}
_SEVERAL |= {"_scaled_dot_product_efficient_attention_backward": 3, "_flash_attention_backward": 5}
_SEVERAL |= {"embedding_dense_backward": 2}
# One launch of a foreach operator takes 320 blocks of 65,536 elements, and this many tensors from each of its lists.
_FOREACH_BLOCKS, _FOREACH_ELEMENTS, _FOREACH_TENSORS = 320, 65536, (110, 64, 48, 36, 30)


def size(tensors: Iterable[Tensor]) -> int:
    """The bytes in `tensors`. An expanded dimension adds none."""
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


def launches(name: str, args: Sequence[Any], kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> list[Launch]:
    """`inputs` and `outputs` are the call's tensors that are on the GPU."""
    if name in _FREE or not any(x.numel() for x in outputs or inputs):
        return []
    first = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
    others = [x for x in inputs if not any(x is each for each in (*first, kwargs.get("out")))]
    if name.startswith(("_foreach", "_fused_adam")):
        lists = [each for each in args if isinstance(each, list | tuple) and each and isinstance(each[0], Tensor)]
        blocks = sum(-(-x.numel() // _FOREACH_ELEMENTS) for x in first)
        count = max(-(-blocks // _FOREACH_BLOCKS), -(-len(first) // _FOREACH_TENSORS[len(lists) - 1]))
        rewritten = 3 if name.startswith("_fused") else int(name.endswith("_") and name not in _OVERWRITE)
        return [Launch(name, (size(inputs) + size(outputs) + rewritten * size(first)) / count)] * count
    if name in _GATHER:
        moved = size(others) + 2 * size(outputs)
    elif name in _SCATTER:
        moved = 2 * size(others)
    elif name in _IGNORE_FIRST or name in _OVERWRITE or kwargs.get("beta") == 0:
        moved = size(outputs) + size(others) * (name not in _IGNORE_FIRST)
    else:
        moved = size(outputs) + size(inputs) - size(outputs) * ("out" in kwargs and kwargs["out"] is not args[0])
    return [Launch(name, moved, _flops(name, args)), *[Launch(name, 0)] * (_SEVERAL.get(name, 1) - 1)]


def attention_flops(pairs: float, width: int, *, backward: bool) -> float:
    """For this many visible pairs of a query and a key. Forward has two matmuls, and backward five."""
    return 2 * pairs * width * (5 if backward else 2)


def _flops(name: str, args: Sequence[Any]) -> float:
    if name in _MATMULS:
        a, b = args[_MATMULS[name] :][:2]
        return 2 * a.numel() * b.shape[-1]
    backward = name.endswith("backward")
    if name.startswith("_flash_attention"):
        from tests.simulated_gpu.tensors import values

        queries, keys = [values(x).diff().double() for x in args if isinstance(x, Tensor) and x.dtype == torch.int32][
            :2
        ]
        pairs = float((queries * (keys - queries / 2)).sum())
        return attention_flops(pairs, math.prod(args[0].shape[1:]), backward=backward)
    if name.startswith("_scaled_dot_product"):  # Only a causal call goes to flash attention.
        (batch, heads, queries, width), keys = args[0].shape, args[1 + backward].shape[2]
        return attention_flops(batch * queries * keys / (2 if "flash" in name else 1), heads * width, backward=backward)
    return 0
