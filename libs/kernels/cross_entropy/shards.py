"""Combining softmax statistics across ranks that each hold a slice of the vocabulary."""

import torch
import torch.distributed as dist
from torch import Tensor


def merge_shards(log_sum: Tensor, target_logit: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and target logit over all shards. A shard without the target gives 0 for it."""
    mine = torch.stack([log_sum, target_logit])
    shards = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(shards, mine, group=group)
    log_sums, target_logits = torch.stack(shards).unbind(1)
    return log_sums.logsumexp(0), target_logits.sum(0)
