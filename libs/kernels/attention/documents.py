"""Causal attention on rows that hold several documents, where a token sees only its own document."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.kernels.attention.forest import ForestAttention
from libs.kernels.selection import Kernels


class DocumentMask:
    """Where the documents of a micro-batch begin. This stays on the host, so that no layer waits for the GPU.

    `starts` is [rows, seq], and is True at each document's first token. A row's first token always begins a document.
    """

    def __init__(self, starts: Tensor) -> None:
        self.starts = starts.clone()
        self.starts[:, 0] = True
        self._attention: ForestAttention | None = None

    def position_ids(self) -> Tensor:
        """[rows, seq] Each token's position in its own document."""
        columns = torch.arange(self.starts.shape[1])
        return columns - (columns * self.starts).cummax(1).values

    @cached_property
    def segments(self) -> np.ndarray:
        """The rows, end to end, as a forest in which no tokens are shared."""
        bounds = np.flatnonzero(np.append(self.starts.numpy(), True))
        return np.stack([bounds[:-1], bounds[1:], bounds[1:]], axis=1)

    # Each micro-batch has another plan, so a compiled block that traced this would compile again for each.
    @torch._disable_dynamo
    def attend(self, q: Tensor, k: Tensor, v: Tensor, kernels: Kernels, dropout: float = 0.0, **options: Any) -> Tensor:
        """q and the result: [rows, seq, heads, head_dim]. k and v may have fewer heads.

        `options` are those of `ForestAttention`, such as `window`.
        """
        if self._attention is None:
            self._attention = ForestAttention(self.segments, q.device, kernels)
        attended = self._attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dropout=dropout, **options)
        return attended.unflatten(0, q.shape[:2])
