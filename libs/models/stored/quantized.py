"""Reading an FP8 or MXFP4 checkpoint as if it held ordinary floating-point weights.

Each read dequantizes only the slice that was asked for. The scales do not appear as tensors of their own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.weight_files import WeightFiles

FORMATS = {"fp8": "FP8", "mxfp4": "MXFP4", "bitsandbytes": "4-bit"}
"""The formats that can be read, by their `quant_method` in config.json."""

_FP8_SCALES = ("_scale_inv", "_scale")  # Despite its name, the first is also multiplied with the weight.
_ACTIVATION_SCALES = ("activation_scale", "input_scale")  # These are for FP8 matmuls, and change no weight.
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_BLOCK = 32


def take_quantization(config: Any) -> dict[str, Any] | None:
    """Remove `quantization_config` from a transformers config, and return it. The model is then built unquantized."""
    found = [vars(section).pop("quantization_config", None) for section in (config, config.get_text_config(True))]
    settings = found[0] or found[1] or None
    return settings if settings is None or isinstance(settings, dict) else {"quant_method": settings}


def require_known_format(name: str, quantization: dict[str, Any] | None) -> None:
    method = str(quantization.get("quant_method", "an unnamed method")) if quantization else None
    if quantization and method == "bitsandbytes" and not quantization.get("load_in_4bit"):
        method = "bitsandbytes' 8-bit format"
    if method and method not in FORMATS:
        raise UserError(
            f"{name} is quantized with {method}, which Ladle cannot read. It reads fp8, mxfp4 and bitsandbytes' "
            "4-bit format. Use the model's unquantized version."
        )


class DequantizedFiles:
    """The tensors of `files`, with each quantized weight converted to `dtype`. `name` is the model's, for messages."""

    def __init__(self, files: WeightFiles, quantization: dict[str, Any], dtype: torch.dtype, name: str) -> None:
        self._files, self._dtype, self._name = files, dtype, name
        self._block = quantization.get("weight_block_size", (128, 128)) or ()
        self._fp8: dict[str, str] = {}
        self._fp4: set[str] = set()
        self.shapes = {key: shape for key, shape in files.shapes.items() if not key.endswith(_ACTIVATION_SCALES)}
        for key in files:
            if key.endswith("_blocks") and quantization["quant_method"] == "mxfp4":
                self._add_fp4(key.removesuffix("_blocks"))
            elif scale := next((key + ending for ending in _FP8_SCALES if key + ending in files), None):
                self._fp8[key] = scale
                del self.shapes[scale]

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        if name in self._fp4:
            return self._read_fp4(name, *slices)
        value = self._files.read(name, slices)
        is_fp8 = value.is_floating_point() and value.element_size() == 1
        if is_fp8 and name not in self._fp8:
            raise self._unreadable(f"{name} is FP8, but has no scale")
        if name not in self._fp8:
            return value
        if not is_fp8:
            raise self._unreadable(f"{name} has a scale, but its type is {value.dtype} and not FP8")
        return value.float().mul_(self._fp8_scales(name, slices)).to(self._dtype)

    def _fp8_scales(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        """The scale of each element in `slices`. A scale covers a whole tensor, an expert, a row or a block."""
        scales, shape = self._files.read(self._fp8[name]), self.shapes[name]
        scales = _power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))
        blocks = [1] * (len(shape) - len(self._block)) + list(self._block)
        for dim, (size, count, block) in enumerate(zip(shape, scales.shape, blocks, strict=False)):
            if count == 1:
                continue
            if count not in (size, math.ceil(size / block)):  # The last block may be smaller than the others.
                raise self._unreadable(f"the scales of {name} do not fit the weight_block_size in its config.json")
            positions = torch.arange(size)[slices[dim] if dim < len(slices) else slice(None)]
            scales = scales.index_select(dim, positions if count == size else positions // block)
        return scales

    def _add_fp4(self, name: str) -> None:
        blocks, scales = self.shapes.pop(f"{name}_blocks"), self.shapes.pop(f"{name}_scales", None)
        if len(blocks) != 4 or blocks != (*(scales or ()), _FP4_BLOCK // 2):
            raise self._unreadable(f"{name}_scales is missing, or does not fit {name}_blocks")
        experts, outputs, groups, _ = blocks
        self.shapes[name] = (experts, groups * _FP4_BLOCK, outputs)
        self._fp4.add(name)

    def _read_fp4(
        self, name: str, experts: slice = slice(None), inputs: slice = slice(None), outputs: slice = slice(None)
    ) -> Tensor:
        """Each byte holds two 4-bit numbers, the low bits first. Each 32 inputs of an output share a scale."""
        blocks = self._files.read(f"{name}_blocks", (experts, outputs))  # [experts, outputs, groups, 16]
        scales = self._files.read(f"{name}_scales", (experts, outputs))  # [experts, outputs, groups]
        values = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)])
        pairs = torch.cartesian_prod(values, values).flip(1)  # [256, 2]: the two numbers in each possible byte.
        width = len(range(self.shapes[name][1])[inputs])
        result = torch.empty(len(blocks), width, blocks.shape[1], dtype=self._dtype)
        for expert, (block, scale) in enumerate(zip(blocks, scales, strict=True)):
            matrix = pairs[block.int()].flatten(2).mul_(_power_of_two(scale)[..., None]).flatten(1)
            result[expert] = matrix.T[inputs]
        return result

    def _unreadable(self, fault: str) -> UserError:
        return UserError(f"{self._name} cannot be dequantized: {fault}. Use the model's unquantized version.")


def _power_of_two(exponents: Tensor) -> Tensor:
    """A scale that is stored as one byte, which is its exponent plus 127."""
    return (exponents.float() - 127).exp2()
