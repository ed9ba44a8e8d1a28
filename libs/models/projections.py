"""Linear layers that read the same input, such as q, k and v: whole or with LoRA, in as few matmuls as possible.

With Triton's kernels, such layers share one matmul. libs/kernels/joined.py explains how.

For LoRA, peft computes `base(x) + B(A(x)) * scale`. That makes three more tensors of the output's size, and keeps a
copy of `x` for each adapter. And in 16 bits, a small product is rounded away when it is added to `base(x)`, which is
already rounded. Here the base's matmul accumulates onto the adapter's product, so their sum is rounded once, and the
layers always share one matmul for their A matrices.

A frozen layer does not need its input in backward, but the gradient of A does. If the input came from a cheap
operation whose own inputs are kept anyway (a norm, or SwiGLU), backward repeats that operation instead.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from libs.kernels import Kernels
from libs.kernels.joined import as_joined, cast, weight_gradients
from libs.models.nf4.layers import NF4Linear
from libs.models.nf4.packing import dequantize
from libs.parallel.rounding import add_unbiased
from libs.parallel.shards import is_dtensor

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Origin(NamedTuple):
    function: Callable[..., Tensor]
    sources: tuple[Tensor, ...]
    version: int


def recomputable(x: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Note on `x` that it equals `function(*sources)`, up to its shape. An adapter then keeps `sources` instead."""
    if not torch.compiler.is_compiling() and x.requires_grad:
        vars(x)["_origin"] = _Origin(function, sources, x._version)
    return x


def project(kernels: Kernels, x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """`[layer(x) for layer in layers]`"""
    if torch.compiler.is_compiling():
        return [layer(x) for layer in layers]
    # A layer with hooks must be called. FSDP2, for one, may gather the layer's weights in a hook.
    plain = [each for each in layers if not any(getattr(each, hooks) for hooks in _HOOKS)]
    if kernels.uses_triton and len(plain) == len(layers) and _train_under_autocast(layers, x):
        return _trained(x, layers)
    grouped = [each for each in plain if _fuses(each, x)]
    options = {_options(each) for each in grouped}
    # With dropout, each adapter has an input of its own. Only joined layers gain from making those together.
    if len(options) != 1 or (options.pop().dropout and as_joined(list(map(_frozen, grouped)), 0) is None):
        return [layer(x) for layer in layers]
    outputs = dict(zip(grouped, _adapted(x, grouped), strict=True))
    return [outputs[layer] if layer in outputs else layer(x) for layer in layers]


def is_whole(parameter: Tensor) -> bool:
    """False for a shard of FSDP2's or of ZeRO-3's."""
    return not (is_dtensor(parameter) or hasattr(parameter, "ds_id"))


def join_frozen(*layers: Any) -> None:
    """Move the frozen weights of those `layers` that have an adapter into one buffer. They must not be sharded."""
    bases = [layer.base_layer for layer in layers if hasattr(layer, "lora_A")]
    weights = [base.weight for base in bases if type(base) is nn.Linear and not base.weight.requires_grad]
    if len(weights) > 1:
        for weight, rows in zip(weights, torch.cat(weights).split(list(map(len, weights))), strict=True):
            weight.data = rows


def adapted_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces the forward of peft's linear layer and of its embedding."""
    if not _is_plain_lora(layer):
        return type(layer).forward(layer, x, *args, **kwargs)
    if not (torch.compiler.is_compiling() or args or kwargs) and _fuses(layer, x):
        return _adapted(x, [layer])[0]
    if "default" in layer.lora_A:
        dropped = layer.lora_dropout["default"](x.to(layer.lora_A["default"].weight.dtype))
        change = layer.lora_B["default"](layer.lora_A["default"](dropped))
    else:
        change, embed_scale = layer._embedding_forward(x, "default"), layer._get_embed_scale()
        change = change if embed_scale is None else change * embed_scale.to(change.dtype)
    return add_unbiased(layer.base_layer(x, *args, **kwargs), change * layer.scaling["default"])


def _empty_outputs(x: Tensor, *groups: list[int]) -> tuple[list[Tensor], list[Tensor]]:
    """A matrix [tokens, sum(widths)] for each group of widths, and its columns as outputs [..., width].

    A function here returns its outputs empty, and they are filled afterwards. Activation checkpointing stops
    recomputing a block at the last tensor that the block saves, and so skips the block's last matmul. `.data` keeps
    autograd from taking the outputs for views that were changed.
    """
    buffers = [x.new_empty(*x.shape[:-1], sum(widths)) for widths in groups]
    outputs = [part.data for buffer, widths in zip(buffers, groups, strict=True) for part in buffer.split(widths, -1)]
    return list(map(_rows, buffers)), outputs


def _without_autocast(backward: Callable[..., Any]) -> Any:
    """backward() may be called inside an autocast block that forward was not in."""

    @once_differentiable
    def run(ctx: Any, *douts: Tensor) -> Any:
        with torch.autocast(douts[0].device.type, enabled=False):
            return backward(ctx, *douts)

    return run


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _join(douts: Sequence[Tensor]) -> Tensor:
    joined = as_joined(douts, 1)
    return torch.cat(list(douts), 1) if joined is None else joined


def _train_under_autocast(layers: Sequence[Any], x: Tensor) -> bool:
    """Whether autocast would copy every weight of `layers`. FSDP2 and ZeRO have cast theirs already."""
    if not all(type(layer) is nn.Linear and "forward" not in vars(layer) for layer in layers):
        return False
    parameters = [p for layer in layers for p in (layer.weight, layer.bias) if p is not None]
    return (
        torch.is_autocast_enabled(x.device.type)
        and len({layer.bias is None for layer in layers}) == 1
        and all(p.requires_grad and p.dtype == torch.float32 and is_whole(p) for p in parameters)
    )


def _trained(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    x = x.to(torch.get_autocast_dtype(x.device.type))
    weight, *bias = cast(x.dtype, *filter(None, (weights, biases)))
    (out,), outputs = _empty_outputs(x, list(map(len, weights)))
    outputs = _Trained.apply(x, weight, outputs, *weights, *biases)
    rows = _rows(x.detach())
    torch.addmm(bias[0], rows, weight.T, out=out) if bias else torch.mm(rows, weight.T, out=out)
    return outputs


class _Trained(torch.autograd.Function):
    """`parameters` are the layers' weights, which `weight` joins, and then their biases if they have any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, outputs: list[Tensor], *parameters: Tensor) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.weights, ctx.has_biases = parameters[: len(outputs)], len(parameters) > len(outputs)
        return tuple(outputs)

    @staticmethod
    @_without_autocast
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dout = ctx.saved_tensors, _join(list(map(_rows, douts)))
        dx = (dout @ weight).view(x.shape) if ctx.needs_input_grad[0] else None
        dbiases = dout.sum(0, dtype=torch.float32).split(list(map(len, ctx.weights))) if ctx.has_biases else ()
        return dx, None, None, *weight_gradients(ctx, ctx.weights, dout, _rows(x)), *dbiases


class _Options(NamedTuple):
    rank: int
    scale: float
    dropout: float


def _options(layer: Any) -> _Options:
    dropout = layer.lora_dropout["default"]
    return _Options(layer.r["default"], layer.scaling["default"], dropout.training * getattr(dropout, "p", 0.0))


def _is_plain_lora(layer: Any) -> bool:
    return layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged or layer.lora_variant)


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


def _frozen(layer: Any) -> Tensor:
    """[outputs, inputs] The base layer's weight, unless it is packed in NF4."""
    base = layer.base_layer
    return base.packed if type(base) is NF4Linear else base.weight if isinstance(base, nn.Linear) else base.weight.T


def _dense(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return dequantize(weight, (len(b), a.shape[1]), a.dtype) if weight.dtype == torch.uint8 else weight.to(a.dtype)


def _factors(all_a: Sequence[Tensor], all_b: Sequence[Tensor], joined: bool, dtype: torch.dtype) -> list[Tensor]:
    """All the A matrices as one, and then a B for each frozen matrix. For a joined one, B is block-diagonal."""
    if not joined:
        return cast(dtype, all_a, *([b] for b in all_b))
    a, b = cast(dtype, all_a, all_b)
    return [a, (b[:, None] * _diagonal(tuple(map(len, all_b)), dtype, b.device)).flatten(1)]


@cache
def _diagonal(widths: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """[all the outputs, layers, 1] 1 where the output is that layer's, and otherwise 0."""
    return torch.block_diag(*(torch.ones(width, 1, dtype=dtype, device=device) for width in widths))[..., None]


def _by_layer(low: Tensor, rank: int) -> Tensor:
    """[tokens, layers * rank] -> [layers, tokens, rank]"""
    return low.unflatten(1, (low.shape[1] // rank, rank)).transpose(0, 1)


def _adapted(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    device, origin, options = x.device.type, vars(x).get("_origin"), _options(layers[0])
    if origin is not None and (options.dropout or origin.version != x._version):  # It has been changed in place since.
        origin = None
    x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    all_a, all_b = ([getattr(layer, name)["default"].weight for layer in layers] for name in ("lora_A", "lora_B"))
    frozen, widths = list(map(_frozen, layers)), list(map(len, all_b))
    if len(layers) > 1 and (joined := as_joined(frozen, 0)) is not None:
        frozen = [joined]
    a, *bs = factors = _factors(all_a, all_b, len(frozen) < len(layers), x.dtype)
    outs, outputs = _empty_outputs(x, *([widths] if len(frozen) == 1 else [[width] for width in widths]))

    rows = _rows(x.detach())
    low = rows.new_empty(len(rows), len(a))  # The scale times A(x), for all the layers.
    sources = origin.sources if origin else (x,)
    if options.dropout:
        sources = torch.native_dropout(rows.expand(len(layers), *rows.shape), options.dropout, True)  # And its mask.
        each_a = a.unflatten(0, (len(layers), -1))
        _by_layer(low, options.rank).baddbmm_(sources[0], each_a.mT, beta=0, alpha=options.scale)
    else:
        low.addmm_(rows, a.T, beta=0, alpha=options.scale)
    # A GPU keeps the factors' copies, which saves launches. A CPU makes them again, which saves memory.
    plan = _Plan(options, origin and origin.function, None if x.is_cpu else factors, all_a, all_b, len(frozen))
    outputs = _Adapted.apply(x, plan, [low, *sources, *frozen], outputs, *all_a, *all_b)

    with torch.no_grad():
        for out, weight, b, part in zip(outs, frozen, bs, low.chunk(len(bs), 1), strict=True):
            out.addmm_(part, b.T, beta=0)
            out.addmm_(rows, _dense(weight, a, b).T)  # Second, or a small product would be rounded away.
        for output, layer in zip(outputs, layers, strict=True):
            if layer.base_layer.bias is not None:
                output.add_(layer.base_layer.bias)
    return outputs


class _Plan(NamedTuple):
    options: _Options
    recompute: Callable[..., Tensor] | None
    factors: list[Tensor] | None
    all_a: list[Tensor]
    all_b: list[Tensor]
    matrices: int
    """The number of frozen matrices: 1 if they are joined."""


class _Adapted(torch.autograd.Function):
    """`saved` has `low`, then the sources of A's input, and then the frozen matrices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: _Plan, saved: list[Tensor], outputs: list[Tensor], *_: Tensor) -> Any:
        ctx.save_for_backward(*saved)
        ctx.plan, ctx.shape = plan, x.shape
        return tuple(outputs)

    @staticmethod
    @_without_autocast
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        (rank, scale, dropout), recompute, factors, all_a, all_b, matrices = ctx.plan
        low, *saved = ctx.saved_tensors
        sources, frozen = saved[:-matrices], saved[-matrices:]
        each_dout, joined = list(map(_rows, douts)), len(frozen) < len(douts)
        a, *bs = factors or _factors(all_a, all_b, joined, low.dtype)
        each_layer = zip(all_b, each_dout, low.split(rank, 1), strict=True)
        all_db = [weight_gradients(ctx, [b], dout, part)[0] for b, dout, part in each_layer]
        by_matrix, dlow = [_join(each_dout)] if joined else each_dout, torch.empty_like(low)
        for dout, b, part in zip(by_matrix, bs, dlow.chunk(len(bs), 1), strict=True):
            part.addmm_(dout, b, beta=0, alpha=scale)

        all_da: Sequence[Tensor]
        if dropout:
            each_layer = zip(all_a, dlow.split(rank, 1), sources[0], strict=True)
            all_da = [weight_gradients(ctx, [each], part, dropped)[0] for each, part, dropped in each_layer]
        else:
            x = recompute(*sources) if recompute else sources[0]
            all_da = weight_gradients(ctx, all_a, dlow, x.reshape(-1, ctx.shape[-1]).to(low.dtype))
            del x
        if not ctx.needs_input_grad[0]:
            return None, None, None, None, *all_da, *all_db

        dx = low.new_empty(len(low), ctx.shape[-1]) if dropout else torch.mm(dlow, a)
        for index, (dout, weight, b) in enumerate(zip(by_matrix, frozen, bs, strict=True)):
            dx.addmm_(dout, _dense(weight, a, b), beta=int(index > 0 or not dropout))
        if dropout:
            for ddropped, mask in zip(_by_layer(dlow, rank) @ a.unflatten(0, (-1, rank)), sources[1], strict=True):
                dx.addcmul_(ddropped, mask, value=1 / (1 - dropout))
        return dx.view(ctx.shape), None, None, None, *all_da, *all_db
