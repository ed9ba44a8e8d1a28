"""Replaying a decode step as a CUDA graph, so that its hundreds of small kernels cost one launch."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

logger = logging.getLogger(__name__)


class Graphs:
    """One graph for each number of rows. If not `enabled`, or if a capture fails, steps run as ordinary calls."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._warm: set[int] = set()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[[int], None], rows: int) -> None:
        # The first step of each size is an ordinary call, in which Triton compiles and checks its kernels.
        if self._enabled and rows in self._warm and rows not in self._graphs:
            try:
                self._graphs[rows] = self._capture(step, rows)
            except Exception as error:  # A model's own code can break a capture in any way.
                _warn_once(str(error).partition("\n")[0])
                self._enabled = False
        self._warm.add(rows)
        if rows in self._graphs:
            self._graphs[rows].replay()
        else:
            step(rows)

    def _capture(self, step: Callable[[int], None], rows: int) -> torch.cuda.CUDAGraph:
        """Record the step without running it. `torch.cuda.graph` would also empty the allocator's cache each time."""
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        torch.cuda.synchronize()
        # A step keeps none of the memory that it allocates, so all graphs can use one pool. "thread_local" lets
        # other threads, such as NCCL's watchdog and the checkpoint writer, go on using the GPU.
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            graph.capture_begin(pool=other.pool() if other else None, capture_error_mode="thread_local")
            try:
                with _refusing_to_wait():
                    step(rows)
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph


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
    logger.warning("Generating without CUDA graphs, which is slower, because the capture failed: %s", cause)
