"""Forest attention with variable-length flash attention. forest.py explains the terms.

The row is cut after each leaf. A piece's tokens are the queries of one sequence, and their keys are the piece itself
behind a copy of its ancestors. For the tree of `a b c` and `a b d`:

    queries   a b c | d
    keys      a b c | a b d

Flash attention aligns its causal mask with a sequence's last key, so `d` sees all three. A shared token is still
computed only once. Only its key and value are repeated.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.kernels.attention.visibility import Visibility, send


def cuts(visibility: Visibility) -> np.ndarray:
    """[pieces + 1] Where each piece starts, and the row's end. A new chunk starts a piece too."""
    positions, _, earliest = visibility
    return np.flatnonzero(np.append((earliest == positions) | (np.diff(positions, prepend=-1) != 1), True))


def copied_keys(visibility: Visibility) -> int:
    starts = cuts(visibility)[:-1]
    return int((visibility.positions[starts] - visibility.earliest[starts]).sum())


class VarlenPlan:
    """The bounds of one row's pieces, and the indices of their keys, on the device."""

    def __init__(self, visibility: Visibility, window: int | None, device: torch.device) -> None:
        queries = cuts(visibility)
        keys = list(visibility.keys_of(pairwise(queries)))
        tokens, lengths = np.concatenate(keys), [len(each) for each in keys]
        arrays = [queries, np.cumsum([0, *lengths])]
        if len(tokens) > queries[-1]:
            arrays += [tokens, np.argsort(tokens, kind="stable"), np.append(0, np.bincount(tokens).cumsum())]
        sent = send(np.concatenate(arrays).astype(np.int32), device).split([len(each) for each in arrays])
        self._bounds, self._copies = (*sent[:2], int(np.diff(queries).max()), max(lengths)), sent[2:]
        self._window = window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
        if self._copies:
            from libs.kernels.attention.copies import Copies

            k, v = Copies.apply(k, v, *self._copies)
        return varlen_attention(q, k, v, *self._bounds, scale=scale, window=self._window)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, scale: float, window: int | None) -> Tensor:
    """`bounds` are cu_seq_q, cu_seq_k, max_q and max_k. torch's `varlen_attn` adds three launches to this operator."""
    options = {"scale": scale, "window_size_left": -1 if window is None else window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, 0.0, window is None, False, **options)[0]
