"""Data parallelism: every rank runs the whole model on its part of the batch.

| sharding | weights | gradients and optimizer state |
|---|---|---|
| `replicate` (DDP), `no_shard` (FSDP2) | whole | whole |
| `shard_grad_op` | sharded; gathered once a step | sharded |
| `full_shard` | sharded; each block gathered for each pass | sharded |
| `hybrid_shard` | as `full_shard` inside a node, replicated over nodes | the same |
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from libs.errors import UserError
from libs.parallel.host import use_share_of_cores
from libs.parallel.mesh import Mesh
from libs.parallel.model import LossFunction, Objective, ParallelModel
from libs.parallel.shards import allocate, is_dtensor, local, move_buffers

Sharding = Literal["replicate", "no_shard", "shard_grad_op", "full_shard", "hybrid_shard"]


def data_parallel(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    mesh: Mesh,
    sharding: Sharding = "replicate",
    dtype: torch.dtype = torch.float32,
    *,
    offload: bool = False,
    experts: Sequence[nn.Module] = (),
) -> ParallelModel:
    """Spread `model` over the data-parallel ranks. Parameters on the meta device are allocated, without values.

    FSDP2 gathers the weights of each of `blocks` in turn, in `dtype`. With `offload`, the shards stay in CPU memory
    and the optimizer steps there. `experts` are for `Combined`: FSDP2 shards them over `mesh.ep_replicas` only.
    """
    if offload or (mesh.dp_cp.size > 1 and sharding != "replicate"):
        return _Sharded(model, blocks, mesh, sharding, dtype, offload, experts)
    allocate(model, mesh.device)
    return _Replicated(model, mesh) if mesh.dp_cp.size > 1 else ParallelModel(model, mesh)


class _Replicated(ParallelModel):
    """DDP. Its forward pass is the whole loss function, which can therefore use the model itself in any way."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        super().__init__(module, mesh)
        self.gradient_divisor = mesh.dp_cp.size
        # Its successor, `forward_sync_buffers`, is not in torch 2.11.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        keeps_buckets = mesh.device.type == "cpu" and mesh.dp_cp.size > 2
        self._ddp = DistributedDataParallel(
            _Caller(module, keeps_buckets),
            process_group=mesh.dp_cp.group,
            # Every rank fills its own copy, from the seed or from a file.
            init_sync=False,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # This is set for a side effect: it stops DDP from reordering its buckets after a process's first step.
            # That would change the order of summation, so a resumed run would not repeat bit for bit. With two
            # ranks the order cannot matter.
            find_unused_parameters=keeps_buckets,
        )
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._reached: set[int] = set()
        self._only_syncing = False
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(lambda reached: self._reached.add(id(reached)))

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        def loss_of(micro_batch: dict[str, Any]) -> Tensor:
            loss = objective(loss_fn(self.module, micro_batch))
            self._on_pass(loss)
            return loss if loss.requires_grad else loss + _zero_that_uses(self._trained[:1])

        for index, micro_batch in enumerate(micro_batches):
            self._reached.clear()
            with nullcontext() if index == len(micro_batches) - 1 else self._ddp.no_sync():
                self._ddp(partial(loss_of, micro_batch)).backward()

        # DDP waits for a gradient for every parameter in the last pass. Give zeros to those that it did not reach.
        # Unlike find_unused_parameters, this costs nothing when there are none.
        missed = [parameter for parameter in self._trained if id(parameter) not in self._reached]
        if missed and not self._ddp.find_unused_parameters:
            self._only_syncing = True
            _zero_that_uses(missed).backward()
            self._only_syncing = False

    def watch_backward(self, on_pass: Callable[[Tensor], None], on_gradient: Callable[[Tensor], None]) -> None:
        super().watch_backward(on_pass, lambda parameter: None if self._only_syncing else on_gradient(parameter))


class _Caller(nn.Module):
    """What DDP wraps. It has the model's parameters, and its forward pass is whatever function it is given."""

    def __init__(self, module: nn.Module, finds_unused: bool) -> None:
        super().__init__()
        self.module = module
        # DDP prints a warning if it looks for unused parameters and finds none. This empty one is for it to find.
        self.unused = nn.Parameter(torch.empty(0, device="cpu")) if finds_unused else None

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def _zero_that_uses(parameters: Sequence[Tensor]) -> Tensor:
    """A scalar 0 whose backward pass gives each of `parameters` a gradient of zeros."""
    return torch.stack([parameter.flatten()[:0].sum().float() for parameter in parameters]).sum()


class _Sharded(ParallelModel):
    module: Any  # `fully_shard` adds its methods at run time.

    def __init__(
        self,
        module: nn.Module,
        blocks: Iterable[nn.Module],
        mesh: Mesh,
        sharding: Sharding,
        dtype: torch.dtype,
        offload: bool,
        experts: Sequence[nn.Module],
    ) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        super().__init__(module, mesh)
        self.gradient_divisor = mesh.dp_cp.size
        self._stays_gathered = sharding not in ("full_shard", "hybrid_shard")
        # Until the replicas add up their gradients, FSDP2 keeps them on the GPU, which is what offloading avoids.
        self._defers_all_reduce = not offload
        # The root unit gets all other weights. Tied ones must be in one unit, so it also gets the blocks that have any.
        uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
        self._units = [*(block for block in blocks if all(uses[p] == 1 for p in block.parameters())), module]
        options: dict[str, Any] = {
            "mesh": _fsdp_mesh(mesh, sharding),
            # Inputs keep their types: per-target weights and RoPE's angles must not be rounded.
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if offload else OffloadPolicy(),
        }
        if mesh.tp.size > 1:
            options["shard_placement_fn"] = partial(
                _placement_beside_tp, tp=mesh.tp.size, ranks=options["mesh"].size(-1)
            )
        for unit in experts:
            own: dict[str, Any] = options | {"mesh": mesh.expert_device_mesh("ep_replicas")}
            own["shard_placement_fn"] = partial(_even_placement, mesh)
            fully_shard(unit, reshard_after_forward=not self._stays_gathered, **own)
        for block in self._units[:-1]:
            block.register_forward_hook(_with_outputs_last)
            fully_shard(block, reshard_after_forward=not self._stays_gathered, **options)
        fully_shard(module, reshard_after_forward=False, **options)
        self._units = [*experts, *self._units]
        allocate(module, torch.device("cpu") if offload else mesh.device)
        move_buffers(module, mesh.device)
        self._on_gradient: Callable[[Tensor], None] = lambda _: None
        # FSDP2 has no public hook between a unit's backward pass and its reduce-scatter.
        states: list[Any] = [unit._get_fsdp_state() for unit in self._units]  # type: ignore[operator]
        self._groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
        for group in self._groups:
            group.post_backward = partial(self._reduce_every_gradient, group, group.post_backward)
        if offload:
            use_share_of_cores()

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        for group in self._groups:
            group._partial_reduce_output = None  # An earlier call that raised an error may have left one.
        super().forward_backward(micro_batches, loss_fn, objective)
        if any(group._partial_reduce_output is not None for group in self._groups):
            # The last loss was a constant, so no backward pass has added up the replicas' gradients. Do that now.
            # The order of the units differs from a backward pass's, so every rank has to have come this way.
            self.mesh.barrier()
            self.module._get_fsdp_state()._root_post_backward_final_callback()

    def watch_backward(self, on_pass: Callable[[Tensor], None], on_gradient: Callable[[Tensor], None]) -> None:
        self._on_pass, self._on_gradient = on_pass, on_gradient

    def _reduce_every_gradient(self, group: Any, reduce: Callable[..., None], *args: Any) -> None:
        """FSDP2 reduces only the gradients that exist, so ranks that used different parameters would not match."""
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is not None:
                self._on_gradient(parameter.sharded_param)
            elif group.reduce_grads and parameter.unsharded_accumulated_grad is None:
                gathered.grad = torch.zeros_like(gathered)
        reduce(*args)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        # Gradients are reduce-scattered after every pass. Otherwise each rank would accumulate whole gradients.
        # Replicas hold the same shards, so they need to add them up only once, after the last pass.
        self.module.set_requires_all_reduce(last or not self._defers_all_reduce)
        self.module.set_is_last_backward(last)
        if self._stays_gathered:
            self.module.set_reshard_after_backward(last)
        yield

    def forward_only(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        super().forward_only(micro_batches, loss_fn, objective)
        for unit in self._units:  # FSDP2 keeps weights gathered for a backward pass that will not come.
            unit.reshard()  # type: ignore[operator]


def _with_outputs_last(block: nn.Module, args: Any, output: Any) -> Any:
    """Make backward reach a block's outputs before anything else in the block.

    FSDP2 gathers the weights again when the gradient of an output arrives. Autograd runs the newest operations first,
    so a side loss that the block computed after its output would otherwise find the weights missing.
    """
    return tree_map_only(Tensor, lambda tensor: _Alias.apply(tensor) if tensor.requires_grad else tensor, output)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _placement_beside_tp(parameter: nn.Parameter, tp: int, ranks: int) -> Any:
    """The dimension along which FSDP2 shards a tensor-parallel weight. None is its default, the rows.

    When both cut the rows and tensor parallelism's parts are unequal, FSDP2 and DTensor can disagree on which
    rank holds which row, and gathering or saving the weight goes wrong. So its columns are cut instead.
    """
    from torch.distributed.tensor import Shard

    rows = len(parameter)
    if not (is_dtensor(parameter) and parameter.placements[-1].is_shard(0)) or rows % tp == 0:
        return None
    if parameter.ndim > 1 and parameter.shape[1] % ranks == 0:  # FSDP2 pads only rows.
        return Shard(1)
    held = zip(*(_chunk_sizes(part, ranks) for part in _chunk_sizes(rows, tp)), strict=True)
    if all(list(sizes) == _chunk_sizes(sum(sizes), tp) for sizes in held):
        return None
    raise UserError(
        f"FSDP2 cannot shard a weight of shape {list(parameter.shape)} over {ranks} ranks beside --tp_size {tp}. Use a "
        f"--tp_size that divides {rows}, or turn --fsdp off."
    )


def _even_placement(mesh: Mesh, stack: nn.Parameter) -> Any:
    """The first dimension of this rank's experts that their replicas can divide evenly."""
    from torch.distributed.tensor import Shard

    shape, ranks = list(local(stack).shape), mesh.ep_replicas.size
    if even := [dim for dim, size in enumerate(shape) if size % ranks == 0]:
        return Shard(even[0])
    raise UserError(
        f"FSDP2 cannot divide a rank's experts, of shape {shape}, among the {ranks} ranks that hold them. Use another "
        "--ep_size or number of ranks, or turn --fsdp off."
    )


def _chunk_sizes(length: int, parts: int) -> list[int]:
    size = -(-length // parts)
    return [max(0, min(size, length - index * size)) for index in range(parts)]


def _fsdp_mesh(mesh: Mesh, sharding: Sharding) -> DeviceMesh:
    if sharding == "hybrid_shard":
        return mesh.hybrid_device_mesh()
    if sharding in ("no_shard", "replicate"):
        return mesh.hybrid_device_mesh(ranks_per_copy=1)
    return mesh.device_mesh("dp_cp")
