"""The tensors that both paths of the expert MLP compute from. op.py gives their shapes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    order: Tensor
    offsets: Tensor
    hidden: Tensor
    routing: Tensor
    gate_up: Tensor
    down: Tensor
    trained: list[Tensor]

    @classmethod
    def of(cls, *tensors: Tensor) -> "Layer":
        """Takes the fields as a flat list, as an operator must, and casts the stacks to the compute type."""
        order, offsets, hidden, routing, gate_up, down, *trained = tensors
        gate_up, down = gate_up.to(hidden.dtype), down.to(hidden.dtype)
        return cls(order, offsets, hidden.contiguous(), routing.contiguous(), gate_up, down, trained)


def empty_stacks(down: Tensor, experts: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    _, width, inner = down.shape
    return down.new_empty(experts, 2 * inner, width, dtype=dtype), down.new_empty(experts, width, inner, dtype=dtype)
