"""Choosing the weights of a model to pack in NF4, and quantizing each one as it is read."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from libs.models.moe.experts import Experts
from libs.models.nf4.imports import require_bitsandbytes
from libs.models.nf4.layers import NF4Linear, NF4Module, pack_module
from libs.models.nf4.packing import dequantize, quantize
from libs.models.pretrained import Pretrained
from libs.models.stored.multimodal import TOWER
from libs.models.weight_files import WeightReader

logger = logging.getLogger(__name__)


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


def quantize_frozen(model: Any, read: WeightReader, base: Pretrained | None = None) -> WeightReader:
    """Pack the `quantizable` weights of a `CausalLM` on the meta device. Call it after `add_lora`, and before sharding.

    `read` is the model's `weight_reader`. The result takes its place, and quantizes one matrix at a time.
    """
    require_bitsandbytes()
    names = quantizable(model)
    if base and base.is_nf4 and base.shapes:  # Its authors may have left the most sensitive layers unquantized.
        names = [name for name in names if base.is_four_bit(name.replace(".base_layer", ""))]
    packed = sum(model.get_parameter(name).numel() for name in names)
    total = sum(map(Tensor.numel, model.parameters()))
    logger.info("%s of the model's %s weights are kept in NF4.", f"{packed:,}", f"{total:,}")

    by_module: dict[str, list[str]] = {}
    for path, _, name in (each.rpartition(".") for each in names):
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


def rounded_to_nf4(model: nn.Module, base: Pretrained, name: str) -> Tensor:
    """The value that the packed weight `name` of `unquantized(model)` has in training, in fp32."""
    weight = base.read_parameter(name.replace(".base_layer", ""))
    transposed = not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear | Experts)
    weight = weight.T if transposed else weight
    weight = dequantize(quantize(weight), weight.shape, torch.float32)
    return weight.T if transposed else weight
