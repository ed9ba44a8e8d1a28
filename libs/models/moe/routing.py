"""ESFT's scores: how much a task uses each expert.

A token in a prefix that several examples share is computed once, but is counted once for each of those examples.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from libs.data import Batch
from libs.errors import UserError
from libs.kernels.matmul import fastest_matmuls
from libs.models.esft.selection import ExpertScores
from libs.models.moe.model import MoeLM
from libs.parallel import Mesh

_DECIMALS = 4


@torch.no_grad()
def score_experts(model: MoeLM, batch: Batch, mesh: Mesh) -> ExpertScores:
    """The scores over all tokens of `batch`, prompts included. Every rank must call this, and gets the same result."""
    counts = model.expert_counts
    # Summing on the CPU in fp64 keeps the rounded scores the same for any number of ranks.
    sums = torch.zeros(len(counts), 2, max(counts.values()), dtype=torch.float64)
    tokens = torch.zeros(1, dtype=torch.float64)
    autocast = torch.autocast(mesh.device.type, model.dtype, enabled=model.dtype != torch.float32)
    was_training = model.training
    for micro_batch in batch.micro_batches:
        forest = micro_batch["forest"]
        with autocast, fastest_matmuls(mesh.device, model), model.recording() as routes:
            model.eval()(forest.to(mesh.device), output="hidden")
        through = forest.token_counts.cpu().double()[:, None]
        tokens += through.sum()
        for (chosen, gated), layer in zip(sums, counts, strict=True):
            ids, weights = routes[layer].expert_ids.cpu(), routes[layer].weights.cpu().double()
            chosen.index_add_(0, ids.flatten(), through.expand_as(ids).flatten())
            gated.index_add_(0, ids.flatten(), (through * weights).flatten())
    model.train(was_training)
    if mesh.world_size > 1:
        for total in (sums, tokens):
            dist.all_reduce(total, group=mesh.host_group)

    def table(scores: Tensor) -> dict[int, dict[int, float]]:
        rows = zip(counts.items(), scores.tolist(), strict=True)
        return {layer: {i: round(row[i], _DECIMALS) for i in range(count)} for (layer, count), row in rows}

    if not sums.isfinite().all():
        raise UserError("The model's routers give NaN on this data. Try --dtype float32, and check its weights.")
    chosen, gated = sums.unbind(1)
    return ExpertScores(token_scores=table(chosen / chosen.sum(1, keepdim=True)), gate_scores=table(gated / tokens))
