"""The step on one process, DDP, FSDP2 and the other layouts, with float16's loss scale."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from libs.data import Batch
from libs.errors import UserError
from libs.kernels.joined import across_passes
from libs.kernels.matmul import fastest_matmuls
from libs.parallel import Mesh, ParallelModel, local, whole
from libs.parallel.model import LossFunction, Objective
from libs.training.checkpoints.buffers import save_buffers
from libs.training.checkpoints.checkpoint import Checkpoint
from libs.training.checkpoints.sharded_state import load_state, save_state
from libs.training.engine import Engine, NotFiniteError
from libs.training.flags.settings import TrainSettings
from libs.training.loss import model_loss
from libs.training.norms import Norms
from libs.training.optimizers import share_work
from libs.training.unused import UnusedParameters

_FIRST_LOSS_SCALE = 2.0**16
_GOOD_STEPS_TO_DOUBLE = 2000


class TorchEngine(Engine):
    """The engine for every layout in `libs.parallel`, and any torch optimizer.

    With `layer_norms`, `update` also returns each layer's `grad_norm/LAYER` and `weight_norm/LAYER`. The gradients are
    those before clipping, and the weights those before the update.
    """

    checkpoint_format = "torch"

    def __init__(
        self,
        parallel: ParallelModel,
        optimizer: Optimizer,
        settings: TrainSettings,
        mesh: Mesh,
        *,
        layer_norms: bool = False,
    ) -> None:
        super().__init__(parallel.module, settings, mesh)
        self.parallel, self.optimizer = parallel, optimizer
        self._trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if missed := [name for name, parameter in self._trained.items() if id(parameter) not in stepped]:
            raise UserError(
                f"The optimizer does not hold {missed[0]}. Freeze it, or build the optimizer after sharding."
            )
        share_work(optimizer, self._trained, mesh)
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        copies = {name: parallel.copies(name, parameter) for name, parameter in self._trained.items()}
        self._norms, self._layer_norms = Norms(copies, mesh.device), layer_norms
        self._unused = UnusedParameters(parallel, self._trained, mesh)
        self._accumulating = False
        """Whether the gradients are waiting for `update`. After it they stay, for histograms, until the next step."""
        self._scales_loss = settings.dtype == "float16"
        self._loss_scale, self._good_steps = _FIRST_LOSS_SCALE if self._scales_loss else 1.0, 0
        self.module.train()

    def accumulate(self, batch: Batch, loss_fn: LossFunction = model_loss) -> None:
        # An earlier call's gradients are already summed over the ranks. Set them aside, or they would be summed again.
        earlier = {p: p.grad.clone() for p in self._trained.values() if self._accumulating and p.grad is not None}
        for parameter in self._trained.values():
            parameter.grad = None
        if not self._accumulating:
            self._unused.clear()
        self._accumulating = True
        objective = self._objective(batch, self._loss_scale * self.parallel.gradient_divisor)
        micro_batches = batch.to(self.mesh.device).micro_batches
        # Keeping the casts takes memory. A CPU gains little from it, and a single pass nothing.
        shared = across_passes() if len(micro_batches) > 1 and self.mesh.device.type == "cuda" else nullcontext()
        with torch.enable_grad(), fastest_matmuls(self.mesh.device, self.module), shared:
            self.parallel.forward_backward(micro_batches, self._in_compute_type(loss_fn), objective)
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def _update(self, lr_factor: float) -> dict[str, float]:
        self._accumulating = False
        gradients = {name: local(p.grad) for name, p in self._trained.items() if p.grad is not None}
        any_unused, squares, layers = self._unused.any_here(), self._norms.squares(gradients), {}
        if self._layer_norms:
            weights = self._norms.squares({name: local(p.detach()) for name, p in self._trained.items()})
            layers = self._norms.by_layer("grad_norm", squares) | self._norms.by_layer("weight_norm", weights)
        means, totals = self._read_step(squared_norm=squares.sum(), any_unused=any_unused, **layers)
        norm = math.sqrt(totals["squared_norm"]) / self._loss_scale
        metrics = {"loss": means["loss"], "lr": self._peak_rates[0] * lr_factor, "grad_norm": norm} | means
        if self._scales_loss:
            metrics["loss_scale"] = self._loss_scale
        for kind, scale in ("grad_norm/", self._loss_scale), ("weight_norm/", 1):
            metrics |= {name: math.sqrt(total) / scale for name, total in totals.items() if name.startswith(kind)}

        if not (math.isfinite(norm) and math.isfinite(means["loss"])):
            if self._loss_scale <= 1:
                raise NotFiniteError(f"the loss is {means['loss']:.4g} and the gradient norm is {norm:.4g}")
            self._loss_scale, self._good_steps = self._loss_scale / 2, 0  # float16 overflowed: skip this step.
            return metrics

        if totals["any_unused"]:
            self._unused.drop_gradients()
        clip = self.settings.grad_clip
        factor = (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / self._loss_scale
        if factor != 1 and gradients:
            torch._foreach_mul_(list(gradients.values()), factor)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * lr_factor
        with fastest_matmuls(self.mesh.device, self.module):
            self.optimizer.step()
        self._good_steps += 1
        if self._scales_loss and self._good_steps % _GOOD_STEPS_TO_DOUBLE == 0:
            self._loss_scale *= 2
        return metrics

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, whole(parameter)) for name, parameter in self._trained.items())

    def save(self, folder: Path) -> Callable[[], object]:
        write_buffers = save_buffers(self.module, self.mesh, folder)
        wait_for_state = save_state(self.parallel, self._trained, self.optimizer, folder, self.save_group)

        def finish() -> None:
            wait_for_state()
            write_buffers()

        return finish

    def _load_state(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        load_state(self.parallel, self._trained, None if weights_only else self.optimizer, checkpoint)
        if self._scales_loss and not weights_only and "good_steps" in checkpoint.engine_state:
            self._loss_scale, self._good_steps = (checkpoint.engine_state[key] for key in ("loss_scale", "good_steps"))

    def scalar_state(self) -> dict[str, Any]:
        scaling = {"loss_scale": self._loss_scale, "good_steps": self._good_steps} if self._scales_loss else {}
        return super().scalar_state() | scaling

    def _forward_only(self, batch: Batch, loss_fn: LossFunction, objective: Objective) -> None:
        self.parallel.forward_only(batch.micro_batches, loss_fn, objective)
