"""What an MoE layer's experts compute, and running them with grouped matmuls.

Plain SwiGLU experts run in the fused kernel. Other experts (with biases, another activation, transposed matrices or a
LoRA adapter) run as grouped matmuls, with transformers' own activation between them. `layout_of` tells the two apart
by running the module on small random weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from libs.kernels import Kernels
from libs.kernels.expert_mlp import linear
from libs.kernels.expert_mlp import op as expert_mlp
from libs.parallel.rounding import add_unbiased

_WIDTH, _INNER = 12, 4


@dataclass(frozen=True)
class Layout:
    """How a module stores its experts' two projections, and what it computes between them."""

    activation: Callable[[Tensor], Tensor]
    """[rows, 2 * inner] -> [rows, inner]. Without a gate, the input is [rows, inner] too."""
    gated: bool = True
    transposed: bool = False
    """Whether a stack is [experts, inputs, outputs], instead of [experts, outputs, inputs] as nn.Linear has it."""
    interleaved: bool = False
    """Whether the gate's and the up projection's outputs alternate, instead of all the gate's coming first."""
    biased: bool = False
    fused: bool = False
    """Whether the experts are plain SwiGLU, which the fused kernel computes."""

    @property
    def names(self) -> tuple[str, str]:
        """The parameter names of the two stacks. A bias has its stack's name, followed by `_bias`."""
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"

    def parts(self, inner: int) -> dict[str, "Part"]:
        """Where each tensor of one gated expert lies, by the name that it would have in an MLP of nn.Linear layers."""
        halves = (slice(0, None, 2), slice(1, None, 2)) if self.interleaved else (slice(inner), slice(inner, None))
        outputs = {"gate_proj": halves[0], "up_proj": halves[1], "down_proj": slice(None)}
        parts = {}
        for name, cut in outputs.items():
            stack = self.names[name == "down_proj"]
            parts[f"{name}.weight"] = Part(stack, cut, self.transposed)
            if self.biased:
                parts[f"{name}.bias"] = Part(f"{stack}_bias", cut, False)
        return parts


class Part(NamedTuple):
    stack: str
    outputs: slice
    transposed: bool

    def of(self, expert: Tensor) -> Tensor:
        """A view of this part of `stack[expert]`, shaped as nn.Linear has it."""
        return (expert.T if self.transposed else expert)[self.outputs]


class Projection(NamedTuple):
    """One of the two projections, for all the experts. Every stack is laid out as the `Layout` says."""

    stack: Tensor
    bias: Tensor | None = None
    """[experts, outputs]"""
    trained: Tensor | None = None
    """More experts, numbered after those in `stack`, which must then be frozen."""
    factors: tuple[Tensor, Tensor] | None = None
    """LoRA: two thin stacks, whose product is added to `stack`."""


def projections_of(
    tensor: Callable[[str], Tensor], layout: Layout, factors: Mapping[str, tuple[Tensor, Tensor]] = MappingProxyType({})
) -> list[Projection]:
    """`tensor(name)` gives a module's parameter, and `factors` has the LoRA adapters by their stack's name."""
    return [
        Projection(tensor(name), tensor(f"{name}_bias") if layout.biased else None, factors=factors.get(name))
        for name in layout.names
    ]


def run_experts(
    kernels: Kernels, layout: Layout, hidden: Tensor, expert_ids: Tensor, routing: Tensor, projections: list[Projection]
) -> Tensor:
    """hidden: [tokens, width]; expert_ids, routing: [tokens, top_k] -> [tokens, width], in the type of `hidden`."""
    first, down = projections
    if layout.fused and all(each.factors is None and each.trained is None for each in projections):
        return kernels.expert_mlp(hidden, expert_ids, routing, first.stack, down.stack)

    top_k, count = expert_ids.shape[1], len(down.stack) + (0 if down.trained is None else len(down.trained))
    order, offsets = expert_mlp.sort_by_expert(expert_ids, count)

    def multiply(x: Tensor, stack: Tensor, gather: bool | None, trained: Tensor | None = None) -> Tensor:
        """If `gather` is None, both `x` and the result are sorted rows."""
        if trained is None:
            empty = stack.new_empty(0, *stack.shape[1:])
            stack, trained = (empty, stack) if stack.requires_grad else (stack, empty)
        rows, repeats = (torch.arange(len(order), device=order.device), 1) if gather is None else (order, top_k)
        options = (repeats, gather is not False, layout.transposed)
        run = kernels.pick(linear.OP, x.dtype, *stack.shape[1:], *options)
        return run(x, stack, trained, rows, offsets, *options)

    def project(x: Tensor, projection: Projection, gather: bool) -> Tensor:
        out = multiply(x, projection.stack, gather, projection.trained)
        if projection.factors is None:
            return out
        # Adding the adapter to the stack, as peft does, would need a copy of the stack and its whole gradient.
        a, b = projection.factors if layout.transposed else projection.factors[::-1]
        change = multiply(multiply(x, a, True), b, None) if gather else multiply(multiply(x, a, None), b, False)
        return add_unbiased(out, change)

    # Each bias is chosen by a matmul. Indexing would need atomic adds in backward, which are not deterministic.
    def choices(ids: Tensor, values: Tensor) -> Tensor:
        return hidden.new_zeros(len(ids), count).scatter_add(1, ids, values.to(hidden.dtype))

    rows = project(hidden, first, True)
    if first.bias is not None:
        sorted_ids = expert_ids.flatten()[order, None]
        rows = rows.addmm(choices(sorted_ids, torch.ones_like(sorted_ids)), first.bias.to(hidden.dtype))
    rows = kernels.swiglu(*rows.chunk(2, 1)) if layout.fused else layout.activation(rows)
    out = project(rows.to(hidden.dtype) * routing.flatten()[order, None].to(hidden.dtype), down, False)
    return out if down.bias is None else out.addmm(choices(expert_ids, routing), down.bias.to(hidden.dtype))


def layout_of(experts: Any) -> Layout | None:
    """The layout with which `run_experts` computes what the module does, or None. Its weights may be on meta."""
    try:
        # The attributes that transformers declares are only a guess, which the comparison below confirms.
        gated = hasattr(experts, "gate_up_proj")
        guess = Layout(
            experts._apply_gate if gated else experts.act_fn,
            gated,
            transposed=getattr(experts, "is_transposed", False),
            interleaved=not getattr(experts, "is_concatenated", True),
            biased=hasattr(experts, "down_proj_bias"),
        )
        weights = random_weights(guess, len(experts.down_proj), _WIDTH)
        if weights.keys() != experts.state_dict().keys():
            return None
        generator = torch.Generator().manual_seed(1)
        hidden, routing = (torch.randn(5, size, generator=generator) for size in (_WIDTH, 2))
        inputs = hidden, torch.rand(5, len(experts.down_proj), generator=generator).topk(2).indices, routing
        expected = torch.func.functional_call(experts, weights, inputs)
        is_plain = gated and not (guess.transposed or guess.biased)
        for layout in [replace(guess, fused=True)] * is_plain + [guess]:
            projections = projections_of(weights.__getitem__, layout)
            if agree(run_experts(Kernels("torch"), layout, *inputs, projections), expected):
                return layout
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass  # The module holds its experts in some other way.
    return None


def random_weights(layout: Layout, count: int, width: int) -> dict[str, Tensor]:
    """Parameters for `count` narrow experts. They are large enough for a clamp on the activation to show."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in zip(layout.names, [(_INNER * (1 + layout.gated), width), (width, _INNER)], strict=True):
        weights[name] = 16 * torch.randn(count, *(shape[::-1] if layout.transposed else shape), generator=generator)
        if layout.biased:
            weights[f"{name}_bias"] = 16 * torch.randn(count, shape[0], generator=generator)
    return weights


def agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= 1e-5 * expected.norm())
