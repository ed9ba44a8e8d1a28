"""The SwiGLU experts of an MoE layer, of which all, some or none are trained.

    hidden [tokens, width]    expert_ids, routing [tokens, top_k]
    gate_up [stacked, 2 * inner, width]    down [stacked, width, inner]
    *trained: gate [inner, width], up [inner, width] and down [width, inner], one expert after another

The stacks get a gradient if they require one. To train only some experts, freeze the stacks and pass those experts as
separate matrices, so that each can be its own fp32 parameter. Expert ids number the stacked experts first, then the
separate ones. Below, a "row" is one pair of a token and an expert that it chose.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.expert_mlp import loops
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


def pytorch(*tensors: Tensor) -> Tensor:
    return _apply(False, *tensors)


def triton(*tensors: Tensor) -> Tensor:
    return _apply(True, *tensors)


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


OP = Op("expert_mlp", reference, pytorch, triton, example)


def _apply(use_triton: bool, *tensors: Tensor) -> Tensor:
    hidden, expert_ids, routing, gate_up, down, *trained = tensors
    if trained and (gate_up.requires_grad or down.requires_grad):  # Every expert trains, so one stack can hold them.
        gate_up = torch.cat([gate_up, torch.cat([torch.stack(trained[0::3]), torch.stack(trained[1::3])], 1)])
        down, trained = torch.cat([down, torch.stack(trained[2::3])]), []
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _ExpertMLP.apply(use_triton, keep, hidden, expert_ids, routing, gate_up, down, *trained)


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use_triton: bool, keep: bool, *tensors: Tensor) -> Tensor:
        hidden, expert_ids, routing, gate_up, down, *trained = tensors
        out, projected, order, offsets, *stacks = _forward(
            hidden, expert_ids, routing, gate_up.to(hidden.dtype), down.to(hidden.dtype), trained, keep, use_triton
        )
        ctx.use_triton, ctx.inputs = use_triton, hidden.requires_grad or routing.requires_grad
        ctx.stacks_train = gate_up.requires_grad or down.requires_grad
        # Backward casts fp32 stacks again. Saving the cast would keep a second copy of most of the model in memory.
        matrices = stacks if use_triton else trained
        ctx.save_for_backward(hidden, routing, gate_up, down, projected, order, offsets, *matrices)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, routing, gate_up, down, projected, order, offsets, *matrices = ctx.saved_tensors
        grad_hidden, grad_routing, grad_gate_up, grad_down = _backward(
            grad, hidden, routing, gate_up.to(hidden.dtype), down.to(hidden.dtype), projected, order, offsets,
            matrices, ctx.inputs, ctx.stacks_train, ctx.use_triton,
        )  # fmt: skip
        if not ctx.inputs:
            grad_hidden = grad_routing = None
        if ctx.stacks_train:
            return None, None, grad_hidden, None, grad_routing, grad_gate_up, grad_down
        pairs = zip(grad_gate_up.unbind(), grad_down.unbind(), strict=True)
        grad_trained = [matrix for both, last in pairs for matrix in (*both.chunk(2), last)]
        return None, None, grad_hidden, None, grad_routing, None, None, *grad_trained


def _forward_shapes(
    hidden: Tensor,
    expert_ids: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    trained: list[Tensor],
    keep: bool,
    use_triton: bool,
) -> tuple[Tensor, ...]:
    return (
        hidden.new_empty(hidden.shape),
        hidden.new_empty(routing.numel() if keep else 0, gate_up.shape[1]),
        hidden.new_empty(routing.numel(), dtype=torch.int64),
        hidden.new_empty(down.shape[0] + len(trained) // 3 + 1, dtype=torch.int32),
        *loops.empty_stacks(down, len(trained) // 3 if use_triton else 0),
    )


def _backward_shapes(
    grad: Tensor,
    hidden: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    projected: Tensor,
    order: Tensor,
    offsets: Tensor,
    trained: list[Tensor],
    inputs: bool,
    stacks_train: bool,
    use_triton: bool,
) -> tuple[Tensor, ...]:
    wide = accumulation_dtype(hidden.dtype)
    return (
        hidden.new_empty(hidden.shape if inputs else 0),
        routing.new_empty(routing.shape if inputs else 0),
        *loops.empty_stacks(down, offsets.shape[0] - 1 - (0 if stacks_train else down.shape[0]), wide),
    )


@custom_op("expert_mlp", _forward_shapes)
def _forward(
    hidden: Tensor,
    expert_ids: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    trained: list[Tensor],
    keep: bool,
    use_triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, then what backward needs: the projections, the sort order and offsets, and stacks.

    The stacks are copies of `trained` for the Triton path. The projections are empty unless `keep` is set.
    """
    hidden, routing = hidden.contiguous(), routing.contiguous()
    order, offsets = sort_by_expert(expert_ids, len(down) + len(trained) // 3)
    trained_gate_up, trained_down = loops.empty_stacks(down, len(trained) // 3 if use_triton else 0)
    if not use_triton:
        out, projected = loops.forward(hidden, routing, gate_up, down, trained, order, offsets, keep)
        return out, projected, order, offsets, trained_gate_up, trained_down

    from libs.kernels.expert_mlp import launch as expert_mlp_triton

    if trained:
        halves = trained_gate_up.view(-1, *trained[0].shape).unbind()
        slots = [*halves[0::2], *halves[1::2], *trained_down.unbind()]
        torch._foreach_copy_(slots, trained[0::3] + trained[1::3] + trained[2::3])
    gate_ups, downs = [gate_up.contiguous(), trained_gate_up], [down.contiguous(), trained_down]
    groups = expert_mlp_triton.Groups(order, offsets, len(down))
    out, projected = expert_mlp_triton.forward(hidden, routing, gate_ups, downs, groups, keep)
    return out, projected, order, offsets, trained_gate_up, trained_down


@custom_op("expert_mlp_backward", _backward_shapes)
def _backward(
    grad: Tensor,
    hidden: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    projected: Tensor,
    order: Tensor,
    offsets: Tensor,
    trained: list[Tensor],
    inputs: bool,
    stacks_train: bool,
    use_triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of hidden and routing (empty unless `inputs` is set), then the trained experts' gradients."""
    grad, hidden, routing = grad.contiguous(), hidden.contiguous(), routing.contiguous()
    frozen = 0 if stacks_train else len(down)
    if not use_triton:
        return loops.backward(grad, hidden, routing, gate_up, down, trained, projected, order, offsets, inputs, frozen)

    from libs.kernels.expert_mlp import launch as expert_mlp_triton

    gate_up, down = gate_up.contiguous(), down.contiguous()
    gate_ups, downs = ([gate_up] * 2, [down] * 2) if stacks_train else ([gate_up, trained[0]], [down, trained[1]])
    groups = expert_mlp_triton.Groups(order, offsets, frozen)
    return expert_mlp_triton.backward(grad, hidden, routing, projected, gate_ups, downs, groups, inputs)


def sort_by_expert(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The rows' indices sorted by expert, and the offset at which each expert's rows start."""
    # A radix sort makes one pass per byte of the key, so use a small dtype. Avoid bincount, which waits for the GPU.
    key_type = torch.uint8 if experts < 255 else torch.int32
    keys, order = expert_ids.flatten().to(key_type).sort(stable=True)
    return order, torch.searchsorted(
        keys, torch.arange(experts + 1, dtype=key_type, device=keys.device), out_int32=True
    )
