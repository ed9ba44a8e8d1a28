"""AdamW with both moments in 8 bits, built from torchao's update and its quantization.

torchao's own optimizer cuts each rank's shard into blocks, so its result depends on the number of ranks, and another
number of ranks cannot read its state. Here a block is up to 256 elements of one row. The state is plain tensors,
sharded by rows as the parameter is: a byte for each element, and a scale for each block. Where 256 divides the length
of a row, the blocks are the same as torchao's on one process.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from libs.errors import UserError
from libs.parallel.shards import is_dtensor, local

SCALES = "_scales"
"""Follows a moment's key in the state, as the key of that moment's scales."""

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BLOCK = 256
_SMALLEST = 4096  # As in torchao and bitsandbytes, smaller parameters keep their moments in fp32.
# A parameter is updated in pieces of this many elements, since each step of the update makes an fp32 copy.
_AT_A_TIME = {"cpu": 2**17, "cuda": 2**24}


class AdamW8bit(Optimizer):
    """The update is compiled on a GPU, and with `compile` on a CPU too."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, compile: bool = False) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._compile = compile

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step(parameter, group)

    def _step(self, parameter: Any, group: dict[str, Any]) -> None:
        from torchao.optim.adam import single_param_adam

        state = self.state[parameter]
        if not state:
            state |= _initial_state(parameter)
        state["step"] += 1
        weight, gradient, moments = local(parameter), local(parameter.grad), [local(state[key]) for key in _MOMENTS]
        # The rate and the step are tensors, so that new values need no new compilation.
        rate = torch.tensor(group["lr"], dtype=torch.float32, device="cpu")
        options = (None, rate, *group["betas"], group["weight_decay"], group["eps"], True, False)
        if moments[0].is_floating_point():
            single_param_adam(weight, gradient, state["step"], *moments, *options)
        elif weight.numel():
            update: Callable[..., None] = _compiled_update() if self._compile or weight.is_cuda else _update
            tensors = [weight, gradient.contiguous(), *moments, *(local(state[key + SCALES]) for key in _MOMENTS)]
            rows = max(1, _AT_A_TIME.get(weight.device.type, _AT_A_TIME["cuda"]) // weight.shape[-1])
            for piece in zip(*(tensor.view(-1, tensor.shape[-1]).split(rows) for tensor in tensors), strict=True):
                with _in_blocks(*(tensor.detach() for tensor in piece)) as blocks:
                    update(*blocks, *_code_values(weight.device), state["step"], options)


def zero_scales(parameter: Any) -> Tensor:
    """[..., blocks in a row] The scales of one of the moments of `parameter`, sharded as it is."""
    blocks, held = math.ceil(parameter.shape[-1] / _BLOCK), local(parameter)
    scales = held.new_zeros(*held.shape[:-1], blocks, dtype=torch.float32)
    if not is_dtensor(parameter):
        return scales
    if any(placement.is_shard(parameter.ndim - 1) for placement in parameter.placements):
        raise UserError("--optimizer adamw_8bit needs whole rows, and this layout splits them. Use adamw.")
    from torch.distributed.tensor import DTensor

    like = torch.empty(*parameter.shape[:-1], blocks, device="meta")
    layout = {"shape": like.shape, "stride": like.stride()}
    # from_local moves a tensor to the mesh's device, and an offloaded parameter's state belongs on the host.
    return DTensor.from_local(scales, parameter.device_mesh, parameter.placements, **layout).to(held.device)  # type: ignore[arg-type]


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
    if parameter.ndim < 2 or parameter.numel() < _SMALLEST:
        return state | {key: torch.zeros_like(parameter) for key in _MOMENTS}
    state |= {key: torch.zeros_like(parameter, dtype=torch.uint8) for key in _MOMENTS}
    return state | {key + SCALES: zero_scales(parameter) for key in _MOMENTS}


@cache
def _code_values(device: torch.device) -> tuple[Tensor, ...]:
    """What each of the 256 codes stands for: in the first moment, and in the second, which is never negative."""
    from torchao.optim.quant_utils import create_dynamic_map

    return tuple(torch.tensor(create_dynamic_map(signed), device=device) for signed in (True, False))


@contextmanager
def _in_blocks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Takes `_update`'s first six tensors by rows, and gives them by blocks, with a row's last block filled with zeros.

    This stays outside the compiled update: Inductor's CPU code gets the last block of a padded row wrong.
    """
    matrices, scales = tensors[:4], tensors[4:]
    columns, blocks = matrices[0].shape[1], scales[0].shape[1]
    block = math.ceil(columns / blocks)
    filled = matrices
    if padding := blocks * block - columns:
        zero_codes = [int(values.abs().argmin()) for values in _code_values(torch.device("cpu"))]
        filled = tuple(F.pad(x, (0, padding), value=z) for x, z in zip(matrices, (0, 0, *zero_codes), strict=True))
    yield [*(matrix.view(-1, block) for matrix in filled), *(each.view(-1, 1) for each in scales)]
    if padding:
        for matrix, updated in zip(matrices, filled, strict=True):
            matrix.copy_(updated[:, :columns])


def _update(
    weight: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    first_scales: Tensor,
    second_scales: Tensor,
    first_values: Tensor,
    second_values: Tensor,
    step: Tensor,
    options: Sequence[Any],
) -> None:
    """weight, gradient, and the moments' codes: [blocks, elements in a block]; scales: [blocks, 1]"""
    from torchao.optim.adam import single_param_adam
    from torchao.optim.quant_utils import scale_tensor

    stored = ((first, first_scales, first_values), (second, second_scales, second_values))
    moments = [values[codes.int()] * scales for codes, scales, values in stored]
    single_param_adam(weight, gradient, step, *moments, *options)
    for moment, (codes, scales, values) in zip(moments, stored, strict=True):
        scaled, new_scales = scale_tensor(moment, moment.shape[1])
        codes.copy_(_nearest_codes(scaled, values))
        scales.copy_(new_scales[:, None])


def _nearest_codes(scaled: Tensor, values: Tensor) -> Tensor:
    from torchao.optim.quant_utils import quantize_8bit_with_qmap

    if torch.compiler.is_compiling():
        return quantize_8bit_with_qmap(scaled, values)
    # torchao's search is forty small operations, which only a compiler makes fast. This finds the same codes.
    exact = (values[:-1].double() + values[1:].double()) / 2
    bounds = exact.float()
    bounds = bounds.where(bounds >= exact, bounds.nextafter(values[1:]))
    return torch.bucketize(scaled, bounds, out_int32=True, right=True)


@cache
def _compiled_update() -> Callable[..., None]:
    compiled = torch.compile(_update, dynamic=False, fullgraph=True)

    def update(*args: Any) -> None:
        with torch._dynamo.utils.disable_cache_limit():  # There is one graph for each shape of a piece.
            compiled(*args)

    return update
