"""Runs a `@triton.jit` kernel where its tensors are: compiled on a GPU, in Triton's interpreter on a CPU."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

LEAST_SHARED_MEMORY = 99 * 1024
"""That of an RTX 3090 or 4090, an A10 or an L4."""


def launch(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `kernel[grid](*args, **options)` on the device of the first argument. An empty grid does nothing."""
    if 0 in grid:
        return
    if torch.version.hip:
        options = _for_rocm(options)
    if not args[0].is_cuda:
        _interpret(kernel, grid, args, options)
    elif args[0].get_device() == torch.cuda.current_device():
        kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        with torch.cuda.device(args[0].device):
            kernel.run(*args, grid=grid, warmup=False, **options)


def _for_rocm(options: dict[str, Any]) -> dict[str, Any]:
    """The nearest launch options that an AMD GPU accepts. The kernels' own were chosen on NVIDIA's."""
    options = {name: x for name, x in options.items() if name != "maxnreg"}
    # Its warps have up to 64 threads instead of 32, and a program may have 1,024 threads.
    options["num_warps"] = max(1, options.get("num_warps", 4) // 2)
    # Its 64 KiB of shared memory holds two pipeline stages.
    return options | {name: min(options[name], 2) for name in ("num_stages", "STAGES") if name in options}


def as_rows(x: Tensor) -> Tensor:
    """[..., width] -> [rows, width], contiguous within each row. The stride between rows may be anything."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n. triton.next_power_of_2 would cost microseconds per launch."""
    return 1 << max(n - 1, 0).bit_length()


def tile_for(table: Mapping[int, tuple[int, ...]], columns: int) -> tuple[int, ...]:
    """The launch settings that `table` lists for the width nearest to `columns`.

    The first setting is the tile's number of rows. It is scaled so that the tile keeps its number of elements.
    """
    if columns in table:
        return table[columns]
    nearest = min(table, key=lambda listed: max(listed / columns, columns / listed))
    rows, *rest = table[nearest]
    return max(1, rows * nearest // columns), *rest


def multiprocessors(x: Tensor) -> int:
    """The GPU's number of multiprocessors. On a CPU it is 2, so that tests still exercise a kernel's tile loop."""
    return _properties(x.get_device()).multi_processor_count if x.is_cuda else 2


def shared_memory(x: Tensor) -> int:
    """The bytes of shared memory that one program may have. ROCm does not say, and has 64 KiB."""
    if not x.is_cuda:
        return LEAST_SHARED_MEMORY
    return getattr(_properties(x.get_device()), "shared_memory_per_block_optin", 2**16)


@functools.cache
def _properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


def _interpret(kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...], options: Any) -> None:
    """Runs one launch in Triton's interpreter.

    The usual switch, TRITON_INTERPRET=1, must be set before Triton is imported and applies to the whole process. So
    this patches Triton for the length of the launch instead. Other jit functions that the kernel calls, such as tl.sum,
    are interpreted too.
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
        # The interpreter patches triton.language, but tl.sum and similar functions call triton.language.core.
        stack.callback(interpreter._patch_lang(interpreter.tl.standard.cdiv.fn).restore)
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes may overflow, as they do on a GPU
        interpreter.InterpretedFunction(kernel.fn)[grid](*args, **options)
