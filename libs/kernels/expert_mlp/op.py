"""The SwiGLU experts of an MoE layer, of which all, some or none are trained.

    hidden [tokens, width]    expert_ids, routing [tokens, top_k]
    gate_up [stacked, 2 * inner, width]    down [stacked, width, inner]
    *trained: gate [inner, width], up [inner, width] and down [width, inner], one expert after another

The stacks get a gradient if they require one. To train only some experts, freeze the stacks and pass those experts as
separate matrices, so that each can be its own fp32 parameter. Expert ids number the stacked experts first, then the
separate ones. Below, a "row" is one pair of a token and an expert that it chose.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.expert_mlp import loops
from libs.kernels.expert_mlp.layer import Layer, empty_stacks
from libs.kernels.op import Op, Random, accumulation_dtype, custom_op


def reference(
    hidden: Tensor, expert_ids: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor, *trained: Tensor
) -> Tensor:
    """Runs every expert on every token, with a weight of zero where the token did not choose the expert."""
    experts = [(*both.chunk(2), last) for both, last in zip(gate_up, down, strict=True)]
    experts += zip(trained[0::3], trained[1::3], trained[2::3], strict=True)
    out = torch.zeros_like(hidden)
    for expert, matrices in enumerate(experts):
        gate, up, last = (matrix.to(hidden.dtype) for matrix in matrices)
        weight = (routing * (expert_ids == expert)).sum(1, keepdim=True)
        out = out + weight * ((F.silu(hidden @ gate.T) * (hidden @ up.T)) @ last.T)
    return out


def example(
    random: Random, dtype: torch.dtype, routing_dtype: torch.dtype, width: int, inner: int, top_k: int
) -> tuple[Any, ...]:
    def matrix(*shape: int, dtype: torch.dtype) -> Tensor:
        return random(*shape, dtype=dtype).detach() * shape[-1] ** -0.5

    tokens, shapes = 19, [(inner, width), (inner, width), (width, inner)]
    return (
        random(tokens, width, dtype=dtype),
        (random(tokens, top_k, dtype=torch.float32) > 0).long(),
        random(tokens, top_k, dtype=routing_dtype),
        matrix(1, 2 * inner, width, dtype=dtype),
        matrix(1, width, inner, dtype=dtype),
        *(matrix(*shape, dtype=torch.float32).requires_grad_() for shape in shapes),
    )


def _apply(use_triton: bool, *tensors: Tensor) -> Tensor:
    hidden, expert_ids, routing, gate_up, down, *trained = tensors
    if trained and (gate_up.requires_grad or down.requires_grad):  # Every expert trains, so one stack can hold them.
        gate_up = torch.cat([gate_up, torch.cat([torch.stack(trained[0::3]), torch.stack(trained[1::3])], 1)])
        down, trained = torch.cat([down, torch.stack(trained[2::3])]), []
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _ExpertMLP.apply(use_triton, keep, expert_ids, hidden, routing, gate_up, down, *trained)


OP = Op("expert_mlp", reference, partial(_apply, False), partial(_apply, True), example)


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use_triton: bool, keep: bool, expert_ids: Tensor, *tensors: Tensor) -> Tensor:
        hidden, routing, gate_up, down, *trained = tensors
        order, offsets, out, projected, *stacks = _forward(expert_ids, list(tensors), keep, use_triton)
        ctx.use_triton, ctx.inputs = use_triton, hidden.requires_grad or routing.requires_grad
        ctx.stacks_train = gate_up.requires_grad or down.requires_grad
        ctx.frozen = 0 if ctx.stacks_train else down.shape[0]
        # Backward casts fp32 stacks again. Saving the cast would keep a second copy of most of the model in memory.
        matrices = stacks if use_triton else trained
        ctx.save_for_backward(projected, order, offsets, hidden, routing, gate_up, down, *matrices)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _backward(grad, list(ctx.saved_tensors), ctx.inputs, ctx.frozen, ctx.use_triton)
        grad_hidden, grad_routing, grad_gate_up, grad_down = gradients
        if not ctx.inputs:
            grad_hidden = grad_routing = None
        if ctx.stacks_train:
            return None, None, None, grad_hidden, grad_routing, grad_gate_up, grad_down
        pairs = zip(grad_gate_up.unbind(), grad_down.unbind(), strict=True)
        grad_trained = [matrix for both, last in pairs for matrix in (*both.chunk(2), last)]
        return None, None, None, grad_hidden, grad_routing, None, None, *grad_trained


def _forward_shapes(expert_ids: Tensor, tensors: list[Tensor], keep: bool, use_triton: bool) -> list[Tensor]:
    hidden, routing, gate_up, down, *trained = tensors
    return [
        hidden.new_empty(routing.numel(), dtype=torch.int64),
        hidden.new_empty(down.shape[0] + len(trained) // 3 + 1, dtype=torch.int32),
        hidden.new_empty(hidden.shape),
        hidden.new_empty(routing.numel() if keep else 0, gate_up.shape[1]),
        *empty_stacks(down, len(trained) // 3 if use_triton else 0, hidden.dtype),
    ]


def _backward_shapes(grad: Tensor, saved: list[Tensor], inputs: bool, frozen: int, use_triton: bool) -> list[Tensor]:
    _, _, offsets, hidden, routing, _, down = saved[:7]
    return [
        hidden.new_empty(hidden.shape if inputs else 0),
        routing.new_empty(routing.shape if inputs else 0),
        *empty_stacks(down, offsets.shape[0] - 1 - frozen, accumulation_dtype(hidden.dtype)),
    ]


@custom_op("expert_mlp", _forward_shapes)
def _forward(expert_ids: Tensor, tensors: list[Tensor], keep: bool, use_triton: bool) -> list[Tensor]:
    """Returns the sort's order and offsets, the output, the sorted gate and up projections, and two stacks.

    The projections are empty unless `keep` is set. The stacks are the Triton path's copies of the separate experts.
    """
    down, *trained = tensors[3:]
    order, offsets = sort_by_expert(expert_ids, len(down) + len(trained) // 3)
    return [order, offsets, *_path(use_triton).forward(Layer.of(order, offsets, *tensors), keep)]


@custom_op("expert_mlp_backward", _backward_shapes)
def _backward(grad: Tensor, saved: list[Tensor], inputs: bool, frozen: int, use_triton: bool) -> list[Tensor]:
    """The gradients of hidden and routing (empty unless `inputs` is set), then of the experts from `frozen` on."""
    projected, *tensors = saved
    return _path(use_triton).backward(Layer.of(*tensors), grad.contiguous(), projected, inputs, frozen)


def _path(use_triton: bool) -> Any:
    """The module whose `forward` and `backward` do the work."""
    if not use_triton:
        return loops
    from libs.kernels.expert_mlp import launch

    return launch


def sort_by_expert(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The rows' indices sorted by expert, and the offset at which each expert's rows start."""
    # A radix sort makes one pass per byte of the key, so use a small dtype. Avoid bincount, which waits for the GPU.
    key_type = torch.uint8 if experts < 255 else torch.int32
    keys, order = expert_ids.flatten().to(key_type).sort(stable=True)
    return order, torch.searchsorted(
        keys, torch.arange(experts + 1, dtype=key_type, device=keys.device), out_int32=True
    )
