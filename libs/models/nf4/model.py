"""Choosing the weights of a model to pack in NF4, and quantizing each one as it is read."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from libs.models.moe.experts import Experts
from libs.models.nf4.layers import NF4Linear, NF4Module, pack_module
from libs.models.nf4.packing import dequantize, quantize
from libs.models.pretrained import Pretrained
from libs.models.stored.multimodal import TOWER

Read = Callable[[str, tuple[slice, ...]], Tensor]


def quantizable(model: Any) -> list[str]:
    """The weights that transformers quantizes with bitsandbytes, and also the stacks of routed experts.

    Those are the linear layers, but for the head, the tower, tied weights, and what the model's class keeps in fp32.
    """
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = [model.head_name, *(model.stock._keep_in_fp32_modules or ())]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    names = []
    for path, module in model.named_modules():
        if isinstance(module, Experts):
            names += [f"{path}.{name}" for name in module.layout.names]
        elif path.startswith(TOWER):
            continue
        elif type(module) in (nn.Linear, Conv1D) and ".lora_" not in path and uses[module.weight] == 1:
            names += [f"{path}.weight"] * should_convert_module(path.replace(".base_layer", ""), skipped)
    return names


def quantize_frozen(model: Any, read: Read, names: list[str] | None = None) -> Read:
    """Pack the weights `names` of a `CausalLM` on the meta device. Call it after `add_lora`, and before sharding.

    `read` is the model's `weight_reader`. The result takes its place, and quantizes one matrix at a time.
    """
    by_module: dict[str, list[str]] = {}
    for path, _, name in (each.rpartition(".") for each in (quantizable(model) if names is None else names)):
        by_module.setdefault(path, []).append(name)
    sources = {}
    for path, own in by_module.items():
        pack_module(module := model.get_submodule(path), own, model.dtype)
        transposed = isinstance(module, NF4Linear) and module.is_transposed
        for name in own:
            sources[f"{path}.{NF4Module.packed_name(name)}"] = f"{path}.{name}", module.plain_shapes[name], transposed
    device = model.kernels.device

    def read_packed(name: str, slices: tuple[slice, ...]) -> Tensor:
        if name not in sources:
            return read(name, slices)
        source, shape, transposed = sources[name]
        if len(shape) == 2:  # A rank quantizes the whole matrix, so no block depends on how the ranks divide it.
            weight = read(source, ())
            return quantize(weight.T if transposed else weight, device)[slices]
        experts = range(shape[0])[slices[0] if slices else slice(None)]
        stack = torch.cat([quantize(read(source, (slice(expert, expert + 1),)), device) for expert in experts])
        return stack[(slice(None), *slices[1:])]

    return read_packed


def rounded_to_nf4(model: nn.Module, base: Pretrained, names: list[str]) -> dict[str, Callable[[], Tensor]]:
    """For the weights `names` of `unquantized(model)`: functions that give their dequantized values, in fp32.

    The keys are the weights' names in the model without LoRA.
    """

    def read(name: str) -> Tensor:
        weight = base.read_parameter(name.replace(".base_layer", ""))
        transposed = not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear | Experts)
        weight = weight.T if transposed else weight
        weight = dequantize(quantize(weight), weight.shape, torch.float32)
        return weight.T if transposed else weight

    return {name.replace(".base_layer", ""): partial(read, name) for name in names}
