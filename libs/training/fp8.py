"""--fp8: the linear layers inside the blocks multiply in 8-bit floating point, through torchao.

Each matmul of the forward and the backward pass scales its two inputs, rounds them to FP8, and accumulates in fp32.
The weights, their gradients and everything that ranks exchange keep their types, so checkpoints and exports do too.
"""

import importlib.util
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from libs.errors import UserError

logger = logging.getLogger(__name__)

_ALIGNMENT = 16


def require_fp8(device: torch.device) -> None:
    """Raise a `UserError` unless `device` has FP8 matmuls, or is a CPU, on which torchao emulates them."""
    if importlib.util.find_spec("torchao") is None:
        raise UserError("--fp8 needs torchao. Install it with: pip install torchao")
    if device.type == "cpu":
        return
    oldest = (9, 4) if torch.version.hip else (8, 9)
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < oldest:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        raise UserError(f"--fp8: {name} has no FP8 matmuls. They need an RTX 4090, L4, H100, MI300 or later.")


def use_fp8(blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Make the linear layers of `blocks` multiply in FP8, in place. No parameter is replaced or renamed.

    Call it after tensor parallelism has split the layers, and before compiling the blocks or sharding them with FSDP2.
    """
    require_fp8(device)
    if device.type == "cpu":
        logger.info("--fp8 is emulated on a CPU. It rounds as a GPU would, and is slower than without the flag.")
    linear = _fp8_linear(emulate=device.type == "cpu")
    for block in blocks:
        for name, module in block.named_modules():
            if not (isinstance(module, nn.Linear) or hasattr(module, "linear_function")):
                continue
            layer: Any = module
            shape = list((module.weight if isinstance(module, nn.Linear) else layer.local_part(layer.weight)).shape)
            if any(size % _ALIGNMENT for size in shape):
                raise UserError(
                    f"--fp8 needs each side of a matrix to be a multiple of {_ALIGNMENT}, and this rank's part of "
                    f"{name} is {shape}. Change the model's sizes, or leave out --fp8."
                )
            if isinstance(module, nn.Linear):
                layer.forward = partial(_forward, linear, module)
            else:
                layer.linear_function = linear


def _forward(linear: Callable[..., Tensor], layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _fp8_linear(emulate: bool) -> Callable[..., Tensor]:
    """A replacement for `F.linear`. torchao's own layer cannot stand in for one that computes on a DTensor's slice."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as matmul

    # A scale comes from the largest value in a micro-batch or a shard. If it is a power of two, it changes only the
    # exponents, so nearly every value is rounded in the same way for any micro-batch size and any layout.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True, round_scales_to_power_of_2=True)
    options = convert_to_float8_training(
        nn.Linear(_ALIGNMENT, _ALIGNMENT, device="meta"), config=config
    ).linear_mm_config

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        with torch.autocast(x.device.type, enabled=False):
            # FSDP2 hands over weights in the compute type. Without this cast, other layouts would round differently.
            out = matmul.apply(x, weight.to(x.dtype).t(), options, config)
        return out if bias is None else out + bias.to(out.dtype)

    return linear
