"""Runs the model with the weights that it began with, by swapping them in for a moment."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from libs.errors import UserError
from libs.finetuning.reference.origin import starting_checkpoint
from libs.parallel import local
from libs.training import Engine, TorchEngine


class InitialWeights:
    """A copy, in host memory, of this rank's part of the trained weights as the run began.

        initial = InitialWeights(engine)  # Before run.start, which loads the checkpoint of a run that continues.
        ...
        with initial.swapped_in():
            reference = group_log_probs(engine, groups, batching)

    Frozen weights are not copied. So with LoRA the copy is only as large as the adapter.
    """

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine, TorchEngine):
            raise UserError("The reference model's weights cannot be swapped in under DeepSpeed. Use --fsdp instead.")
        self._parameters = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
        self._saved, self._engine = list[torch.Tensor](), engine
        if engine.settings.dry_run:
            return
        if checkpoint := starting_checkpoint(engine.settings):
            engine.load(checkpoint, weights_only=True)
        # Pinned memory goes to a GPU at the link's full rate, and the host does not wait for it.
        for weight in map(local, self._parameters):
            self._saved.append(torch.empty(weight.shape, dtype=weight.dtype, pin_memory=weight.is_cuda).copy_(weight))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside this block the model has its initial weights. Afterwards it has exactly the trained ones again."""
        if not self._engine.mid_update:  # The trained weights wait in the memory of the last step's gradients.
            for parameter in self._parameters:
                parameter.grad = None
        trained = [local(parameter).clone() for parameter in self._parameters]
        self._load(self._saved)
        try:
            yield
        finally:
            self._load(trained)

    def _load(self, values: list[torch.Tensor]) -> None:
        weights, device = list(map(local, self._parameters)), self._engine.mesh.device
        if device.type == "cuda" and weights[0].is_cpu:  # FSDP2 may still be copying from its offloaded shards.
            torch.cuda.synchronize(device)
        for weight, value in zip(weights, values, strict=True):
            weight.copy_(value, non_blocking=weight.is_cuda)
