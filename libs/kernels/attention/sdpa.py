"""scaled_dot_product_attention (SDPA) for grouped-query attention, without its silent fall to quadratic memory.

On CUDA, only the flash kernel is sure to take `enable_gqa=True`. It needs 16-bit inputs, Ampere or later, and no mask.
Otherwise SDPA uses its math kernel, which keeps every score. The memory-efficient kernel has none of those limits, but
it needs as many key heads as query heads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_sdpa(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """SDPA for q: [batch, heads, queries, d] and k, v: [batch, kv_heads, keys, d]. The options are SDPA's own."""
    group = q.shape[1] // k.shape[1]
    if group > 1 and not (q.is_cpu or (attn_mask is None and flash_takes(q, v, options.get("dropout_p", 0)))):
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    return F.scaled_dot_product_attention(q, k, v, attn_mask, enable_gqa=group > 1, **options)


def flash_takes(q: Tensor, v: Tensor, dropout: float = 0.0) -> bool:
    """Whether CUDA's flash attention can train on these, once they have one head size."""
    if not q.is_cuda:
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else q.dtype
    size = max(q.shape[-1], v.shape[-1])
    half = dtype in (torch.float16, torch.bfloat16)
    # On cards with 99 KiB of shared memory, its backward has only this one size above 192.
    fits = size <= 192 or (size == 256 and not dropout)
    return half and size % 8 == 0 and fits and torch.cuda.get_device_properties(q.device).major >= 8
