"""Forest attention for any row on any device, in memory that grows only linearly with the row's length.

The queries go a few hundred at a time. Their keys are gathered and their mask is built just before use, and neither is
kept: backward builds them again and recomputes the scores. That makes this the slowest path. It takes what the others
cannot, such as capped scores on a long example without FlexAttention, or many branches under a very long prefix.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from libs.kernels.attention.sdpa import grouped_sdpa
from libs.kernels.attention.visibility import Visibility, send
from libs.kernels.op import accumulation_dtype

_QUERIES = 256


class Streamed:
    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        self._visibility, self._on_device, self._device = visibility, visibility.to(device), device

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, sinks: Tensor | None = None, **options: Any) -> Tensor:
        return _Recomputed.apply(self._pieces, partial(attend_visible, **options), q, k, v, sinks)

    def _pieces(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each run of queries, the indices of its keys, and its mask of [queries, keys]."""
        tokens = len(self._visibility.positions)
        runs = [(start, min(start + _QUERIES, tokens)) for start in range(0, tokens, _QUERIES)]
        for (start, stop), indices in zip(runs, self._visibility.keys_of(runs), strict=True):
            keys = send(indices, self._device)
            yield slice(start, stop), keys, self._on_device.sees(keys[start - stop :, None], keys)


def attend_visible(
    visible: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """q: [queries, heads, d]; k, v: [keys, kv_heads, d] -> [queries, heads, d]"""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    if softcap is None and sinks is None:
        return grouped_sdpa(q[None], k[None], v[None], visible, dropout_p=dropout, scale=scale)[0].transpose(0, 1)
    q, k, v = (x.to(accumulation_dtype(x.dtype)) for x in (q, k, v))  # In 16 bits, the scores would be rounded.
    # The query heads that share a key head go through one matmul, as rows of [kv_heads, group * queries, d].
    scores = (q * (scale / (softcap or 1))).reshape(len(k), -1, q.shape[2]) @ k.mT
    if softcap is not None:
        scores = scores.tanh() * softcap
    scores = torch.where(visible, scores.view(len(q), *visible.shape), -torch.inf)
    if sinks is not None:  # A sink is one more key, whose value is zero.
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, len(visible), 1)], 2)
        v = F.pad(v, (0, 0, 0, 1))
    weights = F.dropout(scores.softmax(2), dropout)
    return (weights.view(len(v), -1, v.shape[1]) @ v).view(len(q), len(visible), -1).transpose(0, 1)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pieces: Callable[[], Any], attend: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.pieces, ctx.attend, ctx.random_state = pieces, attend, _random_state(q.device)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, keys, visible in pieces():
            out[queries] = attend(visible, q[queries], k[keys], v[keys], sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        dq, wide = torch.empty_like(q), accumulation_dtype(q.dtype)
        dk, dv, dsinks = (None if x is None else torch.zeros_like(x, dtype=wide) for x in (k, v, sinks))
        assert dk is not None and dv is not None
        now = _random_state(q.device)
        _set_random_state(q.device, ctx.random_state)  # Dropout must drop what it dropped in forward.
        for queries, keys, visible in ctx.pieces():
            inputs = [x.detach().requires_grad_() for x in (q[queries], k[keys], v[keys], sinks) if x is not None]
            with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                out = ctx.attend(visible, *inputs)
                gradients = torch.autograd.grad(out, inputs, dout[queries].to(out.dtype))
            dq[queries] = gradients[0]
            dk.index_add_(0, keys, gradients[1].to(wide))
            dv.index_add_(0, keys, gradients[2].to(wide))
            if dsinks is not None:
                dsinks += gradients[3]
        _set_random_state(q.device, now)
        return None, None, dq, dk, dv, dsinks


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
