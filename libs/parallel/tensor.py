"""Tensor parallelism: each rank holds a slice of every weight matrix.

A matmul whose outputs are split (by column), followed by one whose inputs are split (by row), needs no
communication in between: a rank runs some of the heads, or some of the MLP's channels, from end to end. What comes
out is a partial sum. Between such pairs the ranks split the positions instead, so that the norms and the residual
stream are not repeated on each (sequence parallelism: Korthikanti et al., 2022, arXiv 2205.05198).

    norm  ->  all-gather  ->  ColumnLinear  ->  attention or SwiGLU  ->  RowLinear, reduce-scatter  ->  add
    [seq / tp, d]   [seq, d]     [seq, h / tp]                              [seq, d] partial   [seq / tp, d]

Weights are DTensors, so FSDP2, optimizers and checkpoints know where each slice belongs. Activations are plain
tensors and the modules compute on `weight.to_local()`. Triton kernels therefore run unchanged, no op pays for
DTensor's dispatch, and slices may be unequal, so a vocabulary or an MLP needs no padding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from libs.kernels import Kernels
from libs.parallel.shards import local_slices


def gather_sequence(hidden: Tensor, tp: DeviceMesh) -> Tensor:
    """[rows, seq / tp, d] -> [rows, seq, d]. Each rank's gradient is a partial sum: backward reduce-scatters."""
    gathered = DTensor.from_local(hidden, tp, [Shard(1)]).redistribute(placements=[Replicate()])
    return gathered.to_local(grad_placements=[Partial()])


def scatter_sequence(partial_sum: Tensor, tp: DeviceMesh) -> Tensor:
    """[rows, seq, d] -> [rows, seq / tp, d], summed over the ranks. Backward all-gathers."""
    return DTensor.from_local(partial_sum, tp, [Partial()]).redistribute(placements=[Shard(1)]).to_local()


def gather_sequence_before(module: nn.Module, tp: DeviceMesh) -> None:
    """Give `module` whole sequences as its first argument: one all-gather serves all its `ColumnLinear`s."""
    module.register_forward_pre_hook(partial(_gather_first_argument, tp))


def _gather_first_argument(tp: DeviceMesh, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return gather_sequence(args[0], tp), *args[1:]


class _SplitLinear(nn.Module):
    linear_function: Callable[..., Tensor] = F.linear
    """--fp8 replaces this."""

    def __init__(self, linear: nn.Linear, tp: DeviceMesh, *, weight: Placement, bias: Placement) -> None:
        super().__init__()
        self.weight = _distribute(linear.weight, tp, weight)
        self.bias = _distribute(linear.bias, tp, bias)

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.local_part(self.bias)
        return self.linear_function(hidden, self.local_part(self.weight), bias)

    def local_part(self, parameter: Any) -> Tensor:
        return parameter.to_local()


class ColumnLinear(_SplitLinear):
    """[rows, seq, in] -> [rows, seq, out / tp]."""

    def __init__(self, linear: nn.Linear, tp: DeviceMesh) -> None:
        super().__init__(linear, tp, weight=Shard(0), bias=Shard(0))


class RowLinear(_SplitLinear):
    """[rows, seq, in / tp] -> [rows, seq / tp, out]."""

    def __init__(self, linear: nn.Linear, tp: DeviceMesh) -> None:
        super().__init__(linear, tp, weight=Shard(1), bias=Replicate())
        self.tp = tp

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = scatter_sequence(self.linear_function(hidden, self.weight.to_local()), self.tp)
        return hidden if self.bias is None else hidden + self.bias.to_local().to(hidden.dtype)


def key_value_linear(linear: nn.Linear, tp: DeviceMesh, heads: int, kv_heads: int) -> nn.Module:
    """The projection to the keys or values that this rank's query heads read."""
    if kv_heads % tp.size() == 0:
        return ColumnLinear(linear, tp)
    return _ReplicatedHeads(linear, tp, heads, kv_heads)


class _ReplicatedHeads(_SplitLinear):
    """For key-value heads that do not divide among the ranks. Each rank holds them all, and computes its own."""

    def __init__(self, linear: nn.Linear, tp: DeviceMesh, heads: int, kv_heads: int) -> None:
        super().__init__(linear, tp, weight=Replicate(), bias=Replicate())
        self.head_dim = linear.out_features // kv_heads
        per_rank, per_kv_head = heads // tp.size(), heads // kv_heads
        first = tp.get_local_rank() * per_rank
        # Attention wants equally many queries to a key-value head, so a head may have to appear twice.
        queries = range(first, first + per_rank, math.gcd(per_rank, per_kv_head))
        self.starts = [query // per_kv_head * self.head_dim for query in queries]

    def local_part(self, parameter: Any) -> Tensor:
        whole = parameter.to_local()
        return torch.cat([whole[start : start + self.head_dim] for start in self.starts])


class VocabEmbedding(nn.Module):
    """[rows, seq] -> [rows, seq / tp, d]. A rank looks up the tokens that it holds, and adds zero for the rest."""

    def __init__(self, embedding: nn.Embedding, tp: DeviceMesh) -> None:
        super().__init__()
        self.tp = tp
        self.weight = _distribute(embedding.weight, tp, Shard(0))
        self.vocab_start = local_slices(self.weight)[0].start

    def forward(self, input_ids: Tensor) -> Tensor:
        weight = self.weight.to_local()
        local_ids = input_ids - self.vocab_start
        elsewhere = (local_ids < 0) | (local_ids >= len(weight))
        hidden = F.embedding(local_ids.masked_fill(elsewhere, 0), weight)
        return scatter_sequence(hidden.masked_fill(elsewhere.unsqueeze(-1), 0), self.tp)


class VocabHead(nn.Module):
    """The loss from a slice of the vocabulary. Ranks exchange a few numbers for each token, never logits."""

    def __init__(self, head: nn.Linear, tp: DeviceMesh, kernels: Kernels) -> None:
        super().__init__()
        self.tp, self.kernels, self.vocab_size = tp, kernels, head.out_features
        self.weight = _distribute(head.weight, tp, Shard(0))
        self.vocab_start = local_slices(self.weight)[0].start

    def forward(self, hidden: Tensor, targets: Tensor | None = None, log_probs: bool = False) -> Tensor:
        """The summed loss, or each target's `log_probs`, equal on all ranks. Without targets, the whole logits."""
        hidden, weight = gather_sequence(hidden, self.tp), self.weight.to_local()
        if targets is None:
            whole = torch.empty(*hidden.shape[:2], self.vocab_size, device="meta")
            logits = F.linear(hidden, weight)
            return DTensor.from_local(
                logits, self.tp, [Shard(2)], shape=whole.shape, stride=whole.stride()
            ).full_tensor()
        fused: Any = self.kernels.linear_log_probs if log_probs else self.kernels.linear_cross_entropy
        return fused(
            hidden, weight, targets, vocab_start=self.vocab_start, vocab_size=self.vocab_size, group=self.tp.get_group()
        )


def replicate_the_rest(model: nn.Module, tp: DeviceMesh) -> None:
    """Make the unsharded parameters replicated DTensors, because a fused optimizer needs all to be on one mesh.

    Each rank applies them to different positions or heads, so it computes only a part of their gradient. `Combined`
    adds the parts up, once a step.
    """
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not isinstance(parameter, DTensor):
                setattr(module, name, _distribute(parameter, tp, Replicate()))


def _distribute(parameter: Tensor | None, tp: DeviceMesh, placement: Placement) -> Any:
    if parameter is None:
        return None
    # No source rank: every rank cuts its own slice, which on the meta device costs nothing.
    sliced = distribute_tensor(parameter.detach(), tp, [placement], src_data_rank=None)
    return nn.Parameter(sliced, parameter.requires_grad)
