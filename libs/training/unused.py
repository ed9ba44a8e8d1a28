"""Parameters that a whole step did not use, such as an expert that no token was routed to.

In plain PyTorch such a parameter has no gradient, so the optimizer leaves it alone: no weight decay, no momentum.
DDP and FSDP2 need a gradient from every rank, so there it gets zeros, and the optimizer would move it. This file finds
those parameters and removes their zeros again, which makes every layout agree with one process.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from libs.parallel import Mesh, ParallelModel, local


class UnusedParameters:
    """Notes which of the `trained` parameters each backward pass of a step reaches on this rank."""

    def __init__(self, parallel: ParallelModel, trained: Mapping[str, Tensor], mesh: Mesh) -> None:
        self._trained, self._mesh = trained, mesh
        self._passes: list[tuple[Tensor | None, set[int]]] = []
        """For each pass, its loss and the ids of the parameters that it reached."""
        parallel.watch_backward(self._start_pass, self._note)

    def clear(self) -> None:
        self._passes = []

    def any_here(self) -> Tensor:
        """1 if only padding passes, or no passes, reached some parameter on this rank, and otherwise 0.

        If it is 0 on every rank, there is nothing to do. It stays on the device, so that the step does not wait for it.
        """
        one = torch.ones((), device=self._mesh.device)
        if all(len(reached) == len(self._trained) for _, reached in self._passes):
            return 1 - one
        is_real = [one if loss is None else (loss != 0) * one for loss, _ in self._passes]
        reached_by = {
            tuple(at for at, (_, reached) in enumerate(self._passes) if id(parameter) in reached)
            for parameter in self._trained.values()
        }
        return torch.stack([sum((is_real[at] for at in passes), 1 - one) == 0 for passes in reached_by]).any() * one

    def drop_gradients(self) -> None:
        """Remove the gradient of each parameter that no rank used. Every rank must call it."""
        # A pass whose loss is exactly 0 is padding. One process would not have run it, so it does not count.
        reached = set().union(*(ids for loss, ids in self._passes if loss is None or loss.item() != 0))
        used = [
            name
            for name, parameter in self._trained.items()
            if id(parameter) in reached or (parameter.grad is not None and local(parameter.grad).any())
        ]
        for name in self._trained.keys() - set().union(*self._mesh.gather(used)):
            self._trained[name].grad = None

    def _start_pass(self, loss: Tensor) -> None:
        self._passes.append((loss.detach(), set()))

    def _note(self, parameter: Tensor) -> None:
        if not self._passes:  # A subclass of ParallelModel may run its passes without announcing them.
            self._passes.append((None, set()))
        self._passes[-1][1].add(id(parameter))
