"""Keeping the experts' loads even. Left alone, a router favours a few experts, and the others never learn.

There are two ways, and neither depends on the layout or the micro-batch size:

- The balance loss (Switch Transformer's, taken over each sequence as in DeepSeek-V2) penalises a router for giving a
  high probability to the experts that it already chooses often.
- The bias update (DeepSeek-V3, arXiv 2412.19437) adds nothing to the loss. After each step, it makes the experts that
  were too busy a little less likely to be chosen, and the others a little more.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from experts import Router
from libs.parallel import Mesh
from libs.training import Loss, per_example


class Balance:
    """One for each rank. `layers` are the indices of all the model's layers that have experts, on any rank."""

    def __init__(self, layers: list[int], experts: int, mesh: Mesh, loss_weight: float, bias_rate: float) -> None:
        self.mesh, self.loss_weight, self.bias_rate = mesh, loss_weight, bias_rate
        self.places = {layer: place for place, layer in enumerate(layers)}
        self.loads = torch.zeros(len(layers), experts, dtype=torch.int64, device=mesh.device)
        """[layers, experts] How many of this rank's tokens have chosen each expert, so far in this step."""
        self.routers: dict[int, Router] = {}

    def watch(self, layer: int, router: Router) -> None:
        self.routers[layer] = router
        if self.bias_rate:
            router.bias = torch.zeros(self.loads.shape[1])

    def add_to(self, output: Tensor, sums: dict[int, Tensor], is_real: Tensor) -> Tensor | Loss:
        """A stage's `output`, with the balance loss of its layers. `is_real` is [rows], and is False for padding."""
        counts, probabilities = torch.stack(list(sums.values()), dim=1) * is_real[:, None]  # [layers, rows, experts]
        for layer, count in zip(sums, counts.detach(), strict=True):
            self.loads[self.places[layer]] += count.sum(0).long()
        if not self.loss_weight:
            return output
        # Tensor and context parallelism each give a rank only some of a sequence's positions.
        all_counts, on_tp = self.mesh.tp.sum(torch.stack([counts, probabilities]))
        all_counts, on_all = self.mesh.cp.sum(torch.stack([all_counts, on_tp]))
        # The engine adds up the losses of context-parallel ranks, but a tensor-parallel rank must have the whole.
        probabilities = probabilities + (on_tp - probabilities.detach())
        shares = all_counts / all_counts.sum(2, keepdim=True).clamp(min=1)
        means = probabilities / on_all.sum(2, keepdim=True).clamp(min=1)
        losses = counts.shape[2] * (shares * means).sum(2)  # [layers, rows] Even routing gives 1.
        return Loss(output, penalties={"balance_loss": per_example(self.loss_weight * losses)})

    def after_step(self) -> dict[str, float]:
        """Update the biases, and return the step's metrics. Every rank must call this."""
        if self.mesh.world_size > 1:
            dist.all_reduce(self.loads)
        loads, total = self.loads * self.loads.shape[1], self.loads.sum(1, keepdim=True)
        for layer, router in self.routers.items():
            if router.bias is not None:
                router.bias += self.bias_rate * (total - loads)[self.places[layer]].sign()
        self.loads.zero_()
        relative = loads / total  # An even share is 1.
        highest, lowest = torch.stack([relative.amax(1).mean(), relative.amin(1).mean()]).tolist()
        return {"expert_load_max": highest, "expert_load_min": lowest}
