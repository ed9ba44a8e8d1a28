"""Ladle's replacements for the two modules of an MoE layer: the router and the experts.

Every family in transformers calls `router(hidden)` for logits, weights and ids, and hands the last two to
`experts`. The block around them stays transformers' own, with its shared experts.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from libs.kernels import Kernels
from libs.parallel import Axis
from libs.parallel.expert import run_on_owners

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Route(NamedTuple):
    """What one layer's router decided for the tokens of a forward pass."""

    logits: Tensor
    """[tokens, experts]"""
    weights: Tensor
    """[tokens, top_k] The weights by which the experts' outputs are multiplied."""
    expert_ids: Tensor
    """[tokens, top_k]"""
    sigmoid: bool
    """Whether the router scores each expert by itself, as DeepSeek-V3's does, instead of by a softmax."""

    @property
    def probabilities(self) -> Tensor:
        """[tokens, experts] Each row sums to 1."""
        return (nn.functional.logsigmoid(self.logits) if self.sigmoid else self.logits).softmax(1)


class Router(nn.Module):
    """transformers' router, always run in fp32, because rounding its logits would send tokens to other experts."""

    def __init__(self, original: Any, layer: int, normalizes: bool) -> None:
        super().__init__()
        # Sharing these dictionaries keeps the parameters' names, and lets the original see the loaded values.
        self._parameters, self._buffers = original._parameters, original._buffers
        self._route = original.forward
        self._sigmoid = hasattr(original, "e_score_correction_bias")
        self.layer, self.top_k, self._normalizes = layer, original.top_k, normalizes
        self.routes: dict[int, Route] | None = None
        """If set, each forward pass stores its routing here, under the layer's index."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(hidden.device.type, enabled=False):
            logits, weights, expert_ids = self._route(hidden.float())
        if self._normalizes:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        # A recomputed forward records nothing, but its compiled graph must break where the first one's did.
        if self.weight.requires_grad or self.routes is not None:
            self._record(logits, weights, expert_ids)
        return logits, weights, expert_ids

    @torch._disable_dynamo  # torch.compiler.disable, without importing the compiler until it is called.
    def _record(self, logits: Tensor, weights: Tensor, expert_ids: Tensor) -> None:
        if self.routes is not None:
            self.routes[self.layer] = Route(logits, weights, expert_ids, self._sigmoid)


class Experts(nn.Module):
    """This rank's share of a layer's experts: the frozen ones in two stacks, and each trained one as a submodule.

    A submodule is named by the expert's id in the whole layer. So a trained matrix has the same name for any
    `--ep_size`, and optimizers, checkpoints and adapters can treat it as an ordinary parameter.
    """

    slots: Tensor
    """[experts] Each expert's index when the experts are listed rank by rank, with a rank's frozen ones first."""

    def __init__(self, original: Any, kernels: Kernels, axis: Axis, dtype: torch.dtype) -> None:
        super().__init__()
        self.count, self.width, self.inner = original.down_proj.shape
        self.kernels, self.axis = kernels, axis
        self.per_rank = self.count // axis.size
        self.held = range(axis.rank * self.per_rank, (axis.rank + 1) * self.per_rank)
        self.trained: list[int] = []
        """The ids of the experts that train, on any rank."""
        self.kept: Tensor | None = None
        """If set, the positions whose output is needed, in ascending order and maybe repeated. The others get zeros."""
        self._matrices: list[Tensor] = []
        # Each rank's stacks have a name of their own, so that counting parameters by name counts them all.
        self._stack_names = [f"frozen_{name}_{axis.rank}" for name in ("gate_up", "down")]
        for name, stack in zip(self._stack_names, (original.gate_up_proj, original.down_proj), strict=True):
            empty = torch.empty(self.per_rank, *stack.shape[1:], dtype=dtype, device="meta")
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))
        self.register_buffer("slots", torch.arange(self.count), persistent=False)

    @property
    def stacks(self) -> list[Tensor]:
        """gate_up [frozen, 2 * inner, width] and down [frozen, width, inner]."""
        return [getattr(self, name) for name in self._stack_names]

    def unfreeze(self, expert_ids: Collection[int]) -> None:
        """Take these experts out of the frozen stacks. This rank's become fp32 parameters on the meta device."""
        if not expert_ids:
            return
        self.trained = sorted(expert_ids)
        kept = [place for place, expert in enumerate(self.held) if expert not in expert_ids]
        for name, stack in zip(self._stack_names, self.stacks, strict=True):
            setattr(self, name, nn.Parameter(stack[kept], requires_grad=False))
        for expert in self.trained:
            if expert in self.held:
                sizes = zip(PROJECTIONS, self.shapes, strict=True)
                child = {name: nn.Linear(size[1], size[0], bias=False, device="meta") for name, size in sizes}
                self.add_module(str(expert), nn.ModuleDict(child))
                self._matrices += [linear.weight for linear in child.values()]
        in_a_row = sorted(range(self.count), key=lambda expert: (expert // self.per_rank, expert in expert_ids))
        self.slots = torch.tensor(in_a_row, device=self.slots.device).argsort()

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes of one expert's `PROJECTIONS`."""
        return [(self.inner, self.width), (self.inner, self.width), (self.width, self.inner)]

    def frozen_matrices(self) -> Iterator[tuple[str, Tensor]]:
        """Views into the stacks, each under the name that it would have here if it trained."""
        frozen = [expert for expert in self.held if expert not in self.trained]
        for expert, gate_up, down in zip(frozen, *self.stacks, strict=True):
            for name, matrix in zip(PROJECTIONS, (*gate_up.chunk(2), down), strict=True):
                yield f"{expert}.{name}.weight", matrix

    # Not compiled: layers train different numbers of experts, so each would need its own graph, and nothing would fuse.
    @torch._disable_dynamo
    def forward(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor) -> Tensor:
        """hidden: [tokens, width]; expert_ids, routing: [tokens, top_k] -> [tokens, width]"""
        hidden = hidden.to(self.stacks[0].dtype)  # A norm with a trained weight may hand over fp32.
        if (kept := self.kept) is None:
            return self._run(hidden, expert_ids, routing)
        # A repeated position gets weight 0. Removing it instead would make the CPU wait for the GPU.
        first = kept.diff(prepend=kept[:1] - 1)[:, None] > 0
        out = self._run(hidden.index_select(0, kept), expert_ids[kept], routing.index_select(0, kept) * first)
        return out.new_zeros(hidden.shape).index_add_(0, kept, out)

    def _run(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor) -> Tensor:
        if self.axis.size > 1:
            return self._across_ranks(hidden, self.slots[expert_ids], routing)
        return self.kernels.expert_mlp(hidden, self.slots[expert_ids], routing, *self.stacks, *self._matrices)

    def _across_ranks(self, hidden: Tensor, slots: Tensor, routing: Tensor) -> Tensor:
        def here(rows: Tensor, ids: Tensor) -> Tensor:
            ones = routing.new_ones(len(rows), 1)
            return self.kernels.expert_mlp(rows, ids[:, None], ones, *self.stacks, *self._matrices)

        options: dict[str, Any] = {"per_rank": self.per_rank, "axis": self.axis, "trains": bool(self.trained)}
        return run_on_owners(here, hidden, slots, routing, **options)
