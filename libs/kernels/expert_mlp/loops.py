"""The expert MLP's PyTorch path: a loop over the experts, with a hand-written backward pass."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.expert_mlp.layer import Layer, empty_stacks
from libs.kernels.matmul import uses_onednn
from libs.kernels.op import accumulation_dtype

# oneDNN compiles a kernel for each matmul shape. Unless each expert's number of rows is rounded up, a pass has more
# shapes than oneDNN's cache holds, and compiling takes a fifth of the time.
_ONEDNN_ROW_MULTIPLE = 16


def spans(offsets: Tensor, like: Tensor, first: int = 0) -> Iterator[tuple[int, slice, slice]]:
    """For each expert with rows, from `first` on: its id, its own rows, and the rows to compute.

    With oneDNN, the rows to compute are rounded up, and so may include rows of the next experts. The results for those
    extra rows must not be used.
    """
    multiple = _ONEDNN_ROW_MULTIPLE if uses_onednn(like) else 1
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end and expert >= first:
            yield expert, slice(start, end), slice(start, end + (start - end) % multiple)


def _experts_with_rows(layer: Layer, first: int = 0) -> Iterator[tuple[int, slice, slice, list[Tensor], Tensor]]:
    """`spans`, followed by the expert's gate_up (whole or halved) and its down."""
    _, offsets, _, _, gate_up, down, trained = layer
    for expert, own, rows in spans(offsets, down, first):
        if expert < len(down):
            yield expert, own, rows, [gate_up[expert]], down[expert]
        else:
            at = 3 * (expert - len(down))
            *halves, last = (matrix.to(down.dtype) for matrix in trained[at : at + 3])
            yield expert, own, rows, halves, last


def forward(layer: Layer, keep: bool) -> list[Tensor]:
    """Computes one expert at a time, so that its rows stay in the CPU's cache from the gather to the scatter."""
    order, hidden, routing, inner = layer.order, layer.hidden, layer.routing, layer.down.shape[2]
    tokens, weights = order // routing.shape[1], routing.flatten()[order, None]
    projected = hidden.new_empty(len(order) if keep else 0, 2 * inner)
    out = torch.zeros_like(hidden, dtype=accumulation_dtype(hidden.dtype))
    for _, own, rows, firsts, last in _experts_with_rows(layer):
        x = hidden.index_select(0, tokens[rows])
        both = projected[rows] if keep else x.new_empty(len(x), 2 * inner)  # Later experts overwrite the extra rows.
        for matrix, part in zip(firsts, both.chunk(len(firsts), 1), strict=True):
            torch.mm(x, matrix.T, out=part)
        activation = F.silu(both[:, :inner]).mul_(both[:, inner:]).mul_(weights[rows])
        result = torch.mm(activation, last.T, out=x)[: own.stop - own.start]
        out.index_add_(0, tokens[own], result.to(out.dtype))
    return [out.to(hidden.dtype), projected, *empty_stacks(layer.down, 0)]


def backward(layer: Layer, grad: Tensor, projected: Tensor, inputs: bool, frozen: int) -> list[Tensor]:
    order, offsets, hidden, routing, _, down, _ = layer
    wide = accumulation_dtype(hidden.dtype)
    tokens, weights = order // routing.shape[1], routing.flatten()[order, None]
    grad_hidden = hidden.new_zeros(hidden.shape if inputs else 0, dtype=wide)
    grad_routing = routing.new_empty(routing.shape if inputs else 0)
    grad_gate_up, grad_down = empty_stacks(down, len(offsets) - 1 - frozen)
    for idle in (offsets[frozen:].diff() == 0).nonzero().flatten().tolist():
        grad_gate_up[idle] = grad_down[idle] = 0

    for expert, own, rows, firsts, last in _experts_with_rows(layer, 0 if inputs else frozen):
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
    return [grad_hidden.to(hidden.dtype), grad_routing, grad_gate_up.to(wide), grad_down.to(wide)]
