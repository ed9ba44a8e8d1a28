"""A copy of a model for generating: whole on this rank, in evaluation mode, and with its LoRA adapters merged.

The copy has the model's classes and attributes, but none of the hooks and wrappers of FSDP2, ZeRO, activation
checkpointing or torch.compile. So generating needs no communication, and cannot change the model that trains. A weight
that needs no change is not copied: the two models share its memory.

NF4 weights stay packed, and their adapters stay beside them. Only a CPU with memory to spare dequantizes them all at
once, which saves doing so for every token.
"""

import inspect
from collections import OrderedDict
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from libs.generation.layers import Linear
from libs.models.layers import Head
from libs.models.nf4.layers import NF4Linear, NF4Module, unpack_module, unquantized
from libs.models.nf4.packing import dequantize
from libs.parallel.host import host_memory_bytes
from libs.parallel.rounding import round_unbiased
from libs.parallel.shards import is_dtensor, whole

_HOOKS = [name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict)]


@torch.no_grad()
def snapshot(model: Any) -> Any:
    """If `model` is sharded, every rank must call this. It gathers each weight once."""
    with torch.autocast(model.kernels.device.type, enabled=False):
        return _Copier(model).copy(model)


def is_sharded(model: nn.Module) -> bool:
    return any(is_dtensor(parameter) or hasattr(parameter, "ds_id") for parameter in model.parameters())


def weight_bytes(model: Any) -> int:
    """About what all the weights take in the compute type. ZeRO-3 keeps a parameter's size in ds_numel."""
    return sum(getattr(p, "ds_numel", p.numel()) * min(p.itemsize, model.dtype.itemsize) for p in model.parameters())


def spare_bytes(device: torch.device) -> int:
    """A GPU's free memory. Elsewhere it is half of the machine's, so that a resumed run makes the same choices."""
    if device.type != "cuda":
        return host_memory_bytes() // 2
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


class _Copier:
    def __init__(self, model: Any) -> None:
        self._dtype, self._device = model.dtype, model.kernels.device
        # A merged weight is a second copy, unless it had to be gathered anyway.
        self._merges = is_sharded(model) or 2 * weight_bytes(model) <= spare_bytes(self._device)
        # In 16 bits, a merged weight is right only on average, and training would not sample from its own model.
        self._merges &= self._dtype.itemsize >= 4 or not model.training
        with unquantized(model):
            self._dequantizes = self._device.type == "cpu" and 2 * weight_bytes(model) <= spare_bytes(self._device)
        self._copies: dict[int, Any] = {}
        self._names = {module: name for name, module in model.named_modules()}

    def copy(self, value: Any) -> Any:
        """`value`, with each module and parameter in it replaced by its copy."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, nn.Parameter):
            return self._copies.setdefault(id(value), self._gather(value, cast=value.ndim > 2))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, partial):
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return self.copy(value._torchdynamo_orig_callable)
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        if type(value) is dict:
            return {key: self.copy(item) for key, item in value.items()}
        return value

    def _module(self, module: Any) -> nn.Module:
        if (merged := self._linear(module)) is not None:
            return self._copies.setdefault(id(module), merged)
        # `fully_shard` gives a module a new class, which inherits from FSDPModule and from the module's own.
        kind = next(kind for kind in inspect.getmro(type(module)) if not kind.__module__.startswith("torch.distrib"))
        copy: Any = object.__new__(kind)
        self._copies[id(module)] = copy
        if isinstance(module, nn.Embedding) and id(weight := module._parameters.get("weight")) not in self._copies:
            self._copies[id(weight)] = self._gather(weight, cast=True)  # It may be the head's weight too.
        # The order of a module's attributes is the same on every rank, and so is the order of the gathers.
        state = {name: value for name, value in vars(module).items() if name not in _HOOKS}
        state.pop("_output_capturing_hooks_installed", None)  # A vision tower needs those, and then adds them again.
        state["_parameters"] = dict(module._parameters.items())  # ZeRO-3 has a dictionary that gathers when it is read.
        vars(copy).update(self.copy(state), **{name: OrderedDict() for name in _HOOKS}, training=False)
        if isinstance(copy, NF4Module) and self._dequantizes:
            unpack_module(copy, {name: copy.dequantized(name) for name in copy.plain_shapes})
        return copy

    def _linear(self, module: Any) -> nn.Module | None:
        """A plain linear layer, or one with a LoRA adapter, in the compute type."""
        base = module.base_layer if hasattr(module, "lora_A") else module
        if isinstance(base, NF4Linear) and self._dequantizes:
            weight = dequantize(self._gather(base.packed), base.shape, self._dtype)
        elif _is_plain_linear(base):
            parameter = base._parameters["weight"]
            as_it_is = base is module or not self._merges
            tied = as_it_is and id(parameter) in self._copies
            weight = self._copies[id(parameter)] if tied else self._gather(parameter, cast=as_it_is)
            weight = weight if isinstance(base, nn.Linear) else weight.T
        else:
            return None
        factors: list[Tensor] = []
        if base is not module and not module.disable_adapters:
            (name,) = module.active_adapters
            a, b = (self._gather(x[name]._parameters["weight"]).float() for x in (module.lora_A, module.lora_B))
            if self._merges:
                weight = torch.addmm(weight.float(), b, a, alpha=module.scaling[name])
                weight = round_unbiased(f"{self._names[module]}.weight", weight, self._dtype)
            else:
                factors = [(a * module.scaling[name]).to(self._dtype), b.to(self._dtype)]
        bias = base._parameters.get("bias")
        return Linear(weight.to(self._dtype), None if bias is None else self._gather(bias, cast=True), *factors)

    def _gather(self, parameter: Any, cast: bool = False) -> Tensor:
        dtype = self._dtype if cast and parameter.is_floating_point() else parameter.dtype
        if hasattr(parameter, "ds_id"):
            from deepspeed import zero

            with zero.GatheredParameters([parameter]):
                return parameter.detach().to(dtype, copy=True)
        if is_dtensor(parameter):  # Cast first, so that less is sent.
            return whole(parameter.detach().to(self._device, dtype))
        # A subclass, such as a quantized weight, carries more than its values.
        return parameter.detach().to(dtype) if type(parameter) is nn.Parameter else parameter


def _is_plain_linear(module: nn.Module) -> bool:
    forward = type(module).forward
    plain = forward in (nn.Linear.forward, Head.forward) or forward.__qualname__ == "Conv1D.forward"
    weight = module._parameters.get("weight") if plain and "forward" not in vars(module) else None
    return weight is not None and weight.is_floating_point()
