"""Replaying a decode step as a CUDA graph, so that its hundreds of small kernels cost one launch."""

import logging
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# The calls at which a step is captured. In the first call Triton compiles and checks its kernels. A capture can fail
# for a passing reason, such as a lack of memory, so it is tried again, ever more rarely.
_ATTEMPTS = {2 * 8**n for n in range(10)}


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: tuple[Tensor, ...]
    sources: list[Any]
    """What was last copied into `inputs`."""


class Graphs:
    """One graph for each kind of inputs. If not `enabled`, or if a capture fails, steps run as ordinary calls."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._graphs: dict[tuple[Any, ...], _Captured] = {}
        weakref.finalize(self, _release, self._graphs).atexit = False

    def run(self, step: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> tuple[Tensor, ...]:
        """`step(*inputs)`. An input that is the same object as in the last call must not have changed."""
        if not self._enabled:
            return step(*inputs)
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        self._calls[key] += 1
        if key not in self._graphs and self._calls[key] in _ATTEMPTS:
            try:
                self._graphs[key] = self._capture(step, inputs)
            except Exception as error:  # A model's own code can break a capture in any way.
                _warn_once(str(error).partition("\n")[0])
        if key not in self._graphs:
            return step(*inputs)
        graph, buffers, outputs, sources = self._graphs[key]
        for buffer, new, old in zip(buffers, inputs, sources, strict=True):
            if isinstance(new, Tensor) and new is not old:
                buffer.copy_(new)
        sources[:] = inputs
        graph.replay()
        return tuple(output.clone() for output in outputs)

    def clear(self) -> None:
        """Call this when a tensor that the steps use is replaced."""
        self._calls.clear()
        _release(self._graphs)

    def _capture(self, step: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Any]) -> _Captured:
        """Record the step without running it. `torch.cuda.graph` would also empty the allocator's cache each time."""
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        buffers = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
        torch.cuda.synchronize()
        # A step's outputs are copied at once, so all graphs can use one pool. "thread_local" lets other threads, such
        # as NCCL's watchdog and the checkpoint writer, go on using the GPU.
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            graph.capture_begin(pool=other.graph.pool() if other else None, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait():
                    outputs = step(*buffers)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return _Captured(graph, buffers, outputs, list(inputs))


def _release(graphs: dict[Any, _Captured]) -> None:
    if graphs:
        graphs.clear()
        torch.cuda.empty_cache()  # Nothing else can use the memory of their pool until this gives it back.


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Make torch raise an error where it would wait for the GPU. CUDA's own error would leave the capture broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # The same one each time, because cuBLAS keeps a workspace for every stream.


@cache
def _warn_once(cause: str) -> None:
    logger.warning("A step runs without a CUDA graph, which is slower, because the capture failed: %s", cause)
