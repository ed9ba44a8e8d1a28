"""Faster layers for the snapshot that generates on a CPU. They have no backward pass.

A decode step multiplies a few rows by every weight. An ordinary matmul rearranges the weight into oneDNN's blocked
layout in every call, and for a few rows that takes longer than the product. So each weight is *packed* once, here. What
remains is the cost of calling many small operations, so these layers call as few as they can.

A GPU needs none of this: its step is one CUDA graph.
"""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.models import layers

# Below this size, the call into oneDNN costs more than it saves.
_MIN_PACKED_ELEMENTS = 2**16


class Linear(nn.Module):
    """What the snapshot makes of every plain linear layer, on any device."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def forward_plus(self, x: Tensor, change: Tensor) -> Tensor:
        """`self(x) + change`, where a LoRA adapter's small `change` is added before the product is rounded."""
        out = torch.addmm(change.flatten(0, -2), x.flatten(0, -2), self.weight.T).view(change.shape)
        return out if self.bias is None else out.add_(self.bias)


def pack_for_cpu(model: Any, spare_bytes: int) -> None:
    """Replace the layers of a snapshot with faster ones, if this machine has them and has room for a second copy."""
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if model.kernels.device.type != "cpu" or not x86:
        return
    bf16 = model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    size = sum(module.weight.nbytes for module in model.modules() if isinstance(module, Linear))
    if (bf16 or model.dtype == torch.float32) and 2 * size <= spare_bytes:
        _replace_children(model, {})


def _replace_children(parent: Any, angles: dict[Any, Any]) -> None:
    def packable(module: nn.Module, *names: str) -> bool:
        return all(isinstance(getattr(module, name), Linear) for name in names)

    for name, child in parent._modules.items():
        kind = type(child)
        if kind is Linear and child.weight.numel() >= _MIN_PACKED_ELEMENTS:
            child = _PackedLinear(child)
        elif kind in (layers.RMSNorm, layers.OffsetRMSNorm):
            child = _RMSNorm(child)
        elif kind is layers.SwiGLU and packable(child, "gate_proj", "up_proj", "down_proj"):
            child = _SwiGLU(child)
        elif child is not None:
            if kind is layers.Attention and packable(child, "q_proj", "k_proj", "v_proj"):
                child = _Attention(child, angles)
            _replace_children(child, angles)
        parent._modules[name] = child


class _PackedLinear(nn.Module):
    """One matmul, whose output is those of `parts` side by side."""

    def __init__(self, *parts: Linear) -> None:
        super().__init__()
        weight, self.bias = parts[0].weight, parts[0].bias
        if len(parts) > 1:
            weight = torch.cat([part.weight for part in parts])
        if any(part.bias is not None for part in parts):
            self.bias = torch.cat([weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in parts])
        self._packed, self._dtype = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64), weight.dtype
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        self.out_features, self.in_features = weight.shape

    @cached_property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight."""
        return self._packed.to_dense()

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        x = x if x.dtype == self._dtype else x.to(self._dtype)
        return self._multiply(x, self._packed, self.bias, activation, [], "")

    def forward_plus(self, x: Tensor, change: Tensor) -> Tensor:
        x, change = x.to(self._dtype), change.to(self._dtype)
        return torch.ops.mkldnn._linear_pointwise.binary(x, change, self._packed, self.bias, "add")


class _SwiGLU(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        parts = original.gate_proj, original.up_proj, original.down_proj
        self._gate, self._up, self._down = (_PackedLinear(part).forward for part in parts)

    def forward(self, x: Tensor) -> Tensor:
        return self._down(self._gate(x, "swish").mul_(self._up(x)))


class _RMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        # x / sqrt(mean(x²) + eps) = x * sqrt(width) / hypot(|x|, sqrt(width * eps))
        self.weight = original.weight
        root = len(self.weight) ** 0.5
        self._gain, self._floor = original._gain().float() * root, torch.tensor(root * original.eps**0.5)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        total = x if residual is None else x + residual
        wide = total.to(torch.float32, copy=True)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(self._floor)
        normed = wide.div_(norm).mul_(self._gain).to(total.dtype)
        return normed if residual is None else (normed, total)


class _Attention(nn.Module):
    """One matmul gives q, k and v, and RoPE rotates q and k together. All layers share the table `angles`."""

    def __init__(self, original: Any, angles: dict[Any, Any]) -> None:
        super().__init__()
        self._qkv = _PackedLinear(original.q_proj, original.k_proj, original.v_proj).forward
        self.o_proj, self.q_norm, self.k_norm = original.o_proj, original.q_norm, original.k_norm
        self._size, self._options = original.head_dim, {"scale": original.scale, "window": original.window}
        self._heads = [part.out_features // self._size for part in (original.q_proj, original.k_proj)]
        self._angles = angles

    def forward(self, hidden_states: Tensor, *_: Any, row: Any, **__: Any) -> tuple[Tensor, None]:
        heads, kv_heads = self._heads
        qkv = self._qkv(hidden_states).view(-1, heads + 2 * kv_heads, self._size)
        qk, v = qkv.split_with_sizes([heads + kv_heads, kv_heads], 1)
        if self.q_norm is not None:
            qk = torch.cat([self.q_norm(qk[:, :heads]), self.k_norm(qk[:, heads:])], 1)
        if self._angles.get("row") is not row:
            angles = row.position_ids[:, None, None] * row.inv_freq.float()
            cos, sin = angles.cos() * row.rope_scale, angles.sin() * row.rope_scale
            self._angles.update(row=row, cos=torch.cat([cos, cos], 2), sin=torch.cat([-sin, sin], 2))
        wide = qk.float()
        rotated = wide.roll(self._size // 2, 2).mul_(self._angles["sin"]).addcmul_(wide, self._angles["cos"])
        q, k = rotated.to(v.dtype).split_with_sizes(self._heads, 1)
        return self.o_proj(row.attend(self, q, k, v, **self._options).reshape(1, len(q), -1)), None
