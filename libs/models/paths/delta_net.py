"""A faster forward pass, on a CPU, for a mixer that uses the gated delta rule.

Like a stand-in, it does not check that it fits the mixer. The probe does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels import Kernels
from libs.kernels.delta_rule import Chunks, causal_conv, gated_delta_rule


def delta_net(mixer: Any, x: Tensor, chunks: Chunks, kernels: Kernels) -> Tensor:
    """x: [tokens, d_model] -> [tokens, d_model]"""
    qkv, gate, beta, rate = _project(mixer, x)
    conv = mixer.conv1d
    with torch.autocast("cpu", enabled=False):
        bias = None if conv.bias is None else conv.bias.float()
        mixed = F.silu(causal_conv(qkv.float(), conv.weight.float(), bias, chunks))
        q, k, v = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=-1)
        q, k = (part.unflatten(-1, (-1, mixer.head_k_dim)) for part in (q, k))
        g = -mixer.A_log.float().exp() * F.softplus(rate.float() + mixer.dt_bias)
        g, beta = chunks.spread(g), chunks.spread(beta.float().sigmoid())
        out = gated_delta_rule(q, k, v.unflatten(-1, (-1, mixer.head_v_dim)), g, beta, chunks)
    normed = kernels.rms_norm(out.to(gate.dtype), mixer.norm.weight, mixer.norm.variance_epsilon)
    return mixer.out_proj(kernels.swiglu(gate, normed.flatten(1)))


def _project(mixer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Each is [tokens, width]. Some models have four linear layers for them, and others two with interleaved heads."""
    if hasattr(mixer, "in_proj_qkv"):
        return mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_b(x), mixer.in_proj_a(x)
    parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x)[None], mixer.in_proj_ba(x)[None])
    q, k, v, *others = (part[0].flatten(1) for part in parts)
    return torch.cat([q, k, v], dim=1), *others
