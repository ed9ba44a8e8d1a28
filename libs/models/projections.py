"""Linear layers with LoRA adapters, computed so that an adapter keeps only `rank` numbers for each token.

peft computes `base(x) + B(A(x)) * scale`. That makes three more tensors of the output's size, and keeps a copy of `x`
for each adapter. And in 16 bits, a small product is rounded away when it is added to `base(x)`, which is already
rounded. Here the base's matmul accumulates onto the adapter's product, so their sum is rounded once. Layers that read
the same input, such as q, k and v, share one matmul for their A matrices, and one gradient for that input.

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
from libs.parallel.rounding import add_unbiased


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
    plain = (each for each in layers if not (each._forward_hooks or each._forward_pre_hooks))
    grouped = [each for each in plain if _fuses(each, x) and not _drops(each)]
    outputs = dict(zip(grouped, _fused(x, grouped), strict=True)) if grouped else {}
    return [outputs[layer] if layer in outputs else layer(x) for layer in layers]


def adapted_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces the forward of peft's linear layer and of its embedding."""
    if not _is_plain_lora(layer):
        return type(layer).forward(layer, x, *args, **kwargs)
    if not (torch.compiler.is_compiling() or args or kwargs) and _fuses(layer, x):
        return _fused(x, [layer], _dropout(layer, x) if _drops(layer) else None)[0]
    if "default" in layer.lora_A:
        change = layer.lora_B["default"](layer.lora_A["default"](_dropout(layer, x)))
    else:
        change, embed_scale = layer._embedding_forward(x, "default"), layer._get_embed_scale()
        change = change if embed_scale is None else change * embed_scale.to(change.dtype)
    base, change = layer.base_layer, change * layer.scaling["default"]
    if hasattr(base, "forward_plus"):  # A generator's layer.
        return base.forward_plus(x, change)
    return add_unbiased(base(x, *args, **kwargs), change)


def _is_plain_lora(layer: Any) -> bool:
    return layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged or layer.lora_variant)


def _drops(layer: Any) -> bool:
    """Whether dropout gives the adapter an input of its own."""
    dropout = layer.lora_dropout["default"]
    return bool(dropout.training and getattr(dropout, "p", 0))


def _dropout(layer: Any, x: Tensor) -> Tensor:
    return layer.lora_dropout["default"](x.to(layer.lora_A["default"].weight.dtype))


def _fuses(layer: Any, x: Tensor) -> bool:
    if "default" not in getattr(layer, "lora_A", ()) or type(layer.lora_A["default"]) is not nn.Linear:
        return False
    base, a = layer.base_layer, layer.lora_A["default"].weight
    return (
        _is_plain_lora(layer)
        and (type(base) in (nn.Linear, NF4Linear) or type(base).__name__ in ("Conv1D", "Head"))
        and not any(parameter is not None and parameter.requires_grad for parameter in base._parameters.values())
        and not hasattr(a, "ds_id")  # ZeRO-3 gathers a weight only when its own module is called.
        and (a.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))
    )


def _fused(x: Tensor, layers: Sequence[Any], dropped: Tensor | None = None) -> Sequence[Tensor]:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    origin = vars(x).get("_origin") if dropped is None else None
    if origin is not None and origin.version != x._version:  # It has been changed in place since.
        origin = None
    tensors = []
    for layer in layers:
        base = layer.base_layer
        weight = (
            base.packed if type(base) is NF4Linear else base.weight if isinstance(base, nn.Linear) else base.weight.T
        )
        tensors += [weight, base.bias, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    scales = [layer.scaling["default"] for layer in layers]
    with torch.autocast(device, enabled=False):
        return _Adapted.apply(x.to(dtype), None if dropped is None else dropped.to(dtype), origin, scales, *tensors)


def _dense(weight: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs] The frozen weight, which may be packed in NF4."""
    return dequantize(weight, (len(b), a.shape[1]), dtype) if weight.dtype == torch.uint8 else weight.to(dtype)


class _Adapted(torch.autograd.Function):
    """`tensors` has four entries for each layer: its frozen weight and bias, A: [rank, inputs], B: [outputs, rank].

    A reads `dropped`, which is `x` after dropout, or `x` itself if that is None.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, origin: _Origin | None, scales: list[float], *tensors: Any
    ) -> tuple[Tensor, ...]:
        weights, biases, all_a, all_b = (tensors[start::4] for start in range(4))
        rows, dtype = x.reshape(-1, x.shape[-1]), x.dtype
        adapter_input = x if dropped is None else dropped
        low = adapter_input.reshape(rows.shape) @ torch.cat(all_a).to(dtype).T  # [tokens, all the ranks]
        parts, outputs = low.split([len(a) for a in all_a], 1), []
        for weight, bias, a, b, part, scale in zip(weights, biases, all_a, all_b, parts, scales, strict=True):
            outputs.append(x.new_empty(*x.shape[:-1], len(b)))  # Not a view, so that the caller may change it in place.
            out = outputs[-1].view(-1, len(b)).addmm_(part, b.to(dtype).T, beta=0, alpha=scale)
            out.addmm_(rows, _dense(weight, a, b, dtype).T)  # Second, or a small product would be rounded away.
            if bias is not None:
                out.add_(bias)
        ctx.save_for_backward(low, *weights, *all_a, *all_b, *(origin.sources if origin else (adapter_input,)))
        ctx.scales, ctx.shape, ctx.recompute = scales, x.shape, origin and origin.function
        ctx.has_dropout = dropped is not None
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
            dx = ddropped = None
            if ctx.needs_input_grad[0]:
                dx = dlow @ torch.cat(all_a).to(dtype)
                if ctx.has_dropout:
                    ddropped, dx = dx.view(ctx.shape), torch.zeros_like(dx)
                for dout, weight, a, b in zip(douts, weights, all_a, all_b, strict=True):
                    dx.addmm_(dout, _dense(weight, a, b, dtype))
                dx = dx.view(ctx.shape)
        by_layer = (
            (None, None, da.to(a.dtype, copy=True), db) for a, da, db in zip(all_a, all_da, all_db, strict=True)
        )
        return dx, ddropped, None, None, *(gradient for gradients in by_layer for gradient in gradients)
