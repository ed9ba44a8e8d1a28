"""How a model is spread over the mesh, as far as a training step needs to know."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from libs.parallel.mesh import Mesh
from libs.parallel.offload import HostOffload
from libs.parallel.shards import is_dtensor, local

LossFunction = Callable[[Any, dict[str, Any]], Any]
"""`loss_fn(model, micro_batch)` runs the model, and returns the loss summed over the trained tokens, or a `Loss`."""
Objective = Callable[[Any], Tensor]
"""Records what a loss function returned, and gives the scalar to call `backward()` on."""

# Gradients up to this size are all-reduced in one buffer, because each collective has a fixed latency.
_SMALL_ELEMENTS = 2**16


class ParallelModel:
    """A model on one process. Each kind of parallelism is a subclass that overrides what it changes."""

    gradient_divisor = 1
    """DDP and FSDP2 average gradients over this many ranks. The engine wants the sum, so it scales the loss up."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self.module = module
        """The model itself. Its parameters' names are a checkpoint's keys, so no layout may change them."""
        self.mesh = mesh
        self._on_pass: Callable[[Tensor], None] = lambda _: None

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        """Leave the gradients of all `micro_batches` in the parameters, reduced over the ranks."""
        for index, micro_batch in enumerate(micro_batches):
            with self.accumulating(last=index == len(micro_batches) - 1):
                loss = objective(loss_fn(self.module, micro_batch))
                self._on_pass(loss)
                if loss.requires_grad:  # A loss function may return a constant for a padding micro-batch.
                    loss.backward()

    def watch_backward(self, on_pass: Callable[[Tensor], None], on_gradient: Callable[[Tensor], None]) -> None:
        """For the engine: report each backward pass on this rank, and then each parameter that the pass reaches.

        `on_pass` gets a scalar that is 0 if the pass is only padding.
        """
        self._on_pass = on_pass
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(on_gradient)

    def forward_only(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        for micro_batch in micro_batches:
            objective(loss_fn(self.module, micro_batch))

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """A context for one micro-batch's forward and backward. Gradient syncs that can wait happen in the `last`."""
        return nullcontext()

    def copies(self, name: str, parameter: Tensor) -> int:
        """How many ranks hold the same elements of `parameter` as this one. The global norm counts them once."""
        copies = self.mesh.world_size // self.mesh.pp.size
        if is_dtensor(parameter):
            for size, placement in zip(parameter.device_mesh.shape, parameter.placements, strict=True):
                copies //= 1 if placement.is_replicate() else size
        return copies


def sum_gradients(parameters: Iterable[Tensor], group: dist.ProcessGroup) -> None:
    """All-reduce the gradients of the `parameters` that train. One that this rank did not use adds zeros."""
    large, small = list[Tensor](), list[Tensor]()
    for parameter in parameters:
        if parameter.requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradient = local(parameter.grad)
            in_place = gradient.numel() > _SMALL_ELEMENTS and gradient.is_contiguous()
            (large if in_place else small).append(gradient)
    transfers = [dist.all_reduce(gradient, group=group, async_op=True) for gradient in large]
    if small:
        flat = torch.cat([gradient.flatten() for gradient in small])
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(small, flat.split([gradient.numel() for gradient in small]), strict=True):
            gradient.copy_(total.view_as(gradient))
    for transfer in transfers:
        transfer.wait()


def optimize_blocks(
    blocks: Iterable[nn.Module],
    *,
    activation_checkpointing: bool = False,
    compile: bool = False,
    activation_offload: bool = False,
) -> None:
    """Apply activation checkpointing and torch.compile to each block, in place, so that no parameter is renamed.

    Blocks of the same shape share one compiled graph, and FSDP2's communication stays outside it. With
    `activation_offload`, a checkpointed block on a GPU keeps its first argument in host memory until backward.
    """
    if activation_offload and not activation_checkpointing:
        raise ValueError("activation_offload moves the inputs of checkpointed blocks. Set activation_checkpointing.")
    offload = HostOffload()
    for block in blocks:
        forward = block.forward
        if compile:
            forward = torch.compile(forward)
        if activation_checkpointing:
            forward = partial(_recomputed, forward)
        if activation_offload:
            forward = partial(offload.run, forward)
        if compile or activation_checkpointing:
            block.forward = forward  # type: ignore[method-assign]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
