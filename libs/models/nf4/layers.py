"""Layers whose frozen weights are packed in NF4. They dequantize a weight when they use it, and again in backward.

A module is converted in place, by changing its class. So its hooks, and the LoRA wrapper around it, stay as they are.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from libs.models.moe.experts import NO_FACTORS, Experts, Factors
from libs.models.moe.grouped import projections_of, run_experts
from libs.models.nf4.packing import dequantize, matmul, packed_shape


class NF4Module(nn.Module):
    plain_class: type[nn.Module]
    plain_shapes: dict[str, torch.Size]
    """The shapes of the packed weights, by their names in `plain_class`."""
    dtype: torch.dtype
    """The compute type."""

    @staticmethod
    def packed_name(name: str) -> str:
        return "packed" if name == "weight" else f"packed_{name}"

    def dequantized(self, name: str) -> Tensor:
        """The weight `name` as `plain_class` has it."""
        return dequantize(getattr(self, self.packed_name(name)), self.plain_shapes[name], self.dtype)


class NF4Linear(NF4Module):
    """What becomes of an nn.Linear, or of transformers' Conv1D, which stores its weight transposed."""

    packed: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def is_transposed(self) -> bool:
        return self.plain_class is not nn.Linear

    @property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight."""
        return self.dequantized("weight")

    def dequantized(self, name: str) -> Tensor:
        weight = dequantize(self.packed, self.shape, self.dtype)
        return weight.T if self.is_transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        out = _Linear.apply(x.to(self.dtype), self.packed, self.shape)
        return out if self.bias is None else out + self.bias.to(out.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.shape = shape
        ctx.save_for_backward(packed)
        return matmul(x, packed, shape, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return matmul(grad, ctx.saved_tensors[0], ctx.shape, False), None, None


class NF4Experts(NF4Module, Experts):
    """A layer's experts are dequantized together, and freed when the layer is done."""

    @torch._disable_dynamo
    def forward(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor, factors: Factors = NO_FACTORS) -> Tensor:
        if expert_ids.numel() < self.count and not torch.is_grad_enabled():
            return self._with_routed_only(hidden, expert_ids, routing, factors)
        stacks = {name: self.dequantized(name) for name in self.plain_shapes}
        projections = projections_of((self._parameters | stacks).__getitem__, self.layout, factors)  # type: ignore[arg-type]
        with self._saving_packed(stacks) if torch.is_grad_enabled() else nullcontext():
            out = run_experts(self.kernels, self.layout, hidden.to(self.dtype), expert_ids, routing, projections)
        return out.to(hidden.dtype)

    def _with_routed_only(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor, factors: Factors) -> Tensor:
        """For a few rows. Each choice gets a copy of its expert, because to find the distinct ones would wait."""
        chosen = expert_ids.flatten()

        def routed(name: str) -> Tensor:
            if name not in self.plain_shapes:
                return getattr(self, name)[chosen]
            packed = getattr(self, self.packed_name(name))[chosen]
            return dequantize(packed, (len(chosen), *self.plain_shapes[name][1:]), self.dtype)

        projections = projections_of(routed, self.layout, {n: (a[chosen], b[chosen]) for n, (a, b) in factors.items()})
        copies = torch.arange(len(chosen), device=chosen.device).view_as(expert_ids)
        out = run_experts(self.kernels, self.layout, hidden.to(self.dtype), copies, routing, projections)
        return out.to(hidden.dtype)

    def _saving_packed(self, stacks: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Where autograd would save one of `stacks` for backward, it saves how to dequantize that stack again."""
        names = {stack.data_ptr(): name for name, stack in stacks.items()}
        # Only the innermost hooks apply, so other tensors are handed on to those of activation checkpointing.
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True) or (Tensor.detach, Tensor.detach)

        def save(tensor: Tensor) -> Callable[[], Tensor]:
            if tensor.numel() and (name := names.get(tensor.data_ptr())):
                layout = tensor.shape, tensor.stride()
                return lambda: self.dequantized(name).as_strided(*layout)
            saved = pack(tensor)
            return lambda: unpack(saved)

        return torch.autograd.graph.saved_tensors_hooks(save, lambda load: load())


def pack_module(module: Any, names: list[str], dtype: torch.dtype) -> None:
    """Turn `module`, which is on the meta device, into an `NF4Module` in which the weights `names` are packed."""
    module.plain_class, module.plain_shapes, module.dtype = type(module), {}, dtype
    for name in names:
        shape = module.plain_shapes[name] = module._parameters.pop(name).shape
        packed = torch.empty(packed_shape(shape), dtype=torch.uint8, device="meta")
        module.register_parameter(NF4Module.packed_name(name), nn.Parameter(packed, requires_grad=False))
    module.__class__ = NF4Experts if isinstance(module, Experts) else NF4Linear
    if isinstance(module, NF4Linear):
        module.out_features, module.in_features = shape[::-1] if module.is_transposed else shape


def unpack_module(module: Any, weights: Mapping[str, Tensor]) -> None:
    """The reverse of `pack_module`. `weights` has the value of each weight that was packed."""
    packed = set(map(NF4Module.packed_name, weights))
    module._parameters = {**weights, **{name: p for name, p in module._parameters.items() if name not in packed}}
    module.__class__ = module.plain_class


@contextmanager
def unquantized(model: nn.Module) -> Iterator[list[str]]:
    """Inside this block, `model` has ordinary layers, whose weights are on the meta device. Gives those weights' names.

    This is for code that needs a model's names and shapes, or that runs it on weights of its own.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, NF4Module)}
    before = [(layer, type(layer), layer._parameters) for layer in layers.values()]
    names = [f"{path}.{name}" for path, layer in layers.items() for name in layer.plain_shapes]
    try:
        for layer in layers.values():
            empty = {n: torch.empty(shape, dtype=layer.dtype, device="meta") for n, shape in layer.plain_shapes.items()}
            unpack_module(layer, {name: nn.Parameter(value, requires_grad=False) for name, value in empty.items()})
        yield names
    finally:
        for layer, kind, parameters in before:
            layer.__class__, layer._parameters = kind, parameters
