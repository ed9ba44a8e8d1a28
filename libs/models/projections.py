"""Linear layers with LoRA adapters, computed so that an adapter keeps only `rank` numbers for each token.

peft computes `base(x) + B(A(x)) * scale`. That makes three more tensors of the output's size, and keeps a copy of `x`
for each adapter. Here the adapter's product is accumulated into the base's output. Layers that read the same input,
such as q, k and v, share one matmul for their A matrices, and accumulate into one gradient for that input.

A frozen layer does not need its input in backward, but the gradient of A does. If the input came from a cheap
operation whose own inputs are kept anyway (a norm, or SwiGLU), backward repeats that operation instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from libs.models.nf4.layers import NF4Linear
from libs.models.nf4.packing import dequantize


class _Origin(NamedTuple):
    function: Callable[..., Tensor]
    sources: tuple[Tensor, ...]
    version: int


def recomputable(x: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Note on `x` that it equals `function(*sources)`, up to its shape. An adapter then keeps `sources` instead."""
    if not torch.compiler.is_compiling() and x.requires_grad:
        vars(x)["_origin"] = _Origin(function, sources, x._version)
    return x


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """`[layer(x) for layer in layers]`"""
    if torch.compiler.is_compiling():
        return [layer(x) for layer in layers]
    # A layer with hooks must be called. FSDP2, for one, may gather the layer's weights in a hook.
    grouped = [each for each in layers if _fuses(each, x) and not (each._forward_hooks or each._forward_pre_hooks)]
    outputs = dict(zip(grouped, _fused(x, grouped), strict=True)) if grouped else {}
    return [outputs[layer] if layer in outputs else layer(x) for layer in layers]


def adapted_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces the forward of peft's linear layer. peft's own runs whenever this file does not cover the case."""
    if torch.compiler.is_compiling() or args or kwargs or not _fuses(layer, x):
        return type(layer).forward(layer, x, *args, **kwargs)
    return _fused(x, [layer])[0]


def _fuses(layer: Any, x: Tensor) -> bool:
    if not hasattr(layer, "lora_A") or type(layer.lora_A["default"]) is not nn.Linear:
        return False
    if layer.disable_adapters or layer.merged or layer.active_adapters != ["default"] or layer.lora_variant:
        return False
    base, a, dropout = layer.base_layer, layer.lora_A["default"].weight, layer.lora_dropout["default"]
    return (
        (type(base) in (nn.Linear, NF4Linear) or type(base).__name__ == "Conv1D")
        and not any(parameter is not None and parameter.requires_grad for parameter in base._parameters.values())
        and not (dropout.training and getattr(dropout, "p", 0))  # Each adapter then has an input of its own.
        and not hasattr(a, "ds_id")  # ZeRO-3 gathers a weight only when its own module is called.
        and (a.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))
    )


def _fused(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    origin = vars(x).get("_origin")
    if origin is not None and origin.version != x._version:  # It has been changed in place since.
        origin = None
    tensors = []
    for layer in layers:
        base = layer.base_layer
        weight = base.packed if type(base) is NF4Linear else base.weight if type(base) is nn.Linear else base.weight.T
        tensors += [weight, base.bias, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    with torch.autocast(device, enabled=False):
        return _Adapted.apply(x.to(dtype), origin, [layer.scaling["default"] for layer in layers], *tensors)


def _dense(weight: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs] The frozen weight, which may be packed in NF4."""
    return dequantize(weight, (len(b), a.shape[1]), dtype) if weight.dtype == torch.uint8 else weight.to(dtype)


class _Adapted(torch.autograd.Function):
    """`tensors` has four entries for each layer: its frozen weight and bias, A: [rank, inputs], B: [outputs, rank]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, origin: _Origin | None, scales: list[float], *tensors: Any) -> tuple[Tensor, ...]:
        weights, biases, all_a, all_b = (tensors[start::4] for start in range(4))
        rows, dtype = x.reshape(-1, x.shape[-1]), x.dtype
        low = rows @ torch.cat(all_a).to(dtype).T  # [tokens, all the ranks]
        parts, outputs = low.split([len(a) for a in all_a], 1), []
        for weight, bias, a, b, part, scale in zip(weights, biases, all_a, all_b, parts, scales, strict=True):
            outputs.append(x.new_empty(*x.shape[:-1], len(b)))  # Not a view, so that the caller may change it in place.
            out = torch.mm(rows, _dense(weight, a, b, dtype).T, out=outputs[-1].view(-1, len(b)))
            out.addmm_(part, b.to(dtype).T, alpha=scale)
            if bias is not None:
                out.add_(bias)
        ctx.save_for_backward(low, *weights, *all_a, *all_b, *(origin.sources if origin else (x,)))
        ctx.scales, ctx.shape, ctx.recompute = scales, x.shape, origin and origin.function
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        low, *saved = ctx.saved_tensors
        count, dtype = len(douts), low.dtype
        weights, all_a, all_b = (saved[start * count : (start + 1) * count] for start in range(3))
        sources, ranks = saved[3 * count :], [len(a) for a in all_a]
        douts = tuple(dout.reshape(-1, dout.shape[-1]) for dout in douts)
        with torch.autocast(low.device.type, enabled=False):
            dlows, all_db = [], []
            for dout, b, part, scale in zip(douts, all_b, low.split(ranks, 1), ctx.scales, strict=True):
                dlows.append((dout @ b.to(dtype)).mul_(scale))
                all_db.append((dout.T @ part).to(b.dtype).mul_(scale))
            dlow = torch.cat(dlows, 1)
            x = ctx.recompute(*sources) if ctx.recompute else sources[0]
            all_da = (dlow.T @ x.reshape(-1, ctx.shape[-1]).to(dtype)).split(ranks)
            del x
            dx = None
            if ctx.needs_input_grad[0]:
                dx = dlow @ torch.cat(all_a).to(dtype)
                for dout, weight, a, b in zip(douts, weights, all_a, all_b, strict=True):
                    dx.addmm_(dout, _dense(weight, a, b, dtype))
                dx = dx.view(ctx.shape)
        by_layer = (
            (None, None, da.to(a.dtype, copy=True), db) for a, da, db in zip(all_a, all_da, all_db, strict=True)
        )
        return dx, None, None, *(gradient for gradients in by_layer for gradient in gradients)
