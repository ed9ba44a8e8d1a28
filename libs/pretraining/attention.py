"""The one call through which a recipe's model attends, so that a change to it holds wherever the model runs.

Attention has other work to do with --mask_documents, under context parallelism, on multiple-choice questions and on a
sampler's cache. A layer calls `attend(self, q, k, v)` in every case, and `Attend` passes the layer's options on.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from libs.data import Forest
from libs.errors import UserError
from libs.kernels import DocumentMask, Kernels, grouped_sdpa
from libs.parallel import RingAttention

_EXPORTING = object()


class ForestMask(DocumentMask):
    """The mask of a micro-batch whose one row is `forest`: a token sees the tokens before it on its own branch."""

    def __init__(self, forest: Forest) -> None:
        super().__init__((forest.position_ids == 0)[None])
        self.forest, self.segments = forest, forest.segments


class Attend:
    """Causal attention for one forward pass. `row` is None, a `DocumentMask`, or what `next_logits` gets."""

    def __init__(self, kernels: Kernels, row: Any = None, ring: RingAttention | None = None) -> None:
        self._kernels, self._ring, self._exporting, self._called = kernels, ring, row is _EXPORTING, False
        self._row = None if self._exporting else row
        self._whole_rows: DocumentMask | None = None

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0, **options: Any) -> Tensor:
        """q and the result: [rows, seq, heads, head_dim]. k and v may have fewer heads.

        `options` are `window`, `chunk`, `scale`, `softcap` and `sinks`, as `ForestAttention` describes them.
        """
        self._called, row = True, self._row
        options = {name: value for name, value in options.items() if value is not None}
        if self._exporting and options.keys() & {"window", "chunk"}:  # The export's check may be too short to see it.
            raise UserError("model.py limits how far back a token attends, and transformers' class would not.")
        if row is not None and not isinstance(row, DocumentMask):
            return row.attend(layer, q[0], k[0], v[0], **options)[None]
        if options or isinstance(row, ForestMask) or (self._ring is not None and dropout):
            return self._in_general(q, k, v, dropout=dropout, **options)
        if row is not None and self._ring is None:
            return row.attend(q, k, v, self._kernels, dropout)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self._ring is not None:
            return self._ring(q, k, v, row).transpose(1, 2)
        return grouped_sdpa(q, k, v, dropout_p=dropout, is_causal=True).transpose(1, 2)

    def check(self) -> None:
        """Call this after each block. A block with attention code of its own is right only on plain, whole rows."""
        if not self._called and (self._row is not None or self._ring is not None):
            raise UserError(
                "A block in model.py does not call attend(), so it would be wrong with --mask_documents, --cp_size or "
                "--choice_path, and in sampling. Call attend() with options such as window=256, or do without those."
            )
        self._called = False

    @torch._disable_dynamo
    def _in_general(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self._row is None and self._whole_rows is None:
            seq_len = q.shape[1] * (1 if self._ring is None else self._ring.cp.size)
            self._whole_rows = DocumentMask(torch.zeros(len(q), seq_len, dtype=torch.bool, device="cpu"))
        attend = partial((self._row or self._whole_rows).attend, kernels=self._kernels)  # type: ignore[union-attr]
        return attend(q, k, v, **options) if self._ring is None else self._ring.by_heads(attend, q, k, v, **options)


def for_export(model: nn.Module) -> nn.Module:
    """Makes `model` refuse, when an export checks it, attention that the check's few tokens may not show."""
    model.register_forward_pre_hook(lambda _, args, named: (args, named | {"documents": _EXPORTING}), with_kwargs=True)
    return model
