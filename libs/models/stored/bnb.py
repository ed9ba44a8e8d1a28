"""Reading a checkpoint in bitsandbytes' 4-bit format as if it held ordinary floating-point weights.

A quantized weight `W` is stored as its codes, beside `W.absmax` (the scales), `W.quant_map` (the value of each code)
and `W.quant_state.bitsandbytes__nf4` (JSON with its shape). With double quantization, the scales are 8-bit codes too.

Weights are read in fp32, where nothing is rounded. So quantizing one again gives back the stored codes and scales.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.weight_files import WeightFiles

_STATE = ".quant_state.bitsandbytes__"


class FourBitFiles:
    """`transposed` is for models whose layers hold [inputs, outputs], which bitsandbytes stores the other way round."""

    def __init__(self, files: WeightFiles, name: str, transposed: bool) -> None:
        self._files, self._name, self._transposed = files, name, transposed
        self.states: dict[str, dict[str, Any]] = {}
        """By the name of each quantized weight."""
        shapes = {}
        for key in (key for key in files if _STATE in key):
            weight = key.partition(_STATE)[0]
            try:
                state = self.states[weight] = json.loads(files.read(key).numpy().tobytes())
                rows, columns = state["shape"]
                state["dtype"] = getattr(torch, state["dtype"])
                fits = files.shapes[f"{weight}.absmax"] == (math.ceil(rows * columns / state["blocksize"]),)
            except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
                fits = False
            if not (fits and weight in files):
                raise self._damaged(weight)
            shapes[weight] = (columns, rows) if transposed else (rows, columns)
        if not shapes:
            raise UserError(f"{name} has no 4-bit weights, although its config.json says so. Download it again.")
        parts = tuple(f"{weight}." for weight in shapes)
        self.shapes = {key: shapes.get(key, shape) for key, shape in files.shapes.items() if not key.startswith(parts)}

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        if name not in self.states:
            return self._files.read(name, slices)
        try:
            if self._transposed:
                return self._rows(name, slice(None)).T[slices].contiguous()
            return self._rows(name, slices[0] if slices else slice(None))[(slice(None), *slices[1:])]
        except (KeyError, IndexError, RuntimeError, TypeError):
            raise self._damaged(name) from None

    def _rows(self, name: str, wanted: slice) -> Tensor:
        """Only the blocks that overlap these rows are dequantized."""
        state = self.states[name]
        (count, columns), block = state["shape"], state["blocksize"]
        start, stop, step = wanted.indices(count)
        stop = max(start, stop)
        first, last = start * columns // block, math.ceil(stop * columns / block)
        codes = self._files.read(name).flatten().view(torch.uint8)[first * block // 2 : last * block // 2]
        code_values = self._files.read(f"{name}.quant_map").float()
        pairs = torch.cartesian_prod(code_values, code_values)  # [256, 2]: the two numbers in each possible byte.
        values = pairs.index_select(0, codes.int()).flatten()
        values *= self._scales(name)[first:last].repeat_interleave(block)[: len(values)]
        return values[start * columns - first * block : stop * columns - first * block].view(-1, columns)[::step]

    def _scales(self, name: str) -> Tensor:
        scales, state = self._files.read(f"{name}.absmax"), self.states[name]
        if scales.is_floating_point():
            return scales.float()
        outer = self._files.read(f"{name}.nested_absmax").float().repeat_interleave(state["nested_blocksize"])
        values = self._files.read(f"{name}.nested_quant_map").float()[scales.int()]
        return values * outer[: len(scales)] + state["nested_offset"]

    def _damaged(self, weight: str) -> UserError:
        return UserError(f"{self._name}: the 4-bit weight {weight} is incomplete or damaged. Download it again.")
