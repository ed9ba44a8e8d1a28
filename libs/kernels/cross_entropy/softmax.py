"""The softmax step of linear + cross-entropy in PyTorch. kernel.py has the same step in Triton."""

import torch
import torch.distributed as dist
from torch import Tensor

from libs.kernels.op import accumulation_dtype


def softmax_step(
    logits: Tensor,
    targets: Tensor,
    gains: Tensor | None,
    columns: int,
    group: dist.ProcessGroup | None,
    wants_gradient: bool,
    cap: float | None = None,
) -> Tensor:
    """Returns each row's loss, and replaces logits: [rows, >= columns] by gains * (softmax - one-hot).

    Targets count from this shard's first id; one outside 0..columns is on another shard, or ignored. With a `cap`,
    the softmax is of `cap * tanh(logits / cap)`, and the gradient is still that of the logits as given.
    """
    wide = logits.to(accumulation_dtype(logits.dtype))
    tanh_squared = None
    if cap is not None:
        wide.div_(cap).tanh_()
        tanh_squared = wide.square() if wants_gradient else None
        wide.mul_(cap)
    if columns < wide.shape[1]:
        wide[:, columns:] = -1e30  # finite, since a shard may be all padding
    index = targets.clamp(0, max(columns - 1, 0))[:, None]
    if group is None:
        losses = torch.log_softmax(wide, 1, out=wide).gather(1, index).squeeze(1).neg_()
        minus_one_hot = wide.new_full(index.shape, -1)
    else:
        here = (targets >= 0) & (targets < columns)
        picked = wide.gather(1, index).squeeze(1)
        local_log_sum = picked - torch.log_softmax(wide, 1, out=wide).gather(1, index).squeeze(1)
        log_sum, target_logit = merge_shards(local_log_sum, picked * here, group)
        losses, minus_one_hot = log_sum - target_logit, -here[:, None].to(wide.dtype)
        wide.add_((local_log_sum - log_sum)[:, None])
    if wants_gradient:
        wide.exp_().scatter_add_(1, index, minus_one_hot)
        if tanh_squared is not None:
            wide.addcmul_(wide, tanh_squared, value=-1)
        if gains is not None:
            wide.mul_(gains[:, None])
        if wide is not logits:
            logits.copy_(wide)
    return losses


def merge_shards(log_sum: Tensor, target_logit: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and target logit over the whole vocabulary. A shard without the target gives 0 for it."""
    mine = torch.stack([log_sum, target_logit])
    shards = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(shards, mine, group=group)
    log_sums, target_logits = torch.stack(shards).unbind(1)
    return log_sums.logsumexp(0), target_logits.sum(0)
