"""ESFT's replacements for the two modules of an MoE layer: the router and the experts.

Every family in transformers calls `router(hidden)` for logits, weights and ids, and hands the last two to
`experts`. The block around them stays transformers' own, with its shared experts.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from libs.kernels import Kernels
from libs.models.moe.grouped import Layout, Projection, run_experts
from libs.parallel import Axis
from libs.parallel.expert import run_on_owners

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Router(nn.Module):
    """transformers' router, always run in fp32, because rounding its logits would send tokens to other experts."""

    def __init__(self, original: Any, normalizes: bool) -> None:
        super().__init__()
        # Sharing these dictionaries keeps the parameters' names, and lets the original see the loaded values.
        self._parameters, self._buffers = original._parameters, original._buffers
        self._route = original.forward
        self.top_k, self._normalizes = original.top_k, normalizes

    def forward(self, hidden: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(hidden.device.type, enabled=False):
            logits, weights, expert_ids = self._route(hidden.float(), *others)
        if self._normalizes:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return logits, weights, expert_ids


class Experts(nn.Module):
    """This rank's share of a layer's experts: the frozen ones in stacks, and each trained one as a submodule.

    A submodule is named by the expert's id in the whole layer. So a trained matrix has the same name for any
    `--ep_size`, and optimizers, checkpoints and adapters can treat it as an ordinary parameter.
    """

    slots: Tensor
    """[experts] Each expert's index when the experts are listed rank by rank, with a rank's frozen ones first."""

    def __init__(self, original: Any, kernels: Kernels, axis: Axis, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout: Layout = original.layout
        down = original.down_proj
        self.count, self.width, self.inner = (down.mT if self.layout.transposed else down).shape
        self.parts = self.layout.parts(self.inner)
        self.shapes = {key: tuple(part.of(getattr(original, part.stack)[0]).shape) for key, part in self.parts.items()}
        """The shapes of one expert's tensors, by their names in a trained expert."""
        self.kernels, self.axis = kernels, axis
        self.per_rank = self.count // axis.size
        self.held = range(axis.rank * self.per_rank, (axis.rank + 1) * self.per_rank)
        self.trained: list[int] = []
        """The ids of the experts that train, on any rank."""
        self.kept: Tensor | None = None
        """If set, the positions whose output is needed, in ascending order and maybe repeated. The others get zeros."""
        self._trained_tensors: dict[str, list[Tensor]] = {key: [] for key in self.parts}
        # Each rank's stacks have a name of their own, so that counting parameters by name counts them all.
        self._stack_names = {n: f"frozen_{n.replace('_proj', '')}_{axis.rank}" for n, _ in original.named_parameters()}
        for name, stack in zip(self._stack_names.values(), original.parameters(), strict=True):
            empty = torch.empty(self.per_rank, *stack.shape[1:], dtype=dtype, device="meta")
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))
        self.register_buffer("slots", torch.arange(self.count), persistent=False)

    @property
    def stacks(self) -> dict[str, Tensor]:
        """The frozen experts, under the names and in the layout of transformers' stacks."""
        return {original: getattr(self, name) for original, name in self._stack_names.items()}

    def unfreeze(self, expert_ids: Collection[int]) -> None:
        """Take these experts out of the frozen stacks. This rank's become fp32 parameters on the meta device."""
        if not expert_ids:
            return
        self.trained = sorted(expert_ids)
        kept = [place for place, expert in enumerate(self.held) if expert not in expert_ids]
        for name, stack in zip(self._stack_names.values(), self.stacks.values(), strict=True):
            setattr(self, name, nn.Parameter(stack[kept], requires_grad=False))
        for expert in self.trained:
            if expert in self.held:
                sizes = {name: self.shapes[f"{name}.weight"][::-1] for name in PROJECTIONS}
                child = {name: nn.Linear(a, b, self.layout.biased, device="meta") for name, (a, b) in sizes.items()}
                self.add_module(str(expert), nn.ModuleDict(child))
                for key, parameter in self.get_submodule(str(expert)).named_parameters():
                    self._trained_tensors[key].append(parameter)
        in_a_row = sorted(range(self.count), key=lambda expert: (expert // self.per_rank, expert in expert_ids))
        self.slots = torch.tensor(in_a_row, device=self.slots.device).argsort()

    def frozen_matrices(self) -> Iterator[tuple[str, Tensor]]:
        """Views into the stacks, each under the name that it would have here if it trained."""
        frozen = [expert for expert in self.held if expert not in self.trained]
        for key, part in self.parts.items():
            for expert, tensor in zip(frozen, self.stacks[part.stack], strict=True):
                yield f"{expert}.{key}", part.of(tensor)

    # Not compiled: layers train different numbers of experts, so each would need its own graph, and nothing would fuse.
    @torch._disable_dynamo
    def forward(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor) -> Tensor:
        """hidden: [tokens, width]; expert_ids, routing: [tokens, top_k] -> [tokens, width]"""
        hidden = hidden.to(self.stacks["down_proj"].dtype)  # A norm with a trained weight may hand over fp32.
        if (kept := self.kept) is None:
            return self._run(hidden, expert_ids, routing)
        # A repeated position gets weight 0. Removing it instead would make the CPU wait for the GPU.
        first = kept.diff(prepend=kept[:1] - 1)[:, None] > 0
        out = self._run(hidden.index_select(0, kept), expert_ids[kept], routing.index_select(0, kept) * first)
        return out.new_zeros(hidden.shape).index_add_(0, kept, out)

    def _run(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor) -> Tensor:
        if self.axis.size == 1:
            return self._run_held(hidden, self.slots[expert_ids], routing)

        def here(rows: Tensor, ids: Tensor) -> Tensor:
            return self._run_held(rows, ids[:, None], routing.new_ones(len(rows), 1))

        options: dict[str, Any] = {"per_rank": self.per_rank, "axis": self.axis, "trains": bool(self.trained)}
        return run_on_owners(here, hidden, self.slots[expert_ids], routing, **options)

    def _run_held(self, hidden: Tensor, slots: Tensor, routing: Tensor) -> Tensor:
        stacks, layout = self.stacks, self.layout
        if layout.fused:
            matrices = (matrix for expert in zip(*self._trained_tensors.values(), strict=True) for matrix in expert)
            return self.kernels.expert_mlp(hidden, slots, routing, *(stacks[name] for name in layout.names), *matrices)

        projections = []
        for name, keys in zip(layout.names, (PROJECTIONS[:2], PROJECTIONS[2:]), strict=True):
            bias, trained = stacks.get(f"{name}_bias"), None
            if self._trained_tensors["down_proj.weight"]:
                trained = self._stack_trained(keys, "weight")
                trained = trained.mT if layout.transposed else trained
                bias = None if bias is None else torch.cat([bias, self._stack_trained(keys, "bias")])
            projections.append(Projection(stacks[name], bias, trained))
        return run_experts(self.kernels, layout, hidden, slots, routing, projections)

    def _stack_trained(self, projections: tuple[str, ...], kind: str) -> Tensor:
        """[trained, outputs, ...] The weights or biases of `projections`, joined as in the frozen stack."""
        each = [torch.stack(self._trained_tensors[f"{name}.{kind}"]) for name in projections]
        return torch.stack(each, 2 if self.layout.interleaved else 1).flatten(1, 2)
