"""Context parallelism: each rank holds a part of every sequence.

Only attention looks across positions, so only attention changes. Queries stay where they are, while keys and
values are passed around a ring of ranks. At each step a rank attends to one block of keys, and the blocks'
log-sum-exps say how to weight the partial results, so the total is exact (Liu et al., 2023, arXiv 2310.01889).

With contiguous parts, a causal mask would give the last rank twice the average work. So a sequence is cut into
two chunks per rank, and dealt out and back. With four ranks:

    chunk   0 1 2 3 4 5 6 7
    rank    0 1 2 3 3 2 1 0

Then every rank computes the same amount, half of a block, at every step of the ring: see `_visible`.

With a `DocumentMask`, a block is cut into one smaller block for each document that both its queries and its keys touch.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels import DocumentMask
from libs.parallel.expert import AllToAll
from libs.parallel.mesh import Axis

aten = torch.ops.aten

_Index = tuple[slice, slice, slice]
"""Some of the rows, heads and positions of a tensor."""


def zigzag_positions(seq_len: int, cp: Axis, device: torch.device) -> Tensor:
    """The positions that this rank holds: [seq_len / cp.size]."""
    return _zigzag(torch.arange(seq_len, device=device), cp.rank, cp.size)


def _zigzag(values: Tensor, rank: int, size: int) -> Tensor:
    """values: [..., seq_len] -> the part that `rank` holds."""
    chunks = values.chunk(2 * size, dim=-1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim=-1)


def split_sequences(micro_batch: dict[str, Any], cp: Axis) -> dict[str, Any]:
    """This rank's columns of each [rows, seq_len] tensor, and their `position_ids`."""
    input_ids = micro_batch["input_ids"]
    positions = zigzag_positions(input_ids.shape[1], cp, input_ids.device)
    columns = {key: value[:, positions] for key, value in micro_batch.items() if isinstance(value, Tensor)}
    return {"position_ids": positions} | micro_batch | columns


class RingAttention(nn.Module):
    """Causal attention over sequences that `split_sequences` has spread over `cp`."""

    def __init__(self, cp: Axis) -> None:
        super().__init__()
        assert cp.group is not None, "A ring needs at least two ranks."
        self.cp, self.group_name = cp, cp.group.group_name

    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: DocumentMask | None = None) -> Tensor:
        """q and the result: [rows, heads, positions, head_dim]. k and v may have fewer heads."""
        head_dim = q.shape[-1]
        if padding := -head_dim % 8:  # CUDA's kernels load eight channels at once. Zeros change no score.
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        starts = None if documents is None else documents.starts
        return _ring_attention(q, k, v, starts, head_dim**-0.5, self.group_name)[0][..., :head_dim]

    def by_heads(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Any other attention, such as one with a sliding window. q and the result: [rows, positions, heads, head_dim]

        The ranks trade their positions of all heads for all positions of some heads, call `attend` on those whole
        sequences, and trade back (Jacobs et al., 2023, arXiv 2309.14509).
        """
        size, (_, length, heads, _) = self.cp.size, q.shape
        if k.shape[2] % size:  # Every rank needs equally many heads, so fill up with zeros.
            k, v = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
            q, k, v = (F.pad(x, (0, 0, 0, -heads % size)) for x in (q, k, v))
        if "sinks" in options:
            options["sinks"] = F.pad(options["sinks"], (0, q.shape[2] - heads)).chunk(size)[self.cp.rank]
        positions = torch.arange(size * length, device=q.device)
        held = torch.cat([_zigzag(positions, rank, size) for rank in range(size)])

        def trade(x: Tensor, split: int, join: int) -> Tensor:
            parts = torch.stack(x.chunk(size, split))
            arrived = AllToAll.apply(parts.flatten(1), [1] * size, [1] * size, self.cp.group)
            return torch.cat(arrived.view_as(parts).unbind(), join)

        attended = attend(*(trade(x, 2, 1)[:, held.argsort()] for x in (q, k, v)), **options)
        return trade(attended[:, held], 1, 2)[:, :, :heads]


def _visible(rank: int, source: int, length: int) -> tuple[slice, slice, bool]:
    """Which of `rank`'s queries see which of `source`'s keys, and whether through a causal mask."""
    everything, early, late = slice(None), slice(length // 2), slice(length // 2, None)
    if source == rank:
        return everything, everything, True
    if source < rank:  # Its early chunk comes before both of ours, and its late chunk after both.
        return everything, early, False
    return late, everything, False  # Both of its chunks lie between ours.


def _blocks(rank: int, source: int, size: int, length: int, starts: Tensor | None) -> list[tuple[_Index, _Index, bool]]:
    """`_visible` as indices of the queries and the keys. With documents, there is one entry for each that both have."""
    queries, keys, causal = _visible(rank, source, length)
    everything = slice(None)
    if starts is None:
        return [((everything, everything, queries), (everything, everything, keys), causal)]
    # A rank's positions ascend, so the tokens that it has of one document are next to each other.
    blocks, ids = [], starts.cumsum(1)
    for row, (ours, theirs) in enumerate(zip(_zigzag(ids, rank, size), _zigzag(ids, source, size), strict=True)):
        shared, rows = np.intersect1d(ours[queries], theirs[keys]), slice(row, row + 1)
        spans = (
            np.searchsorted(held[part].numpy(), [shared, shared + 1]).T + (part.start or 0)
            for held, part in ((ours, queries), (theirs, keys))
        )
        for q_span, k_span in zip(*spans, strict=True):
            blocks.append(((rows, everything, slice(*q_span)), (rows, everything, slice(*k_span)), causal))
    return blocks


def _pass_on(tensor: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    """Start sending to the next rank. Calling the result waits for what the previous rank sent."""
    rank, size = group.rank(), group.size()
    received = torch.empty_like(tensor)
    # NCCL runs sends and receives in order, so a ring that posted them one by one would wait on itself.
    transfers = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, tensor, group=group, group_peer=(rank + 1) % size),
            dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % size),
        ]
    )

    def wait() -> Tensor:
        while transfers:
            transfers.pop().wait()
        return received

    return wait


def _visits(
    k: Tensor, v: Tensor, starts: Tensor | None, group: dist.ProcessGroup
) -> Iterator[tuple[Tensor, list[tuple[_Index, _Index, bool]]]]:
    """Every rank's stacked keys and values in turn. The next travel while the caller computes on these."""
    kv = torch.stack([k, v]).contiguous()
    rank, size = group.rank(), group.size()
    for hop in range(size):
        arrival = _pass_on(kv, group) if hop < size - 1 else None
        yield kv, _blocks(rank, (rank - hop) % size, size, k.shape[2], starts)
        if arrival:
            kv = arrival()


# As custom ops, the two passes are single nodes to torch.compile, which cannot trace sends and receives.
@torch.library.custom_op("ladle::ring_attention", mutates_args=())
def _ring_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, scale: float, group_name: str
) -> tuple[Tensor, Tensor]:
    # Positions before heads in memory, as the output projection reads them.
    out = torch.zeros_like(q.transpose(1, 2), dtype=torch.float32, memory_format=torch.contiguous_format)
    out = out.transpose(1, 2)
    lse = torch.full(q.shape[:3], -torch.inf, dtype=torch.float32, device=q.device)
    for kv, blocks in _visits(k, v, starts, _group(group_name)):
        for queries, keys, causal in blocks:
            merge_block(out[queries], lse[queries], *attend_block(q[queries], kv[0][keys], kv[1][keys], causal, scale))
    return out.to(q.dtype), lse


@torch.library.custom_op("ladle::ring_attention_backward", mutates_args=())
def _ring_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    group = _group(group_name)
    dq = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    arrival = None
    for kv, blocks in _visits(k, v, starts, group):
        key_gradients = []
        for queries, keys, causal in blocks:
            our_grad, our_q, our_out, our_lse = (x[queries] for x in (grad, q, out, lse))
            block_dq, block_dk, block_dv = attend_block_backward(
                our_grad, our_q, our_out, our_lse, kv[0][keys], kv[1][keys], causal, scale
            )
            dq[queries] += block_dq
            key_gradients.append((keys, block_dk, block_dv))
        # A block's gradient follows the block around the ring, one step behind, so sending it overlaps with compute.
        dkv = arrival() if arrival else torch.zeros_like(kv, dtype=torch.float32)
        for keys, block_dk, block_dv in key_gradients:
            dkv[0][keys] += block_dk
            dkv[1][keys] += block_dv
        arrival = _pass_on(dkv, group)
    assert arrival is not None
    return dq.to(q.dtype), arrival().to(k.dtype)  # The last hop brings our own block's gradient home.


@_ring_attention.register_fake
def _(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.transpose(1, 2).shape).transpose(1, 2), q.new_empty(q.shape[:3], dtype=torch.float32)


@_ring_attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(2, *k.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.scale, ctx.group_name = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    dq, dkv = _ring_attention_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.group_name)
    return dq, dkv[0], dkv[1], None, None, None


_ring_attention.register_autograd(_backward, setup_context=_save)


def _group(name: Any) -> dist.ProcessGroup:
    """An op's arguments cannot be process groups, so they go by name, as in torch's own collective ops."""
    return dist.distributed_c10d._resolve_process_group(name)


def merge_block(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """Extend attention over the keys so far (`out`, `lse`: fp32, changed in place) by one more block of keys."""
    share = torch.sigmoid(block_lse - lse)  # The new block's part of the softmax's mass.
    out.lerp_(block_out.float(), share.unsqueeze(-1))
    lse.copy_(torch.logaddexp(lse, block_lse))


# `scaled_dot_product_attention` keeps the log-sum-exp to itself, so these two call the kernels behind it.
def attend_block(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over one block of keys, and its log-sum-exp: [rows, heads, queries]."""
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
    if _has_flash(q):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse[..., : q.shape[2]]  # The kernel pads it to a multiple of 32.


def attend_block_backward(
    grad: Tensor, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One block's part of dq, and its dk and dv. `out` and `lse` are those of attention over *all* blocks."""
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse.contiguous(), 0.0, causal, scale=scale
        )
    # These kernels take for granted the memory layout that their forward passes write.
    grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
    if _has_flash(q):
        no_dropout = torch.empty(2, dtype=torch.uint64, device=q.device)
        lengths = (None, None, q.shape[2], k.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, no_dropout, no_dropout, scale=scale
        )
    kv_heads, no_dropout = k.shape[1], torch.zeros((), dtype=torch.int64)
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, dim=1) for x in (k, v))
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    wanted = [True, True, True, False]
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, None, out, lse, no_dropout, no_dropout, 0.0, wanted, causal, scale=scale
    )
    return dq, dk.unflatten(1, (kv_heads, -1)).sum(2), dv.unflatten(1, (kv_heads, -1)).sum(2)


def _has_flash(q: Tensor) -> bool:
    """FlashAttention needs 16-bit inputs and Ampere or later. The memory-efficient kernel takes the rest."""
    return q.element_size() == 2 and q.shape[-1] <= 192 and torch.cuda.get_device_capability(q.device)[0] >= 8
