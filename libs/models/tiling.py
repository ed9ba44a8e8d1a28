"""Running the parts of a block that treat each token alone, such as the MLP, on a few thousand tokens at a time.

An MLP's inner activations are several times as wide as its input. Here they exist for only one *tile* of the row at a
time. The forward pass keeps just the input, and the backward pass computes each tile again. Under activation
checkpointing, that takes the place of the block's own recomputation of its MLP, so it adds no matmuls there.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

from libs.models.causal_lm import CausalLM
from libs.models.moe.experts import Experts

GPU_TILE, CPU_TILE = 4096, 1024


def tile_token_wise_modules(model: CausalLM) -> list[nn.Module]:
    """Make the norms, MLPs and experts of `model` run in tiles, and return the modules that may now do so.

    The probe has found that tokens meet only through the `row`, so a module that is called without it treats each token
    alone. Nothing like that is known on the stock path, where no module is changed.
    """
    if model.path == "stock":
        return []
    routers = {model.get_submodule(layer.router) for layer in model.mixture.layers.values() if layer.router}
    experts = {model.get_submodule(layer.experts) for layer in model.mixture.layers.values()}

    def parts(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if child in routers or child in model.mixers or next(child.parameters(), None) is None:
                continue
            if isinstance(child, nn.ModuleList) or routers.intersection(child.modules()):
                yield from parts(child)  # The balance loss needs a router's scores for the whole row.
            elif child in experts or not hasattr(child, "in_features"):  # One linear layer has nothing inside to save.
                yield child

    last_norms = [child for child in model.body.children() if [p.ndim for p in child.parameters()] in ([1], [1, 1])]
    modules = list(dict.fromkeys([*(part for block in model.blocks for part in parts(block)), *last_norms]))
    for module in modules:
        # Ranks exchange tokens once for each layer, so expert parallelism tiles only a rank's own work.
        name = "_run_held" if isinstance(module, Experts) and module.slots is not None else "forward"
        setattr(module, name, partial(_forward, module, vars(module).get(name) or partial(_method, module, name)))
    return modules


def _method(module: nn.Module, name: str, *inputs: Any, **kwargs: Any) -> Any:
    """Looked up in each call, because a module in NF4 gets another class when its weights are dequantized."""
    return getattr(type(module), name)(module, *inputs, **kwargs)


def _forward(module: nn.Module, function: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
    """Tiles a call whose arguments are all [tokens, n] or [1, tokens, n], and passes any other call on."""
    if kwargs or not inputs or not all(isinstance(x, Tensor) and x.shape[:-2] in ((), (1,)) for x in inputs):
        return function(*inputs, **kwargs)
    tile = CPU_TILE if inputs[0].is_cpu else GPU_TILE
    # In training, even a short row is one tile. ZeRO needs every rank's gradients to arrive in the same order.
    fewest = 1 if torch.is_grad_enabled() else tile + 1
    if any(x.ndim < 2 or x.shape[-2] != inputs[0].shape[-2] for x in inputs) or inputs[0].shape[-2] < fewest:
        return function(*inputs)
    return _in_tiles(module, function, tile, inputs)


@torch._disable_dynamo
def _in_tiles(module: nn.Module, function: Callable[..., Any], tile: int, inputs: Sequence[Tensor]) -> Any:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    saved = None
    if trained or any(x.requires_grad for x in inputs):
        saved = _Saved.apply(torch.empty(0, requires_grad=True), *(x.detach() for x in inputs))
    return _Tiled.apply(saved, function, tile, trained, *inputs, *trained)


class _Saved(torch.autograd.Function):
    """Saves `_Tiled`'s inputs before that runs, where `_Tiled` itself could save them only afterwards.

    Activation checkpointing stops recomputing a block at the last tensor that the block saves. So it stops here.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    """The trained parameters are inputs too. So each gets one gradient for the whole row, as DDP and FSDP2 expect."""

    @staticmethod
    def forward(
        ctx: Any, saved: Tensor | None, function: Callable[..., Any], tile: int, trained: list[Tensor], *tensors: Tensor
    ) -> Any:
        inputs = tensors[: len(tensors) - len(trained)]
        device, tokens = inputs[0].device.type, inputs[0].shape[-2]
        ctx.saved, ctx.function, ctx.trained = None if saved is None else saved.grad_fn, function, trained
        ctx.tiles = [slice(start, start + tile) for start in range(0, tokens, tile)]
        ctx.random_state = torch.get_rng_state(), *get_device_states(*inputs)
        # Autocast's cache would hand a weight that was cast here, without a gradient, to a later call that needs one.
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.autocast = partial(torch.autocast, device, dtype, enabled, cache_enabled=False)
        ctx.set_materialize_grads(False)
        outputs: list[Tensor] = []
        for rows in ctx.tiles:
            with ctx.autocast():
                result = function(*(x[..., rows, :] for x in inputs))
            pieces = _as_tuple(result)
            outputs = outputs or [piece.new_empty(*piece.shape[:-2], tokens, piece.shape[-1]) for piece in pieces]
            for output, piece in zip(outputs, pieces, strict=True):
                output[..., rows, :] = piece
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved.saved_tensors
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[4 + index]]
        dinputs = {index: torch.zeros_like(inputs[index]) for index in wanted}
        sums: list[Tensor | None] = [None] * len(ctx.trained)
        host_state, devices, device_states = ctx.random_state
        with torch.random.fork_rng(devices):  # Dropout must drop what it dropped in forward.
            torch.set_rng_state(host_state)
            set_device_states(devices, device_states, device_type=inputs[0].device.type)
            for rows in ctx.tiles:
                leaves = [x[..., rows, :].detach().requires_grad_(at in wanted) for at, x in enumerate(inputs)]
                with torch.enable_grad(), ctx.autocast():
                    pieces = _as_tuple(ctx.function(*leaves))
                used = [(y, dy) for y, dy in zip(pieces, doutputs, strict=True) if dy is not None and y.requires_grad]
                if not used:
                    continue
                gradients = torch.autograd.grad(
                    [y for y, _ in used],
                    [*(leaves[index] for index in wanted), *ctx.trained],
                    [dy[..., rows, :] for _, dy in used],
                    allow_unused=True,
                )
                for index, gradient in zip(wanted, gradients, strict=False):
                    dinputs[index][..., rows, :] = 0 if gradient is None else gradient
                sums = list(map(_accumulate, sums, gradients[len(wanted) :]))
        return None, None, None, None, *map(dinputs.get, range(len(inputs))), *sums


def _accumulate(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """The sum is in fp32 or wider, even where FSDP2 gives the weights in 16 bits."""
    if gradient is None:
        return total
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return gradient.to(wide, copy=True) if total is None else total.add_(gradient)


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
