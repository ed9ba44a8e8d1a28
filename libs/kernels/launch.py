"""Runs a `@triton.jit` kernel where its tensors are: compiled on a GPU, in Triton's interpreter on a CPU."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction


def launch(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """kernel[grid](*args, **options). The first argument is a tensor. An empty grid does nothing."""
    if 0 in grid:
        return
    if not args[0].is_cuda:
        _interpret(kernel, grid, args, options)
    elif args[0].get_device() == torch.cuda.current_device():
        kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        with torch.cuda.device(args[0].device):
            kernel.run(*args, grid=grid, warmup=False, **options)


def as_rows(x: Tensor) -> Tensor:
    """[..., width] as [rows, width] with adjacent columns. Rows may lie any distance apart."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def power_of_two(n: int) -> int:
    """The smallest that is at least n. triton.next_power_of_2 costs microseconds on every launch."""
    return 1 << max(n - 1, 0).bit_length()


def tile_for(table: Mapping[int, tuple[int, ...]], columns: int) -> tuple[int, ...]:
    """The launch settings listed for the nearest width. The first is rows, scaled to keep the tile's size."""
    if columns in table:
        return table[columns]
    nearest = min(table, key=lambda listed: max(listed / columns, columns / listed))
    rows, *rest = table[nearest]
    return max(1, rows * nearest // columns), *rest


def multiprocessors(x: Tensor) -> int:
    """How many programs can run side by side. Off a GPU it is small, so that persistent loops still loop."""
    return _multiprocessors(x.get_device()) if x.is_cuda else 2


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def _interpret(kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: Any) -> None:
    """TRITON_INTERPRET=1 must be set before anything imports Triton, and then holds for the whole process.

    This does the same for one launch: while it lasts, calls to other jit functions, such as tl.sum, are
    interpreted too.
    """
    from unittest.mock import patch

    import numpy as np
    from triton.runtime import interpreter

    def call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def redirect_tensor(tensor: type, scope: Any, redirect: Any = interpreter._patch_lang_tensor) -> None:
        redirect(tensor, scope)
        # Triton 3.6 turns a loop's bounds into numbers in a way that NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", redirect_tensor))
        # A launch redirects the builtins of triton.language, but tl.sum and its kin use its module `core`.
        stack.callback(interpreter._patch_lang(interpreter.tl.standard.cdiv.fn).restore)
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes may overflow, as they do on a GPU
        interpreter.InterpretedFunction(kernel.fn)[grid](*args, **options)
