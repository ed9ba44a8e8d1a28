"""Expert parallelism: each rank of a group holds some of the experts, and tokens travel to theirs.

Every rank has its own examples, and a full copy of every weight that is not an expert. An expert sees the tokens of
all the ranks in its group, so its gradient only needs to be summed over the ranks that hold the same expert. No token
is dropped and nothing is padded: each all-to-all sends exactly as many rows as the router chose.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from libs.parallel.mesh import Axis, Mesh
from libs.parallel.model import LossFunction, Objective, ParallelModel, sum_gradients


class ExpertParallel(ParallelModel):
    """A model whose `expert_names` parameters are spread over `mesh.ep`, and whose others are replicated.

    A rank need not have any expert that trains. With `--ep_size 1`, this is plain data parallelism.
    """

    def __init__(self, module: nn.Module, mesh: Mesh, expert_names: Collection[str]) -> None:
        super().__init__(module, mesh)
        self._expert_names = frozenset(expert_names)

    def forward_backward(
        self, micro_batches: Sequence[dict[str, Any]], loss_fn: LossFunction, objective: Objective
    ) -> None:
        super().forward_backward(micro_batches, loss_fn, objective)
        # First the shared weights, then the experts. Ranks hold different experts, so if the two kinds were
        # interleaved, the ranks would issue their collectives in different orders.
        for experts, axis in ((False, self.mesh.dp), (True, self.mesh.ep_replicas)):
            if axis.group is not None:
                named = self.module.named_parameters()
                sum_gradients((p for name, p in named if (name in self._expert_names) == experts), axis.group)

    def copies(self, name: str, parameter: Tensor) -> int:
        return self.mesh.ep_replicas.size if name in self._expert_names else self.mesh.dp.size


def split_experts(experts: nn.Module, mesh: Mesh) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Give this rank its share of a layer's `experts`, for `Combined`. Call the result in place of the module.

    The module's parameters are [experts, ...], and become DTensors, so it must compute on their `to_local()`. It is
    called as `experts(hidden, expert_ids, routing)`, with the shapes that `run_on_owners` describes.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, parameter in experts.named_parameters():
        share = distribute_tensor(parameter.detach(), mesh.expert_device_mesh("ep"), [Shard(0)], src_data_rank=None)
        setattr(experts, name, nn.Parameter(share, parameter.requires_grad))
    per_rank, trains = len(parameter) // mesh.ep.size, parameter.requires_grad

    def here(rows: Tensor, ids: Tensor) -> Tensor:
        return experts(rows, ids[:, None], rows.new_ones(len(rows), 1))

    # The number of rows that arrive is different in every pass, so a compiled block would compile again and again.
    return torch._disable_dynamo(partial(run_on_owners, here, per_rank=per_rank, axis=mesh.ep, trains=trains))


def run_on_owners(
    experts: Callable[[Tensor, Tensor], Tensor],
    hidden: Tensor,
    expert_ids: Tensor,
    routing: Tensor,
    *,
    per_rank: int,
    axis: Axis,
    trains: bool,
) -> Tensor:
    """The weighted sum of each token's experts, of which rank r holds the ids from `r * per_rank` on.

    hidden: [tokens, width]. expert_ids, routing: [tokens, top_k]. `experts(rows, local_ids)` runs this rank's.
    `trains` says whether any rank of the group trains one of these experts.
    """
    tokens, top_k = expert_ids.shape
    ids, order = expert_ids.flatten().sort(stable=True)
    leaving = torch.searchsorted(ids, torch.arange(axis.size * per_rank + 1, device=ids.device)).diff()
    arriving = torch.empty_like(leaving)  # [ranks * per_rank] Rows from each rank for each expert here.
    dist.all_to_all_single(arriving, leaving, group=axis.group)
    sent, received = torch.stack([leaving, arriving]).view(2, axis.size, per_rank).sum(2).tolist()

    # Indexing a row top_k times would need atomic adds in backward, which are not deterministic. This does not.
    rows = hidden.repeat_interleave(top_k, dim=0).index_select(0, order)
    rows = AllToAll.apply(rows, sent, received, axis.group)
    local_ids = torch.arange(len(arriving), device=ids.device) % per_rank
    rows = experts(rows, local_ids.repeat_interleave(arriving, output_size=sum(received)))
    if trains and torch.is_grad_enabled() and not rows.requires_grad:
        rows.requires_grad_()  # Nothing on this rank needs it, but other ranks wait for this backward all-to-all.
    rows = AllToAll.apply(rows, received, sent, axis.group)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return (rows * routing.to(rows.dtype)[:, :, None]).sum(1, dtype=rows.dtype)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None
