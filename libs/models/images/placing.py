"""The images of one forward pass, at their places among its tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from libs.kernels.attention.sdpa import grouped_sdpa
from libs.kernels.attention.visibility import send

TwoWay = Literal["never", "always", "in windows"]
"""In which layers the tokens of an image also attend to its later tokens. Those with a sliding window, say."""


class Placed:
    """`ids` and `positions` are [tokens], and `spans` is `Images.spans(ids)`. The positions include the images' shifts.

    `keys_of(index)` gives the keys that the token at `index` attends to, in order, as indices into `attend`'s `k`.
    """

    def __init__(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        spans: Sequence[tuple[int, np.ndarray]],
        encoded: Mapping[int, Mapping[str, Tensor]],
        two_way: TwoWay,
        keys_of: Callable[[int], np.ndarray],
    ) -> None:
        parts = [encoded[key] for key, _ in spans]
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self._embeddings, self._two_way = joined.pop("embeddings"), two_way
        device = self._embeddings.device
        self._index = index = send(np.flatnonzero(ids < 0), device)
        self.input_ids = send(ids, device).index_copy(0, index, joined.pop("ids"))
        self.angles: tuple[Tensor, ...] = ()
        """With multi-axis RoPE, its cosines and sines: [1, tokens, head_dim]. `run_body` sets them."""
        self.arguments: dict[str, Any] = {}
        """For the language model, beside the ids."""
        if "offsets" in joined:
            offsets, _ = joined.pop("offsets"), joined.pop("shift")
            axes = send(positions, device).repeat(offsets.shape[1], 1)
            self.arguments["position_ids"] = axes.index_add(1, index, offsets.T)[:, None]
        for name, value in sorted(joined.items(), key=lambda item: (len(item[0]), item[0])):
            if "." in name:
                self.arguments.setdefault(name.partition(".")[0], []).append(value)
            else:
                self.arguments[name] = send(ids < 0, device)[None]
        runs = (run for _, own in spans for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1))
        self._runs = [
            (slice(run[0], run[-1] + 1), send(keys_of(run[-1]), device)) for run in runs if two_way != "never"
        ]

    def embed(self, embedded: Tensor) -> Tensor:
        """embedded: [1, tokens, d_model] -> the same, with the images."""
        return embedded.index_copy(1, self._index, self._embeddings[None].to(embedded.dtype))

    def rotate(self, x: Tensor) -> Tensor:
        """x: [tokens, heads, head_dim] -> the same, after multi-axis RoPE."""
        (cos, sin), (first, second) = (each[0, :, None] for each in self.angles), x.chunk(2, -1)
        return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)

    def attend(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`out` is causal attention's, [tokens, heads, d]. If this layer is two-way, the images' rows are redone."""
        window = options.pop("window", None)
        if self._two_way == "never" or (self._two_way == "in windows" and not window):
            return out
        scale, dropout = options.pop("scale", None), options.pop("dropout", 0.0)
        if any(value is not None for value in options.values()):
            raise NotImplementedError("its attention among an image's tokens has a cap, sinks or chunks")
        return self._redo(out, q, k, v, window, scale=scale, dropout_p=dropout)

    @torch._disable_dynamo  # The runs differ from row to row, so a block that traced them would compile for each row.
    def _redo(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
        pieces, done = [], 0
        for rows, keys in self._runs:
            count, mask = rows.stop - rows.start, None
            if window and len(keys) > window:  # A window limits only how far back a token sees.
                keys = keys[-(count + window - 1) :]
                mask = torch.ones(count, len(keys), dtype=torch.bool, device=keys.device)
                mask = mask.triu(len(keys) - count - window + 1)
            own = (x.to(out.dtype).transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys]))
            seen = grouped_sdpa(*own, attn_mask=mask, **options)  # type: ignore[misc]
            pieces += [out[done : rows.start], seen[0].transpose(0, 1).to(out.dtype)]
            done = rows.stop
        return torch.cat([*pieces, out[done:]])
