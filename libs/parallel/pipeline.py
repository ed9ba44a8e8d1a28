"""Pipeline parallelism: each rank holds some of the layers, and micro-batches flow through the ranks.

torch.distributed.pipelining does the sending and the waiting. Its schedules differ in the order of the passes.
With two ranks, four micro-batches, and backward passes in brackets:

    afab   rank 0   0 1 2 3 . . [0] [1] [2] [3]       all forward, then all backward:
           rank 1   . 0 1 2 3 [0] [1] [2] [3] .       every micro-batch's activations are alive at once

    1f1b   rank 0   0 1 . [0] 2 [1] 3 [2] . [3]       as much idle time, but a rank holds the
           rank 1   . 0 [0] 1 [1] 2 [2] 3 [3] .       activations of at most pp_size micro-batches

`interleaved` is 1f1b with several shorter stages to a rank, so the pipeline fills and drains that much faster
(Narayanan et al., 2021, arXiv 2104.04473).
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from libs.parallel.mesh import Mesh
from libs.parallel.model import LossFunction, Objective, ParallelModel

PipelineEngine = Literal["afab", "1f1b", "interleaved"]


@dataclass(frozen=True)
class Stage:
    """Consecutive layers. Stage i runs on pipeline rank i % pp_size."""

    index: int
    layers: range
    first: bool
    """It also embeds the tokens."""
    last: bool
    """It also computes the loss."""


def split_layers(layers: int, stages: int, embedding_cost: float = 0.0, head_cost: float = 0.0) -> list[Stage]:
    """Divide `layers` among `stages` so that the slowest stage is as fast as possible. Costs are in layers."""
    counts, costs = [0] * stages, [0.0] * stages
    costs[0] += embedding_cost
    costs[-1] += head_cost
    for _ in range(layers):
        # Ties go to later stages, which keep fewer micro-batches' activations.
        cheapest = min(reversed(range(stages)), key=lambda index: costs[index] + counts[index])
        counts[cheapest] += 1
    starts = [0, *accumulate(counts)]
    return [Stage(i, range(starts[i], starts[i + 1]), i == 0, i == stages - 1) for i in range(stages)]


def schedule_length(engine: PipelineEngine, micro_batches: int, pp_size: int) -> int:
    """The least number of micro-batches, from `micro_batches` up, that torch's schedule accepts."""
    if engine == "1f1b":
        return max(micro_batches, pp_size)
    while engine == "interleaved" and micro_batches % max(1, micro_batches // pp_size):
        micro_batches += 1
    return micro_batches


class Pipeline(ParallelModel):
    """Runs this rank's stages.

    A stage's module is called as `module(**micro_batch, hidden=...)`, where `hidden` is None for the first stage.
    Every stage but the last returns the next stage's `hidden`: [rows, seq / tp, width]. To add terms of its own to
    the loss, such as an MoE's balance loss, it returns `Loss(hidden, penalties, metrics)` instead.

    Each stage names its parameters as the whole model does. `distribute(stage_module, root)` gives a stage its
    memory, and may make `root` an FSDP2 root.
    """

    def __init__(
        self,
        stages: Mapping[Stage, nn.Module],
        mesh: Mesh,
        engine: PipelineEngine,
        width: int,
        dtype: torch.dtype,
        distribute: Callable[[nn.Module, nn.Module], ParallelModel],
    ) -> None:
        self._engine, self._width, self._dtype = engine, width, dtype
        self._runners = [_StageRunner(stage, module, dtype) for stage, module in stages.items()]
        self._distributed = [distribute(runner.module, runner) for runner in self._runners]
        super().__init__(_union(list(stages.values())), mesh)  # After FSDP2 has replaced the parameters.
        self._unions = [module for module in self.module.modules() if isinstance(module, _Union)]
        self.gradient_divisor = self._distributed[0].gradient_divisor
        self._schedule: Any = None
        self._schedule_fits: tuple[Any, ...] = ()
        # NCCL sets a group up in its first call, which all members must make. A send involves only two.
        dist.all_reduce(torch.zeros(1, device=mesh.device), group=mesh.pp.group)

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        self._run(micro_batches, loss_fn, objective, training=True)

    def forward_only(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        self._run(micro_batches, loss_fn, objective, training=False)
        for runner in self._runners:
            for module in runner.modules():
                if hasattr(module, "reshard"):  # FSDP2 keeps weights gathered for a backward pass.
                    module.reshard()  # type: ignore[operator]

    def watch_backward(self, on_pass: Callable[[Tensor], None], on_gradient: Callable[[Tensor], None]) -> None:
        self._on_pass = on_pass
        for stage in self._distributed:
            stage.watch_backward(on_pass, on_gradient)

    def _run(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective, training: bool
    ) -> None:
        length = schedule_length(self._engine, len(micro_batches), self.mesh.pp.size)
        rows, seq_len = micro_batches[0]["input_ids"].shape
        shape = (rows, seq_len // self.mesh.tp.size, self._width)
        # A schedule owns a receive buffer for each micro-batch, so a short step or an evaluation needs another.
        if self._schedule_fits != (length, shape, training):
            self._schedule_fits = (length, shape, training)
            self._schedule = self._new_schedule(length, shape)
        for runner in self._runners:
            waiting = deque([*micro_batches, *[None] * (length - len(micro_batches))])
            runner.step = _Step(waiting, loss_fn, objective, self._on_pass, shape, self.mesh.device)
        # torch's schedule expects a whole batch to split into micro-batches. Ours are split already, and each stage
        # takes them from its own queue, so the schedule gets placeholders.
        placeholders = torch.zeros(length, device=self.mesh.device)
        inputs = [placeholders] if self._runners[0].stage.first else []
        run = self._schedule.step if training else self._schedule.eval
        for union in self._unions:
            union.write_buffers()
        run(*inputs, target=placeholders, return_outputs=False)
        for union in self._unions:
            union.read_buffers()

    def _new_schedule(self, length: int, shape: tuple[int, ...]) -> Any:
        from torch.distributed import pipelining

        # Given the shapes that pass between stages, torch does not run the model an extra time to find them.
        placeholder = torch.empty(1, device="meta")
        hidden = torch.empty(shape, dtype=self._dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        stages: list[Any] = [
            pipelining.PipelineStage(
                runner,
                runner.stage.index,
                num_stages=len(self._runners) * self.mesh.pp.size,
                device=self.mesh.device,
                input_args=(placeholder if runner.stage.first else hidden,),
                output_args=(loss if runner.stage.last else hidden,),
                group=self.mesh.pp.group,
            )
            for runner in self._runners
        ]
        # The last stage's output is the loss, and is already divided by the step's tokens.
        options: dict[str, Any] = {"loss_fn": lambda output, target: output, "scale_grads": False}
        if self._engine == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(stages, length, **options)
        schedule = pipelining.Schedule1F1B if self._engine == "1f1b" else pipelining.ScheduleGPipe
        return schedule(stages[0], length, **options)


@dataclass
class _Step:
    waiting: deque[dict[str, Any] | None]
    loss_fn: LossFunction
    objective: Objective
    on_pass: Callable[[Tensor], None]
    hidden_shape: tuple[int, ...]
    device: torch.device


class _StageRunner(nn.Module):
    """What torch's schedule calls. The loss is computed in here, where FSDP2 has the head gathered."""

    step: _Step

    def __init__(self, stage: Stage, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.stage, self.module, self.dtype = stage, module, dtype

    def forward(self, received: Tensor) -> Tensor:
        step, hidden = self.step, None if self.stage.first else received
        micro_batch = step.waiting.popleft()
        if micro_batch is None:  # A filler, because the schedule needs more micro-batches than the step has.
            if hidden is None:
                hidden = torch.zeros(step.hidden_shape, dtype=self.dtype, device=step.device, requires_grad=True)
            return (hidden * 0).float().sum() if self.stage.last else hidden * 0
        rest_of_model: Any = partial(self.module, hidden=hidden)
        if self.stage.last:
            loss = step.objective(step.loss_fn(rest_of_model, micro_batch))
            if loss.requires_grad:
                value = loss.detach()
                loss.register_hook(lambda _: step.on_pass(value))
            return loss
        with torch.autocast(step.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = rest_of_model(**micro_batch)
        if isinstance(output, Tensor):
            output = output.contiguous()
        else:
            own_loss = step.objective(output._replace(total=output.total.new_zeros((), dtype=torch.float32)))
            output = _WithLoss.apply(output.total.contiguous(), own_loss)
        if output.requires_grad:  # This stage never sees the loss, but padding sends back a gradient of zeros.
            output.register_hook(lambda grad: step.on_pass(grad.any()))
        return output


class _WithLoss(torch.autograd.Function):
    """Passes `hidden` on unchanged. When its gradient comes back, `loss` is differentiated along with it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.one


def _union(modules: list[nn.Module]) -> nn.Module:
    return modules[0] if len(modules) == 1 else _Union(modules)


class _Union(nn.Module):
    """One tree with all that the stages' `parts` hold, each under the name that it has in the whole model.

    Where several parts have a buffer, each keeps its own, as it would on a rank of its own. This shows the first's.
    """

    def __init__(self, parts: list[nn.Module]) -> None:
        super().__init__()
        self._parts = parts
        for part in parts:
            for name, parameter in part.named_parameters(recurse=False):
                self.register_parameter(name, parameter)
        children = [dict(part.named_children()) for part in parts]
        for name in dict.fromkeys(name for named in children for name in named):
            self.add_module(name, _union([named[name] for named in children if name in named]))
        self.read_buffers()

    def train(self, mode: bool = True) -> Self:
        for part in self._parts:
            part.training = mode
        return super().train(mode)

    def read_buffers(self) -> None:
        """Call this after the parts have run, because a forward pass may replace a buffer with a new tensor."""
        for part in reversed(self._parts):
            for name, buffer in part.named_buffers(recurse=False):
                self.register_buffer(name, buffer, persistent=name not in part._non_persistent_buffers_set)
        self._versions = {buffer: buffer._version for buffer in self.buffers(recurse=False)}

    def write_buffers(self) -> None:
        """Give every part the buffers that have changed since `read_buffers`, as loading a checkpoint changes them."""
        for name, buffer in self.named_buffers(recurse=False):
            if self._versions.get(buffer) != buffer._version:
                for part in self._parts:
                    if (own := part._buffers.get(name)) is not None:
                        own.copy_(buffer)
