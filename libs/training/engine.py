"""One optimizer step: accumulate, clip, update. The same calls drive one process, DDP, FSDP2 and DeepSpeed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from libs.data import Batch, Batches, MicroBatch, prefetch
from libs.errors import UserError
from libs.kernels.matmul import fastest_matmuls
from libs.parallel import LossFunction, Mesh, ParallelModel, local, whole
from libs.training.checkpoints.checkpoint import Checkpoint
from libs.training.checkpoints.sharded_state import load_state, save_state
from libs.training.flags.settings import TrainSettings

_FIRST_LOSS_SCALE = 2.0**16
_GOOD_STEPS_TO_DOUBLE = 2000


class Loss(NamedTuple):
    """What a loss function returns when one number is not enough. Every rank must use the same names."""

    total: Tensor
    """Summed over the trained tokens. It is divided by their count, minimised, and logged as `loss`."""
    penalties: Mapping[str, Tensor] = MappingProxyType({})
    """Summed over the examples. Each is divided by their count, minimised too, and logged under its name."""
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    """Summed over the trained tokens. Each is divided by their count, and only logged."""


class NotFiniteError(UserError):
    """The loss or the gradient is infinite or NaN. Every rank raises it, before the weights change."""


def model_loss(model: nn.Module, micro_batch: MicroBatch) -> Tensor | Loss:
    """The default loss function: the model computes its own, fused with its head."""
    return model(**micro_batch)


class Engine(ABC):
    """What a training loop, and `Run`, need from whatever owns the gradients and the optimizer."""

    checkpoint_format: str
    """A checkpoint's optimizer state can only be read by an engine with the same format."""

    def __init__(self, module: nn.Module, settings: TrainSettings, mesh: Mesh) -> None:
        self.module, self.settings, self.mesh = module, settings, mesh
        self._sums: dict[str, Tensor] = {}

    @abstractmethod
    def accumulate(self, batch: Batch, loss_fn: LossFunction = model_loss) -> None:
        """Compute the gradient of the global batch's mean loss."""

    @abstractmethod
    def update(self, lr_factor: float = 1.0) -> dict[str, float]:
        """Clip and step, at `lr_factor` times each group's own rate. Returns loss, lr, grad_norm and extras."""

    def evaluate(self, batches: Batches, loss_fn: LossFunction = model_loss) -> float:
        """The mean loss of a token of `batches`, or of their first `eval_iters`, with dropout off."""
        steps = range(1, min(len(batches), self.settings.eval_iters or len(batches)) + 1)
        total, tokens = torch.zeros((), dtype=_sum_dtype(self.mesh.device), device=self.mesh.device), 0

        def add(loss: Tensor | Loss) -> Tensor:
            value = loss.total if isinstance(loss, Loss) else loss
            total.add_(value)
            return value

        self.module.eval()
        with torch.no_grad(), fastest_matmuls(self.mesh.device, self.module):
            for batch in prefetch(batches, steps, self.mesh.device):
                self._forward_only(batch, self._in_compute_type(loss_fn), add)
                tokens += batch.tokens
        self.module.train()
        return self._sum_over_ranks(total / self.mesh.tp.size).item() / max(tokens, 1)

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each trained parameter of this rank's module, whole and in fp32. Every rank must read to the end."""

    @abstractmethod
    def save(self, folder: Path) -> Callable[[], object]:
        """Start writing the state into `folder`. Another thread calls the result, to wait for all ranks' files."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint, weights_only: bool = False) -> None:
        """Take a checkpoint's trained weights and, unless told otherwise, its optimizer state."""

    def scalar_state(self) -> dict[str, Any]:
        """A few plain values for the checkpoint's manifest; `load` finds them in `checkpoint.engine_state`."""
        return {}

    def local_gradients(self) -> dict[str, Tensor]:
        """This rank's part of each gradient of the last step, for histograms."""
        return {name: local(p.grad) for name, p in self.module.named_parameters() if p.grad is not None}

    def parameter_sizes(self) -> dict[str, tuple[torch.Size, float]]:
        """For each parameter, its whole shape, and how many of its elements this rank keeps."""
        return {name: (p.shape, local(p).numel()) for name, p in self.module.named_parameters()}

    @abstractmethod
    def _forward_only(self, batch: Batch, loss_fn: LossFunction, objective: Callable[[Any], Tensor]) -> None: ...

    def _in_compute_type(self, loss_fn: LossFunction) -> LossFunction:
        dtype = self.settings.compute_dtype
        if dtype == torch.float32:
            return loss_fn

        def with_autocast(model: nn.Module, micro_batch: MicroBatch) -> Any:
            with torch.autocast(self.mesh.device.type, dtype):
                return loss_fn(model, micro_batch)

        return with_autocast

    def _start_step(self, batch: Batch, scale: float) -> Callable[[Any], Tensor]:
        """The step's objective: it adds a micro-batch's terms to `_sums`, and gives `scale` × its share."""
        self._sums = {"loss": torch.zeros((), device=self.mesh.device)}
        # Sum first and divide by the global count: a mean of means overweights short micro-batches.
        tokens, examples = max(batch.tokens, 1), max(batch.examples, 1)

        def objective(loss: Tensor | Loss) -> Tensor:
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            terms = {"loss": loss.total / tokens} | {name: value / examples for name, value in loss.penalties.items()}
            for name, value in (terms | {name: value / tokens for name, value in loss.metrics.items()}).items():
                self._sums[name] = self._sums.get(name, 0) + value.detach().float()
            first, *rest = terms.values()
            return sum(rest, first) * scale

        return objective

    def _read_step(self, squared_norm: Tensor) -> tuple[dict[str, float], float]:
        """The step's sums and its gradient norm, over all ranks: its one wait for the device."""
        if self.mesh.pp.size > 1:  # Only a pipeline's last stage has seen the loss, and knows its terms.
            names = max(self.mesh.gather(list(self._sums)), key=len)
            self._sums = {name: self._sums.get(name, torch.zeros_like(self._sums["loss"])) for name in names}
        sums = torch.stack(list(self._sums.values())) / self.mesh.tp.size  # Tensor-parallel ranks hold one loss.
        *values, squared = self._sum_over_ranks(torch.cat([sums, squared_norm.to(sums).view(1)])).tolist()
        return dict(zip(self._sums, values, strict=True)), math.sqrt(squared)

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self.mesh.world_size > 1:
            dist.all_reduce(values)
        return values


class TorchEngine(Engine):
    """The engine for every layout in `libs.parallel`, and any torch optimizer."""

    checkpoint_format = "torch"

    def __init__(self, parallel: ParallelModel, optimizer: Optimizer, settings: TrainSettings, mesh: Mesh) -> None:
        super().__init__(parallel.module, settings, mesh)
        self.parallel, self.optimizer = parallel, optimizer
        self._trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if missed := [name for name, parameter in self._trained.items() if id(parameter) not in stepped]:
            raise UserError(
                f"The optimizer does not hold {missed[0]}. Freeze it, or build the optimizer after sharding."
            )
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._copies = {name: parallel.copies(name, parameter) for name, parameter in self._trained.items()}
        self._scales_loss = settings.dtype == "float16"
        self._loss_scale, self._good_steps = _FIRST_LOSS_SCALE if self._scales_loss else 1.0, 0
        self._save_group = mesh.new_host_group()
        self.module.train()

    def accumulate(self, batch: Batch, loss_fn: LossFunction = model_loss) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
        objective = self._start_step(batch, self._loss_scale * self.parallel.gradient_divisor)
        with fastest_matmuls(self.mesh.device, self.module):
            self.parallel.forward_backward(batch.micro_batches, self._in_compute_type(loss_fn), objective)

    def update(self, lr_factor: float = 1.0) -> dict[str, float]:
        gradients = {name: local(p.grad) for name, p in self._trained.items() if p.grad is not None}
        sums, norm = self._read_step(self._squared_norm(gradients))
        norm /= self._loss_scale
        metrics = {"loss": sums["loss"], "lr": self._peak_rates[0] * lr_factor, "grad_norm": norm} | sums
        if self._scales_loss:
            metrics["loss_scale"] = self._loss_scale

        if not (math.isfinite(norm) and math.isfinite(sums["loss"])):
            if self._loss_scale <= 1:
                raise NotFiniteError(f"the loss is {sums['loss']:.4g} and the gradient norm is {norm:.4g}")
            self._loss_scale, self._good_steps = self._loss_scale / 2, 0  # float16 overflowed: skip this step.
            return metrics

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
        return save_state(self.parallel, self.optimizer, folder, self._save_group)

    def load(self, checkpoint: Checkpoint, weights_only: bool = False) -> None:
        load_state(self.parallel, None if weights_only else self.optimizer, checkpoint)
        if self._scales_loss and not weights_only and checkpoint.engine_state:
            self._loss_scale, self._good_steps = (checkpoint.engine_state[key] for key in ("loss_scale", "good_steps"))

    def scalar_state(self) -> dict[str, Any]:
        return {"loss_scale": self._loss_scale, "good_steps": self._good_steps} if self._scales_loss else {}

    def _forward_only(self, batch: Batch, loss_fn: LossFunction, objective: Callable[[Any], Tensor]) -> None:
        self.parallel.forward_only(batch.micro_batches, loss_fn, objective)

    def _squared_norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """This rank's share of the squared norm: elements that n ranks hold count 1/n on each."""
        total = torch.zeros((), device=self.mesh.device)
        for copies in sorted(set(self._copies.values())):
            if held := [gradient for name, gradient in gradients.items() if self._copies[name] == copies]:
                total += torch.stack(_norms(held)).square().sum().to(total.device) / copies
        return total


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].device.type != "cpu":
        return list(torch._foreach_norm(tensors))
    # A CPU adds a tensor's squares one after another, which loses digits over millions. Rows are short.
    return [t.norm(dim=-1).norm() if t.numel() > 2**16 else t.norm() for t in tensors]


def _sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
