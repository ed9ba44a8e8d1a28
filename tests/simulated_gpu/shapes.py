"""The result of an operator on fake tensors. torch's own way takes a millisecond, and a model repeats its calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_map_only

GPU = torch.device("cuda", 0)


class _Mode(FakeTensorMode):
    avoid_device_init = True

    def may_turn_const(self, tensor: Tensor) -> bool:
        return False


_mode = _Mode(allow_non_fake_inputs=True)
_results: dict[Any, Any] = {}


def empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return FakeTensor(_mode, torch.empty(like.shape, dtype=dtype or like.dtype, device="meta"), GPU)


def result_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises an error if the call mixes devices, or if the result's shape depends on values."""
    if operator.is_view:
        with in_kernel_invocation_manager(_mode):
            views = operator(*args, **kwargs)
        return tree_map_only(Tensor, lambda view: FakeTensor(_mode, view, GPU), views)
    key = operator, _describe(args), *kwargs, _describe(list(kwargs.values()))
    if key in _results:
        return _results[key](args, kwargs)
    with _mode:
        result = operator(*args, **kwargs)
    if result is None:
        _results[key] = lambda args, kwargs: None
    elif not isinstance(result, FakeTensor) or not result.is_cuda or torch.Tag.inplace_view in operator.tags:
        pass
    elif args and result is args[0]:
        _results[key] = lambda args, kwargs: args[0]
    elif not (operator._schema.is_mutable or "unsafe" in operator.name()):  # Then the result has memory of its own.
        layout, dtype = (result.shape, result.stride()), result.dtype
        _results[key] = lambda *_: FakeTensor(_mode, torch.empty_strided(*layout, dtype=dtype, device="meta"), GPU)
    return result


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return type(value), value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)
