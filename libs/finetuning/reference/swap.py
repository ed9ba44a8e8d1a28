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
        self._saved, self._device = [], engine.mesh.device
        if engine.settings.dry_run:
            return
        if checkpoint := starting_checkpoint(engine.settings):
            engine.load(checkpoint, weights_only=True)
        self._saved = [local(parameter).to("cpu", copy=True) for parameter in self._parameters]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside this block the model has its initial weights. Afterwards it has exactly the trained ones again."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        if self._device.type == "cuda":  # With offloading, FSDP2 may still be copying from the shards in host memory.
            torch.cuda.synchronize(self._device)
        for index, parameter in enumerate(self._parameters):
            current = local(parameter).to("cpu", copy=True)
            local(parameter).copy_(self._saved[index])
            self._saved[index] = current
