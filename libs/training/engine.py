"""One optimizer step: accumulate, clip, update. The same calls drive one process, DDP, FSDP2 and DeepSpeed."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from libs.data import Batch, Batches, MicroBatch
from libs.data.batches import prefetch
from libs.errors import UserError
from libs.kernels.matmul import fastest_matmuls
from libs.parallel import Mesh, local, whole
from libs.parallel.model import LossFunction, Objective
from libs.parallel.rounding import Shard
from libs.training.checkpoints.buffers import load_buffers, persistent_buffers
from libs.training.checkpoints.checkpoint import FROM_16_BITS, Checkpoint
from libs.training.flags.settings import TrainSettings
from libs.training.loss import Unit, model_loss, terms_of
from libs.training.totals import Totals

T = TypeVar("T")

# Autocast leaves these in fp32, like vectors: routers, norms, position embeddings, and parts of recurrent layers.
_USED_IN_FP32 = re.compile(r"\b(gate|router|wpe|conv|conv1d|A_log)\b|norm|position")


class NotFiniteError(UserError):
    """The loss or the gradient is infinite or NaN. Every rank raises it, before the weights change."""


class Gradient(IntEnum):
    """The most that any update so far has had."""

    NONE = 0
    """No loss has depended on a trained weight."""
    ZERO = 1
    NONZERO = 2


class Engine(ABC):
    """Owns the gradients and the optimizer. Every rank must make the same calls, in the same order."""

    checkpoint_format: str
    """A checkpoint's optimizer state can only be read by an engine with the same format."""

    def __init__(self, module: nn.Module, settings: TrainSettings, mesh: Mesh) -> None:
        self.module, self.settings, self.mesh = module, settings, mesh
        self._step_totals: Totals[tuple[str, str]] = Totals(mesh)
        """Keyed by kind and name. The kinds are "minimised", "metric", and "engine" for the engine's own numbers."""
        widest = torch.float32 if mesh.device.type == "mps" else torch.float64
        self._evaluation_totals: Totals[tuple[str, str, Unit]] = Totals(mesh, widest)
        self.tokens: tuple[int, ...] = (0, 0, 0)
        """The trained, input and computed tokens of every `accumulate` so far."""
        self.updates, self.mid_update = 0, False
        """`mid_update` lasts from an `accumulate` until its `update` has returned."""
        self.gradient, self._has_graph = Gradient.NONE, False
        self.has_buffers = bool(persistent_buffers(module))
        self._from_16_bits: set[str] = set()
        """The trained matrices that began as 16-bit numbers. Rounding them to the nearest would undo small updates."""

    @abstractmethod
    def accumulate(self, batch: Batch, loss_fn: LossFunction = model_loss) -> None:
        """Compute the gradient of the batch's mean loss, where `loss_fn(model, micro_batch)` gives the sums.

        A second call before `update` adds its gradient and its logged terms to the first's, as a second
        `backward()` does in PyTorch.
        """

    def update(self, lr_factor: float = 1.0) -> dict[str, float]:
        """Clip the gradient and step the optimizer, at `lr_factor` times each parameter group's own rate.

        Returns `loss`, `lr`, `grad_norm`, and the mean of each penalty and metric of the loss function.
        """
        metrics = self._update(lr_factor)
        if metrics["grad_norm"] != 0:
            self.gradient = Gradient.NONZERO
        elif self.gradient == Gradient.NONE and any(self.mesh.gather(self._has_graph)):
            self.gradient = Gradient.ZERO
        self.updates, self.mid_update = self.updates + 1, False
        return metrics

    def evaluate(self, batches: Batches, loss_fn: LossFunction = model_loss) -> float:
        """The `loss` of `evaluate_terms`."""
        return self.evaluate_terms(batches, loss_fn)["loss"]

    def evaluate_terms(self, batches: Batches, loss_fn: LossFunction = model_loss) -> dict[str, float]:
        """The means of `loss`, the penalties and the metrics over `batches`, or their first `--eval_iters`.

        Dropout is off. Validation data from several files has `parts`. Then each file's loss is also given, as
        `loss/NAME`, and `--eval_iters` applies to each file.
        """
        parts = evaluated_parts(batches)
        totals, counts = self._evaluation_totals, {part: {"tokens": 0, "examples": 0} for part in parts}
        penalties: set[str] = set()

        def add(returned: Any) -> Tensor:
            minimised, metrics = terms_of(returned)
            penalties.update(minimised.keys() - {"loss"})
            for name, term in (minimised | metrics).items():
                totals.add((part, name, term.over), term.sum / self.mesh.tp.size)
            return minimised["loss"].sum

        with self._without_training():
            for part, data in parts.items():
                steps = range(1, min(len(data), self.settings.eval_iters or len(data)) + 1)
                for batch in prefetch(data, steps, self.mesh.device):
                    self._forward_only(batch, self._in_compute_type(loss_fn), add)
                    counts[part]["tokens"] += batch.tokens
                    counts[part]["examples"] += batch.examples

        means, by_part = {"loss": 0.0}, {f"loss/{part}": 0.0 for part in parts if part}
        for (part, name, over), total in totals.take().items():
            means[name] = means.get(name, 0.0) + total / max(sum(count[over] for count in counts.values()), 1)
            if part and name == "loss":
                by_part[f"loss/{part}"] += total / max(counts[part][over], 1)
        if means["loss"] == 0:
            means["loss"] = sum(means[name] for name in sorted(set().union(*self.mesh.gather(penalties))))
        return means | by_part

    def predict(self, batch: Batch, function: Callable[[Any, MicroBatch], T]) -> list[T]:
        """What `function(model, micro_batch)` returns for each of this rank's micro-batches.

        It runs in the compute type, with dropout off and without gradients. In a pipeline, only the ranks of the last
        stage call `function`, and the others get an empty list.
        """
        results: list[T] = []

        def keep(result: Any) -> Tensor:
            results.append(result)
            return torch.zeros((), device=self.mesh.device)  # A pipeline's last stage must return a loss.

        with self._without_training():
            self._forward_only(batch.to(self.mesh.device), self._in_compute_type(function), keep)
        return results

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each trained parameter of this rank's module, whole and in fp32. Every rank must read to the end."""

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Each buffer of this rank's module that belongs in a `state_dict`, and so in a checkpoint."""
        return ((name, whole(buffer)) for name, buffer in persistent_buffers(self.module).items())

    @abstractmethod
    def save(self, folder: Path) -> Callable[[], object]:
        """Start writing the state into `folder`. Another thread calls the result, to finish this rank's files."""

    def load(self, checkpoint: Checkpoint, weights_only: bool = False) -> None:
        """Load a checkpoint's trained weights and buffers and, unless `weights_only`, its optimizer state."""
        checkpoint.verify()
        self._load_state(checkpoint, weights_only)
        load_buffers(self.module, checkpoint.path)
        self._from_16_bits = checkpoint.from_16_bits
        if self._from_16_bits and (weights_only or checkpoint.dtype != self.settings.compute_dtype):
            self.round_weights(checkpoint.dtype)  # They are now `checkpoint.weights(compute_dtype)`.

    def scalar_state(self) -> dict[str, Any]:
        """A few plain values for the checkpoint's manifest; `load` finds them in `checkpoint.engine_state`."""
        return {FROM_16_BITS: sorted(self._from_16_bits)} if self._from_16_bits else {}

    def dither_weights(self) -> None:
        """Before a run's first step: make small updates count, where the weights come from a model in 16 bits.

        The forward pass rounds each fp32 master weight to the compute type. That gives the base model's weight back
        until the updates add up to half a rounding step, which at a rate of 1e-6 takes hundreds of steps. So each
        master starts at a random place in its rounding interval. The first forward pass is still the base model's.
        """
        with self._shards() as shards:
            matrices = [shard for shard in shards if len(shard.shape) > 1 and self._is_used_rounded(shard.name)]
            leads: Counter[str] = Counter()
            for of_rank in self.mesh.gather({shard.name: shard.count_16_bit_lead() for shard in matrices}):
                leads.update(of_rank)
            self._from_16_bits.update(+leads)
            for shard in matrices:
                if leads[shard.name] > 0 and self.settings.compute_dtype != torch.float32:
                    shard.dither(self.settings.compute_dtype, self.settings.seed)

    def round_weights(self, trained_in: torch.dtype | None = None) -> None:
        """Give dithered weights the values that the forward pass has used, which are the model that was evaluated.

        `trained_in` is the compute type of the run that the weights are from, if that is another run.
        """
        dtype = self.settings.compute_dtype
        with self._shards() as shards:
            for shard in shards:
                if shard.name in self._from_16_bits:
                    shard.convert(trained_in or dtype, dtype)

    @contextmanager
    def _shards(self) -> Iterator[list[Shard]]:
        """This rank's parts of the fp32 master weights, for the block to change in place."""
        trained = (pair for pair in self.module.named_parameters() if pair[1].requires_grad)
        yield [Shard.of(name, parameter) for name, parameter in trained if parameter.dtype == torch.float32]

    def _is_used_rounded(self, name: str) -> bool:
        return not _USED_IN_FP32.search(name) or type(self.module.get_submodule(name.rpartition(".")[0])) is nn.Linear

    def local_gradients(self) -> dict[str, Tensor]:
        """This rank's part of each gradient of the last step, for histograms."""
        return {name: local(p.grad) for name, p in self.module.named_parameters() if p.grad is not None}

    @cached_property
    def save_group(self) -> ProcessGroup | None:
        """For the thread that saves. Each gloo group costs a socket to every rank, so a whole save uses this one."""
        return self.mesh.new_host_group()

    @abstractmethod
    def _forward_only(self, batch: Batch, loss_fn: LossFunction, objective: Objective) -> None: ...

    @abstractmethod
    def _update(self, lr_factor: float) -> dict[str, float]: ...

    @abstractmethod
    def _load_state(self, checkpoint: Checkpoint, weights_only: bool) -> None: ...

    @contextmanager
    def _without_training(self) -> Iterator[None]:
        self.module.eval()
        with torch.no_grad(), fastest_matmuls(self.mesh.device, self.module):
            yield
        self.module.train()

    def _in_compute_type(self, loss_fn: LossFunction) -> LossFunction:
        dtype = self.settings.compute_dtype
        if dtype == torch.float32:
            return loss_fn

        def with_autocast(model: nn.Module, micro_batch: MicroBatch) -> Any:
            with torch.autocast(self.mesh.device.type, dtype):
                return loss_fn(model, micro_batch)

        return with_autocast

    def _objective(self, batch: Batch, scale: float) -> Objective:
        """A function that records one micro-batch's terms, and returns `scale` times its share of the mean loss."""
        added = (batch.tokens, batch.input_tokens, batch.computed_tokens or batch.input_tokens)
        self.tokens = tuple(total + count for total, count in zip(self.tokens, added, strict=True))
        self.mid_update = True
        # Sum first and divide by the whole step's count: a mean of means overweights short micro-batches.
        counts = {"tokens": max(batch.tokens, 1), "examples": max(batch.examples, 1)}

        def objective(returned: Any) -> Tensor:
            minimised, metrics = ({n: t.sum / counts[t.over] for n, t in terms.items()} for terms in terms_of(returned))
            for kind, shares in (("minimised", minimised), ("metric", metrics)):
                for name, share in shares.items():
                    self._step_totals.add((kind, name), share)
            first, *rest = minimised.values()
            total = sum(rest, first) * scale
            self._has_graph |= total.requires_grad
            return total

        return objective

    def _read_step(self, **own: Tensor) -> tuple[dict[str, float], dict[str, float]]:
        """The means of the step's terms, and the engine's `own` numbers summed over all ranks.

        This is the only place where a step waits for the device.
        """
        for name, value in own.items():
            self._step_totals.add(("engine", name), value)
        totals = self._step_totals.take()
        # Tensor-parallel ranks each hold the whole loss.
        means = {name: total / self.mesh.tp.size for (kind, name), total in totals.items() if kind != "engine"}
        if not means.get("loss"):  # The whole objective is in the penalties, so a loss of 0 would mislead.
            means["loss"] = sum((means[name] for kind, name in totals if kind == "minimised"), 0.0)
        return {"loss": means["loss"]} | means, {name: x for (kind, name), x in totals.items() if kind == "engine"}


def evaluated_parts(batches: Batches) -> Mapping[str, Batches]:
    """Validation data by file, or with only one file, under an empty name."""
    return getattr(batches, "parts", None) or {"": batches}
