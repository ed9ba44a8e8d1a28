"""A training step under any mix of data, expert, pipeline, context and tensor parallelism.

The pipeline schedule, DDP or FSDP2 runs the forward and backward passes. This file adds the gradient sums that they
leave out, by one rule: where several ranks hold the same weight and each computed a part of its gradient, the parts
are added up.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from libs.parallel.context import split_sequences
from libs.parallel.data import Sharding, data_parallel
from libs.parallel.gather import gather_to_main
from libs.parallel.mesh import Mesh
from libs.parallel.model import LossFunction, Objective, ParallelModel, sum_gradients
from libs.parallel.pipeline import Pipeline, PipelineEngine, Stage
from libs.parallel.shards import allocate, local


class Combined(ParallelModel):
    """This rank's pipeline `stages`, already split by tensor parallelism, as one model. It allocates their parameters.

    `blocks_of(stage_module)` lists the modules that FSDP2 gathers one at a time. `width` is the hidden size of the
    activations that pass between stages. `tied` names the parameter, if any, that the first and last stages both hold.
    `experts` are the modules that `split_experts` has spread over the ranks.
    """

    def __init__(
        self,
        stages: Mapping[Stage, nn.Module],
        blocks_of: Callable[[Any], Iterable[nn.Module]],
        mesh: Mesh,
        *,
        fsdp: bool,
        pp_engine: PipelineEngine,
        dtype: torch.dtype,
        width: int,
        tied: str | None,
        experts: Collection[nn.Module] = (),
    ) -> None:
        # DDP supports neither DTensors nor a pipeline's order of passes. In those layouts this class sums the
        # replicas' gradients itself.
        has_engine = fsdp or mesh.tp.size == mesh.pp.size == mesh.ep.size == 1
        # A pipeline runs many micro-batches, so its weights stay gathered for the whole step.
        sharding: Sharding = "replicate" if not fsdp else "shard_grad_op" if mesh.pp.size > 1 else "full_shard"

        def distribute(stage_module: nn.Module, root: nn.Module) -> ParallelModel:
            if has_engine:
                own = [module for module in stage_module.modules() if module in experts]
                return data_parallel(root, blocks_of(stage_module), mesh, sharding, dtype, experts=own)
            allocate(root, mesh.device)
            return ParallelModel(root, mesh)

        if mesh.pp.size > 1:
            self._passes: ParallelModel = Pipeline(stages, mesh, pp_engine, width, dtype, distribute)
        else:
            (model,) = stages.values()
            self._passes = distribute(model, model)
        super().__init__(self._passes.module, mesh)
        self.gradient_divisor = self._passes.gradient_divisor
        self._tied = tied if mesh.pp.size > 1 else None

        # With the sums in this order, all copies of a weight take part in the same last sum, and so stay bit for
        # bit equal.
        routed = dict.fromkeys(parameter for module in experts for parameter in module.parameters())
        parameters: dict[str, Any] = {name: p for name, p in self.module.named_parameters() if p not in routed}
        self._sums: list[tuple[list[nn.Parameter], dist.ProcessGroup]] = []
        if mesh.ep_replicas.group and not has_engine:
            self._sums.append((list(routed), mesh.ep_replicas.group))
        # FSDP2 divides an expert's gradient by the number of its replicas, and the others' by dp × cp.
        self._rescaled = list(routed) if has_engine and mesh.ep_replicas.size != mesh.dp_cp.size else []
        if mesh.dp_cp.group and not has_engine:
            self._sums.append((list(parameters.values()), mesh.dp_cp.group))
        if mesh.tp.group:
            self._sums.append(([p for p in parameters.values() if p.placements[-1].is_replicate()], mesh.tp.group))
        if self._tied:
            ends = _pipeline_ends(mesh)
            if self._tied in parameters:
                self._sums.append(([parameters[self._tied]], ends))

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        self._passes.forward_backward(self._our_positions(micro_batches), loss_fn, objective)
        for parameters, group in self._sums:
            sum_gradients(parameters, group)
        for parameter in self._rescaled:
            if parameter.grad is not None:
                local(parameter.grad).mul_(self.mesh.ep_replicas.size / self.mesh.dp_cp.size)

    def watch_backward(self, on_pass: Callable[[Tensor], None], on_gradient: Callable[[Tensor], None]) -> None:
        self._passes.watch_backward(on_pass, on_gradient)

    def forward_only(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        self._passes.forward_only(self._our_positions(micro_batches), loss_fn, objective)

    def copies(self, name: str, parameter: Tensor) -> int:
        return super().copies(name, parameter) * (2 if name == self._tied else 1)

    def whole_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter of the whole model, one at a time, on rank 0. Every rank must iterate to the end."""
        return gather_to_main(dict(self.module.named_parameters()), self.mesh)

    def _our_positions(self, micro_batches: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        if self.mesh.cp.size == 1:
            return micro_batches
        return [split_sequences(micro_batch, self.mesh.cp) for micro_batch in micro_batches]


def _pipeline_ends(mesh: Mesh) -> Any:
    """The group of this pipeline's first rank and its last. Every rank must make the call."""
    if mesh.pp.size == 2:
        return mesh.pp.group
    pairs = sorted(set(mesh.gather((mesh.pp.ranks[0], mesh.pp.ranks[-1]))))
    return dist.new_subgroups_by_enumeration([list(pair) for pair in pairs])[0]
