"""Faster layers for the snapshot that generates. They have no backward pass.

A decode step is hundreds of small operations, and each has a fixed cost: a launch on a GPU, and a call on a CPU. So
these layers make as few as they can. On a CPU, an ordinary matmul also rearranges the weight into oneDNN's blocked
layout in every call, and for a few rows that takes longer than the product. So each weight is *packed* once, here.

The layers keep their children's bound `forward` methods, because `nn.Module` is slow to find and to call a child.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels.joined import as_joined
from libs.models import layers

# Below this size, the call into oneDNN costs more than it saves.
_MIN_PACKED_ELEMENTS = 2**16


class Linear(nn.Module):
    """What the snapshot makes of every plain linear layer. `a` and `b` are a LoRA adapter that is not merged."""

    def __init__(self, weight: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Any = None) -> None:
        super().__init__()
        self.weight, self.bias, self.a, self.b = weight, bias, a, b
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if self.a is None:
            return F.linear(x, self.weight, self.bias)
        # The base accumulates onto the adapter's small product, which would be rounded away if it were added last.
        out = F.linear(F.linear(x, self.a), self.b)
        out.view(-1, self.out_features).addmm_(x.reshape(-1, self.in_features).to(out.dtype), self.weight.T)
        return out if self.bias is None else out.add_(self.bias)


class _PackedLinear(nn.Module):
    def __init__(self, plain: Linear) -> None:
        super().__init__()
        self.bias, self._a, self._b, self._dtype = plain.bias, plain.a, plain.b, plain.weight.dtype
        self._packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.contiguous(), 64)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default
        self.out_features, self.in_features = plain.weight.shape

    @cached_property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.dtype == self._dtype else x.to(self._dtype)
        if self._a is None:
            return self._multiply(x, self._packed, self.bias, "none", [], "")
        change = F.linear(F.linear(x, self._a), self._b)
        return torch.ops.mkldnn._linear_pointwise.binary(x, change, self._packed, self.bias, "add")


def fuse(model: Any, spare_bytes: int) -> None:
    """Replace the layers of a snapshot with faster ones, if the device has them and has room for a second copy."""
    on_cpu = model.kernels.device.type == "cpu" and not model.kernels.uses_triton
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    bf16 = x86 and model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if 2 * sum(module.weight.nbytes for module in model.modules() if isinstance(module, Linear)) <= spare_bytes:
        _replace_children(model, on_cpu, packs=on_cpu and x86 and (bf16 or model.dtype == torch.float32))
    blocks = [module for module in model.modules() if isinstance(module, _Block)]
    for block, following in pairwise(blocks):
        block.next_norm = following.first_norm


def _replace_children(parent: Any, on_cpu: bool, packs: bool) -> None:
    def joined(module: Any, *names: str) -> Linear | None:
        parts = [getattr(module, name) for name in names]
        return _joined(parts) if all(type(part) is Linear for part in parts) else None

    for name, child in parent._modules.items():
        kind = type(child)
        if kind is Linear and packs and child.weight.numel() >= _MIN_PACKED_ELEMENTS:
            child = _PackedLinear(child)
        elif kind in (layers.RMSNorm, layers.OffsetRMSNorm) and on_cpu:
            child = _RMSNorm(child)
        elif kind is layers.SwiGLU and (gate_up := joined(child, "gate_proj", "up_proj")):
            child = _SwiGLU(child, gate_up, on_cpu, packs)
        elif isinstance(child, layers.Attention) and (qkv := joined(child, "q_proj", "k_proj", "v_proj")):
            child = _Attention(child, qkv, on_cpu, packs)
        elif child is not None:
            _replace_children(child, on_cpu, packs)
            if kind is layers.Block and isinstance(child.input_layernorm, layers.RMSNorm | _RMSNorm):
                child = _Block(child)
        parent._modules[name] = child


def _joined(parts: list[Linear]) -> Linear:
    """One layer, whose output is those of `parts` side by side."""
    weights, bias = [part.weight for part in parts], None
    weight = torch.cat(weights) if (view := as_joined(weights, 0)) is None else view
    if any(part.bias is not None for part in parts):
        bias = torch.cat([weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in parts])
    if not (all_a := [part.a for part in parts if part.a is not None]):
        return Linear(weight, bias)
    b = torch.block_diag(*(weight.new_zeros(part.out_features, 0) if part.a is None else part.b for part in parts))
    return Linear(weight, bias, torch.cat(all_a), b)


class _SwiGLU(nn.Module):
    def __init__(self, original: Any, gate_up: Linear, on_cpu: bool, packs: bool) -> None:
        super().__init__()
        self.gate_up, self.down_proj = gate_up, original.down_proj
        _replace_children(self, on_cpu, packs)
        self._gate_up, self._down = self.gate_up.forward, self.down_proj.forward
        self._swiglu = (lambda gate, up: F.silu(gate).mul_(up)) if on_cpu else original.kernels.swiglu

    def forward(self, x: Tensor) -> Tensor:
        return self._down(self._swiglu(*self._gate_up(x).chunk(2, -1)))


class _RMSNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        # x / sqrt(mean(x²) + eps) = x * sqrt(width) / hypot(|x|, sqrt(width * eps))
        self.weight = original.weight
        root = len(self.weight) ** 0.5
        self._gain, self._floor = original.gain().float() * root, torch.tensor(root * original.eps**0.5)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        total = x if residual is None else x + residual
        wide = total.to(torch.float32, copy=True)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(self._floor)
        normed = wide.div_(norm).mul_(self._gain).to(total.dtype)
        return normed if residual is None else (normed, total)


class _Attention(nn.Module):
    """One matmul gives q, k and v, and RoPE rotates q and k together."""

    def __init__(self, original: Any, qkv: Linear, on_cpu: bool, packs: bool) -> None:
        super().__init__()
        self._size, self._options = original.head_dim, {"scale": original.scale, "window": original.window}
        self._heads = [part.out_features // self._size for part in (original.q_proj, original.k_proj, original.v_proj)]
        self._kernels, self._interleaved = original.kernels, original.interleaved
        self._is_plain = on_cpu and original.q_norm is None and not original.interleaved
        if self._is_plain:
            # With each pair side by side, RoPE is one complex product. The order in a head changes no score.
            order = torch.arange(qkv.out_features).view(-1, 2, self._size // 2)
            order = torch.cat([order[: -self._heads[2]].mT.flatten(), order[-self._heads[2] :].flatten()])
            bias, b = (None if x is None else x[order] for x in (qkv.bias, qkv.b))
            qkv = Linear(qkv.weight[order], bias, qkv.a, b)
        self.qkv, self.o_proj, self.q_norm, self.k_norm = qkv, original.o_proj, original.q_norm, original.k_norm
        _replace_children(self, on_cpu, packs)
        self._qkv, self._o = self.qkv.forward, self.o_proj.forward

    def forward(self, hidden_states: Tensor, *_: Any, row: Any, **__: Any) -> tuple[Tensor, None]:
        qkv = self._qkv(hidden_states).view(-1, sum(self._heads), self._size)
        qkv = qkv.float() if self._is_plain else qkv  # As a CPU's cache is.
        q, k, v = qkv.split_with_sizes(self._heads, 1)
        if not self._is_plain:
            if self.q_norm is not None:
                q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
            q, k, v = layers.rotated(self._kernels, q, k, v, row, self._interleaved)
        elif row.images:  # Images' positions are for heads in their original order.
            q, k = (x.unflatten(2, (-1, 2)).mT.flatten(2) for x in (q, k))
            q, k, v = layers.rotated(self._kernels, q, k, v, row, False)
            q, k = (x.unflatten(2, (2, -1)).mT.flatten(2) for x in (q, k))
        else:
            qkv.view(torch.complex64)[:, : -self._heads[2]].mul_(row.rotation)
        return self._o(row.attend(self, q, k, v, **self._options).reshape(1, len(q), -1)), None


class _Block(nn.Module):
    """Both residual adds happen inside a norm: the second in the next block's, whose result is left on the row."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._modules.update(original._modules)
        self.first_norm, self._second_norm = original.input_layernorm.forward, original.post_attention_layernorm.forward
        self._attention, self._mlp = original.self_attn.forward, original.mlp.forward
        self._drops = original.drops_unkept
        self.next_norm: Any = None

    def forward(self, hidden_states: Tensor, *, row: Any, **kwargs: Any) -> Tensor:
        norm, normed, source = row.normed
        if norm is not self.first_norm or source is not hidden_states:
            normed = self.first_norm(hidden_states)
        attended, _ = self._attention(hidden_states=normed, row=row, **kwargs)
        if self._drops and row.kept is not None:
            attended, hidden_states = (x.index_select(1, row.kept) for x in (attended, hidden_states))
        normed, hidden_states = self._second_norm(attended, hidden_states)
        if self.next_norm is None:
            return hidden_states + self._mlp(normed)
        row.normed = self.next_norm, *self.next_norm(self._mlp(normed), hidden_states)
        return row.normed[2]
