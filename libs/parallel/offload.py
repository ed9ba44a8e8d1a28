"""Keeping the inputs of checkpointed blocks in host memory, between the forward and the backward pass.

The copies run on a side stream. A block's input is copied out while that block computes. In backward, it is copied
back while the block above computes. So the device holds at most two of these inputs, however many blocks there are.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, so a tensor is stored in pieces of such a size.
_PIECE_BYTES = 2**26


class HostOffload:
    """One object serves all the blocks of a model, because it follows their order to prefetch."""

    def __init__(self) -> None:
        self._newest: weakref.ref[_OnHost] | None = None

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, which saves its first argument for backward. Whatever else it saves stays where it is."""
        hidden = args[0] if args and torch.is_grad_enabled() else None
        if not (isinstance(hidden, Tensor) and _has_own_memory(hidden.device) and hidden.is_contiguous()):
            return function(*args, **kwargs)
        stored = _OnHost(hidden, below=self._newest)
        self._newest = weakref.ref(stored)
        identity = id(hidden)  # Autograd may hold on to the hooks, so they must not refer to `hidden` itself.

        def pack(tensor: Tensor) -> Any:
            return stored if id(tensor) == identity else tensor.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x if isinstance(x, Tensor) else x.fetch()):
                return function(*args, **kwargs)
        finally:
            stored.wait()  # After this, the device may reuse the memory of `hidden`.


def _has_own_memory(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


class _OnHost:
    """A tensor's copy in pinned memory. `below` is the copy that backward will need after this one.

    Device memory is only ever allocated on the main stream, and is freed only once that stream has waited for the copy
    that uses it. `record_stream` would do instead, but then the allocator could not reuse the memory at once.
    """

    def __init__(self, tensor: Tensor, below: "weakref.ref[_OnHost] | None") -> None:
        self._fetched: Tensor | None = None
        self._below, self._shape, self._dtype, self._device = below, tensor.shape, tensor.dtype, tensor.device
        self._streams: Any = torch.get_device_module(tensor.device)
        pieces = _pieces(tensor.detach())
        self._pieces = [torch.empty(len(piece), dtype=piece.dtype, pin_memory=tensor.is_cuda) for piece in pieces]
        self._copy(self._pieces, pieces)

    def wait(self) -> None:
        """Make the main stream wait for the latest copy. The host does not wait."""
        self._copied.wait(self._streams.current_stream(self._device))

    def fetch(self) -> Tensor:
        tensor = self._prefetch()
        self.wait()
        self._fetched = None
        if below := self._below and self._below():
            below._prefetch()
        return tensor

    def _prefetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            self._copy(_pieces(self._fetched), self._pieces)
        return self._fetched

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        side = _side_stream(self._device)
        side.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = self._streams.Event()
        self._copied.record(side)

    def __del__(self) -> None:
        if self._fetched is not None:  # Backward stopped above this block.
            self.wait()


def _pieces(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(_PIECE_BYTES // tensor.element_size()))
