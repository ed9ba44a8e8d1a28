"""The SwiGLU experts of an MoE layer, of which only some are trained: the reference and the PyTorch path.

    hidden [tokens, width]    expert_ids, routing [tokens, top_k]
    gate_up [frozen, 2 * inner, width]    down [frozen, width, inner]
    *trained: gate [inner, width], up [inner, width] and down [width, inner], one expert after another

Frozen experts are passed as stacked tensors, and get no weight gradient. Trained experts are passed as separate
matrices, so that each can be its own fp32 parameter. Expert ids number the frozen experts first, then the trained
ones. Below, a "row" is one pair of a token and an expert that it chose.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.matmul import uses_onednn
from libs.kernels.op import Op, Random, accumulation_dtype, custom_op

# oneDNN compiles a kernel for each matmul shape. Unless each expert's number of rows is rounded up, a pass has more
# shapes than oneDNN's cache holds, and compiling takes a fifth of the time.
_ONEDNN_ROW_MULTIPLE = 16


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
    if gate_up.requires_grad or down.requires_grad:
        raise ValueError("The stacked experts are frozen: pass those that train as separate matrices.")
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    gate_up, down = gate_up.to(hidden.dtype), down.to(hidden.dtype)
    return _ExpertMLP.apply(use_triton, keep, hidden, expert_ids, routing, gate_up, down, *trained)


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use_triton: bool, keep: bool, *tensors: Tensor) -> Tensor:
        hidden, _, routing, gate_up, down, *trained = tensors
        out, projected, order, offsets, *stacks = _forward(*tensors[:5], trained, keep, use_triton)
        ctx.use_triton, ctx.inputs = use_triton, hidden.requires_grad or routing.requires_grad
        matrices = stacks if use_triton else trained
        ctx.save_for_backward(hidden, routing, gate_up, down, projected, order, offsets, *matrices)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grad_hidden, grad_routing, grad_gate_up, grad_down = _backward(
            grad, *saved[:7], list(saved[7:]), ctx.inputs, ctx.use_triton
        )
        if not ctx.inputs:
            grad_hidden = grad_routing = None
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
        *_empty_stacks(down, len(trained) // 3 if use_triton else 0),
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
    use_triton: bool,
) -> tuple[Tensor, ...]:
    wide = accumulation_dtype(hidden.dtype)
    return (
        hidden.new_empty(hidden.shape if inputs else 0),
        routing.new_empty(routing.shape if inputs else 0),
        *_empty_stacks(down, offsets.shape[0] - 1 - down.shape[0], wide),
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
    order, offsets = _sort_by_expert(expert_ids, len(down) + len(trained) // 3)
    trained_gate_up, trained_down = _empty_stacks(down, len(trained) // 3 if use_triton else 0)
    if not use_triton:
        out, projected = _torch_forward(hidden, routing, gate_up, down, trained, order, offsets, keep)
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
    use_triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of hidden and routing (empty unless `inputs` is set), then the trained experts' gradients."""
    grad, hidden, routing = grad.contiguous(), hidden.contiguous(), routing.contiguous()
    if not use_triton:
        return _torch_backward(grad, hidden, routing, gate_up, down, trained, projected, order, offsets, inputs)

    from libs.kernels.expert_mlp import launch as expert_mlp_triton

    gate_ups, downs = [gate_up.contiguous(), trained[0]], [down.contiguous(), trained[1]]
    groups = expert_mlp_triton.Groups(order, offsets, len(down))
    return expert_mlp_triton.backward(grad, hidden, routing, projected, gate_ups, downs, groups, inputs)


def _sort_by_expert(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The rows' indices sorted by expert, and the offset at which each expert's rows start."""
    # A radix sort makes one pass per byte of the key, so use a small dtype. Avoid bincount, which waits for the GPU.
    key_type = torch.uint8 if experts < 255 else torch.int32
    keys, order = expert_ids.flatten().to(key_type).sort(stable=True)
    return order, torch.searchsorted(
        keys, torch.arange(experts + 1, dtype=key_type, device=keys.device), out_int32=True
    )


def _empty_stacks(down: Tensor, experts: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    _, width, inner = down.shape
    return down.new_empty(experts, 2 * inner, width, dtype=dtype), down.new_empty(experts, width, inner, dtype=dtype)


def _experts_with_rows(
    gate_up: Tensor, down: Tensor, trained: list[Tensor], offsets: Tensor, first: int = 0
) -> Iterator[tuple[int, slice, slice, list[Tensor], Tensor]]:
    """For each expert with rows: its id, its own rows, the rows to compute, its gate_up (whole or halved) and down.

    With oneDNN, the rows to compute are rounded up, and so may include rows of the next experts. The results for those
    extra rows must not be used.
    """
    multiple = _ONEDNN_ROW_MULTIPLE if uses_onednn(down) else 1
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start == end or expert < first:
            continue
        own, rows = slice(start, end), slice(start, end + (start - end) % multiple)
        if expert < len(down):
            yield expert, own, rows, [gate_up[expert]], down[expert]
        else:
            at = 3 * (expert - len(down))
            *halves, last = (matrix.to(down.dtype) for matrix in trained[at : at + 3])
            yield expert, own, rows, halves, last


def _torch_forward(
    hidden: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    trained: list[Tensor],
    order: Tensor,
    offsets: Tensor,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """Computes one expert at a time, so that its rows stay in the CPU's cache from the gather to the scatter."""
    inner = down.shape[2]
    tokens, weights = order // routing.shape[1], routing.flatten()[order, None]
    projected = hidden.new_empty(len(order) if keep else 0, 2 * inner)
    out = torch.zeros_like(hidden, dtype=accumulation_dtype(hidden.dtype))
    for _, own, rows, firsts, last in _experts_with_rows(gate_up, down, trained, offsets):
        x = hidden.index_select(0, tokens[rows])
        both = projected[rows] if keep else x.new_empty(len(x), 2 * inner)  # Later experts overwrite the extra rows.
        for matrix, part in zip(firsts, both.chunk(len(firsts), 1), strict=True):
            torch.mm(x, matrix.T, out=part)
        activation = F.silu(both[:, :inner]).mul_(both[:, inner:]).mul_(weights[rows])
        result = torch.mm(activation, last.T, out=x)[: own.stop - own.start]
        out.index_add_(0, tokens[own], result.to(out.dtype))
    return out.to(hidden.dtype), projected


def _torch_backward(
    grad: Tensor,
    hidden: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    trained: list[Tensor],
    projected: Tensor,
    order: Tensor,
    offsets: Tensor,
    inputs: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    frozen, wide = len(down), accumulation_dtype(hidden.dtype)
    tokens, weights = order // routing.shape[1], routing.flatten()[order, None]
    grad_hidden = hidden.new_zeros(hidden.shape if inputs else 0, dtype=wide)
    grad_routing = routing.new_empty(routing.shape if inputs else 0)
    grad_gate_up, grad_down = _empty_stacks(down, len(trained) // 3)
    for idle in (offsets[frozen:].diff() == 0).nonzero().flatten().tolist():
        grad_gate_up[idle] = grad_down[idle] = 0

    for expert, own, rows, firsts, last in _experts_with_rows(gate_up, down, trained, offsets, 0 if inputs else frozen):
        grad_out, count = grad.index_select(0, tokens[rows]), own.stop - own.start
        grad_out[count:] = 0  # The extra rows belong to other experts, and must add nothing to this gradient.
        gate, up = projected[rows].chunk(2, 1)
        silu = F.silu(gate)
        activation = silu * up
        grad_activation = torch.mm(grad_out, last, out=torch.empty_like(activation))
        if inputs:
            # The routing weight's gradient is grad_out · the expert's output. This equal sum needs no saved output.
            dots = (grad_activation * activation).sum(1, dtype=wide)
            grad_routing.view(-1)[order[own]] = dots[:count].to(routing.dtype)
        grad_activation.mul_(weights[rows])
        grad_both = torch.empty_like(projected[rows])
        grad_gate, grad_up = grad_both.chunk(2, 1)
        torch.mul(grad_activation, silu, out=grad_up)
        torch.ops.aten.silu_backward.grad_input(grad_activation.mul_(up), gate, grad_input=grad_gate)
        if expert >= frozen:
            torch.mm(grad_out.T, activation.mul_(weights[rows]), out=grad_down[expert - frozen])
            torch.mm(grad_both.T, hidden.index_select(0, tokens[rows]), out=grad_gate_up[expert - frozen])
        if inputs:
            for index, (matrix, part) in enumerate(zip(firsts, grad_both.chunk(len(firsts), 1), strict=True)):
                grad_out.addmm_(part, matrix, beta=index)
            grad_hidden.index_add_(0, tokens[own], grad_out[:count].to(wide))
    return grad_hidden.to(hidden.dtype), grad_routing, grad_gate_up.to(wide), grad_down.to(wide)
